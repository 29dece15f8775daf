"""What a warm start and a teacher add to RL, on SmolLM2-135M-Instruct.

    python benchmarks/teaching.py warm-start --out runs/warm-start
    python benchmarks/teaching.py teacher --out runs/teacher --seconds 30

The second gives its arms equal seconds, so run nothing beside it. Both resume.
"""

import argparse
from pathlib import Path

import solorl
from solorl.results import RunResult

EXAMPLE = Path(__file__).parents[1] / "examples/text_to_json/recipe.toml"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGEST = {
    "rollouts": 64,
    "group_size": 8,
    "checkpoint_every": 100,
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "task": {"name": "largest", "eval_size": 200},
    "sampling": {"max_tokens": 5},
    "baseline": {"type": "group"},
    "optimizer": {"lr": 3e-4, "max_gradient_norm": 1.0},
}


def warm_start(out: Path, seed: int) -> None:
    alone = solorl.train(EXAMPLE, out / "alone", {"seed": seed, "warm_start.epochs": 0})
    both = solorl.train(EXAMPLE, out / "both", {"seed": seed})
    print("| training | accuracy | right rollouts |\n|---|---|---|")
    print(f"| none | {alone.accuracy_before:.1%} | |")
    print(f"| RL alone | {alone.accuracy:.1%} | {_right(alone)} |")
    print(f"| the warm start alone | {both.summary['warm_start']['accuracy']:.1%} | |")
    print(f"| the warm start, then RL | {both.accuracy:.1%} | {_right(both)} |")


def _right(run: RunResult) -> str:
    return f"{sum(row['correct_mean'] * row['rollouts'] for row in run.metrics):.0f} of {run.summary['rollouts']}"


def teacher(out: Path, seed: int, seconds: float) -> None:
    arms = {
        "RL": {},
        "distillation": {"teacher.name": TEACHER, "task.rewards": [], "task.eval_reward": "first_integer"},
        "both": {"teacher.name": TEACHER},
    }
    shared = {"seed": seed, "budget.unit": "seconds", "budget.amount": seconds}
    runs = {name: solorl.train(LARGEST, out / name, shared | keys) for name, keys in arms.items()}
    best = solorl.evaluate(LARGEST, out / "teacher", {"model.name": TEACHER})
    print(f"The student starts at {runs['RL'].accuracy_before:.1%}, and the teacher has {best.accuracy:.1%}.\n")
    print(
        "| training | steps | seconds | of them the teacher's | processor seconds | accuracy |"
        + "\n|---"
        + "|---" * 5
        + "|"
    )
    for name, run in runs.items():
        spent = [sum(row.get(key, 0) for row in run.metrics) for key in ("seconds", "teacher_seconds", "cpu_seconds")]
        print(
            f"| {name} | {run.summary['steps']} | {' | '.join(f'{each:.0f}' for each in spent)} | {run.accuracy:.1%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["warm-start", "teacher"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=30, help="of training, for each arm of `teacher`")
    arguments = parser.parse_args()
    if arguments.what == "teacher":
        teacher(arguments.out, arguments.seed, arguments.seconds)
    else:
        warm_start(arguments.out, arguments.seed)


if __name__ == "__main__":
    main()
