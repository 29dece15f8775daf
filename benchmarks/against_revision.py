"""Seconds a step of this checkout and of earlier revisions, in turn, on the workloads of `against_trl.py`."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from against_trl import ROLLOUTS, STEPS, matrix_rate, needed_operations
from workloads import MODEL, fastest, recipe

ROOT = Path(__file__).resolve().parent.parent


def unpack(revision: str, folder: Path) -> Path:
    archive = subprocess.run(
        ["git", "archive", revision, "src", "benchmarks"], cwd=ROOT, check=True, capture_output=True
    )
    folder.mkdir()
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revisions", nargs="+")
    parser.add_argument("--task", choices=list(ROLLOUTS), action="append", help="by default, both")
    parser.add_argument("--rounds", type=int, default=2, help="of each, in turn; the fastest counts")
    arguments = parser.parse_args()
    rate = matrix_rate()
    print(f"matrix products at {rate / 1e9:.0f} GFLOP/s\n")
    print("| workload | code | s a step | sample | update | tokens | peak GB | this checkout is | of the rate |")
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        trees = {"this checkout": ROOT}
        trees |= {name: unpack(name, Path(scratch) / str(n)) for n, name in enumerate(arguments.revisions)}
        for task in arguments.task or ROLLOUTS:
            for size in (8, 1):
                table = recipe(task, ROLLOUTS[task] // size, size, STEPS[task])
                jobs = {name: (str(tree / "benchmarks/workloads.py"), table) for name, tree in trees.items()}
                results = fastest(jobs, arguments.rounds)
                for name, result in results.items():
                    seconds, steps = result["seconds"], result["sequences"]
                    cells = [f"{task}, {ROLLOUTS[task] // size} x {size}", name]
                    cells += [f"{result[key]:.2f}" for key in ("seconds", "sample", "update")]
                    cells += [f"{result['tokens']:.0f}"]
                    cells += [
                        f"{result['peak_memory'] / 1e9:.2f}",
                        f"{seconds / results['this checkout']['seconds']:.2f}x",
                    ]
                    cells += [f"{needed_operations(steps, MODEL) / seconds / rate:.0%}"]
                    print("| " + " | ".join(cells) + " |", flush=True)
    print(f"\nmatrix products at {matrix_rate() / 1e9:.0f} GFLOP/s afterwards")


if __name__ == "__main__":
    main()
