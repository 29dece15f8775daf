"""Episodes: what the two examples learn, and seconds a step with a tool against TRL's GRPOTrainer.

    python benchmarks/agents.py learn --out runs/agents    # it resumes
    python benchmarks/agents.py speed                      # run nothing beside it

For `speed`, both trainers get the tool example's prompts and function, Qwen 2.5's chat template, which is the nearest
to SmolLM2's that TRL can call tools with, and SmolLM2-135M after a short warm start on calls in that template.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from workloads import LEARNING_RATE, MODEL, in_own_process, peak_memory, random_reward

import solorl

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
sys.path.append(str(EXAMPLES / "tool"))
from shop import PRICES, price  # noqa: E402

ROLLOUTS, STEPS, MAX_TOKENS, SYSTEM = 16, 3, 40, "You sell things."


def learn(out: Path, seeds: int) -> None:
    print("| example | seed | before | after | items | seconds of training |\n" + "|---" * 6 + "|")
    for name in ("tool", "game"):
        for seed in range(seeds):
            run = solorl.train(EXAMPLES / name / "recipe.toml", out / f"{name}-{seed}", {"seed": seed}, quiet=True)
            figures = f"{run.accuracy_before:.1%} | {run.accuracy:.1%} | {run.summary['eval_items']}"
            print(f"| {name} | {seed} | {figures} | {run.summary['seconds']:.0f} |", flush=True)


def _asked(item: str) -> list[dict[str, Any]]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"How much is the {item}?"}]


def _task(items: list[str]) -> dict[str, Any]:
    rows = [{"prompt": _asked(item), "answer": str(PRICES[item])} for item in items]
    task = {"train": rows[1:], "eval": rows[:1], "tools": [f"{EXAMPLES}/tool/shop.py:price"], "max_turns": 2}
    return task | {"rewards": [f"{Path(__file__).with_name('workloads.py')}:random_reward"]}


def model_that_calls(folder: Path) -> str:
    from trl.chat_template_utils import qwen2_5_chat_template

    def shown(item: str) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": "price", "arguments": {"item": item}}}
        turns = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "price", "content": str(PRICES[item])},
            {"role": "assistant", "content": f"It costs {PRICES[item]}."},
        ]
        return {"messages": _asked(item) + turns}

    warm_start = {"data": [shown(item) for item in list(PRICES)[7::13]], "batch_size": 2, "lr": 1e-3}
    model = {"name": MODEL, "chat_template": qwen2_5_chat_template}
    table = {"steps": 0, "model": model, "task": _task(list(PRICES)[:2]), "warm_start": warm_start}
    solorl.train(table | {"sampling.max_tokens": MAX_TOKENS}, folder / "warm", quiet=True)
    return str(solorl.export(folder / "warm", folder / "model"))


def time_solorl(model: str, items: list[str], folder: str) -> dict[str, Any]:
    table = {"steps": STEPS, "rollouts": ROLLOUTS, "group_size": 8, "baseline.type": "group", "task": _task(items)}
    table |= {"model.name": model, "sampling.max_tokens": MAX_TOKENS, "optimizer.lr": LEARNING_RATE}
    ends = []
    told = {"callbacks": [lambda event: event.kind == "step" and ends.append(time.perf_counter())]}
    rows = solorl.train(table, folder, told, quiet=True).metrics[1:]
    return {"seconds": (ends[-1] - ends[0]) / len(rows), "calls": fmean(row["tool_calls"] for row in rows)}


def time_trl(model: str, items: list[str], folder: str, micro_batch: int) -> dict[str, Any]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    config = GRPOConfig(
        output_dir=folder,
        model_init_kwargs={"dtype": torch.float32},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=ROLLOUTS // micro_batch,
        num_generations=8,
        max_completion_length=3 * MAX_TOKENS,  # of a whole episode, with the result
        max_tool_calling_iterations=1,
        max_steps=STEPS,
        learning_rate=LEARNING_RATE,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model=model,
        reward_funcs=random_reward,
        tools=[price],
        args=config,
        train_dataset=Dataset.from_dict({"prompt": [_asked(item) for item in items[1:]]}),
        peft_config=LoraConfig(r=32, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    trainer.train()
    calls = ROLLOUTS * fmean(row["tools/call_frequency"] for row in trainer.state.log_history[1:STEPS])
    return {"seconds": (ends[-1] - ends[0]) / (STEPS - 1), "calls": calls}


def speed(micro_batches: list[int]) -> None:
    Path("runs").mkdir(exist_ok=True)  # Not /tmp, which may be memory: the journal's writes are to count.
    with tempfile.TemporaryDirectory(dir="runs", prefix="benchmark-") as folder:
        job = {"model": model_that_calls(Path(folder)), "items": list(PRICES)[::41][: 1 + STEPS * ROLLOUTS // 8]}
        jobs = {"solorl": job} | {f"TRL, micro-batch {size}": job | {"micro_batch": size} for size in micro_batches}
        results = {name: in_own_process(__file__, each | {"folder": f"{folder}/{name}"}) for name, each in jobs.items()}
    peer = min(result["seconds"] for name, result in results.items() if name != "solorl")
    print("| trainer | s a step | calls a step | peak GB | against TRL |\n" + "|---" * 5 + "|")
    for name, result in results.items():
        figures = f"{result['seconds']:.1f} | {result['calls']:.1f} | {result['peak_memory'] / 1e9:.2f}"
        print(f"| {name} | {figures} | {peer / result['seconds']:.1f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["learn", "speed"], nargs="?", help="without it, one job from standard input")
    parser.add_argument("--out", type=Path, default=Path("runs/agents"))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--micro-batch", type=int, action="append", help="TRL's; by default 4")
    arguments = parser.parse_args()
    if arguments.what == "learn":
        learn(arguments.out, arguments.seeds)
    elif arguments.what == "speed":
        speed(arguments.micro_batch or [4])
    else:
        job = json.load(sys.stdin)
        result = time_trl(**job) if "micro_batch" in job else time_solorl(**job)
        print(json.dumps(result | {"peak_memory": peak_memory(), "sequences": [[]]}))


if __name__ == "__main__":
    main()
