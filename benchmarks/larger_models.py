"""The GSM8K workload of `against_trl.py`, in groups of 8, on models too large to time TRL on with two cores."""

import argparse
from pathlib import Path

from against_trl import matrix_rate, needed_operations
from workloads import in_own_process, recipe

ROWS = {"360M": ("360M", None), "1.7B": ("1.7B", None), "1.7B-1GB": ("1.7B", 1.0)}
"""The size of SmolLM2, and `backend.memory_gb`."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", choices=list(ROWS), action="append", help="by default, all")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    rate = matrix_rate()
    print(f"matrix products at {rate / 1e9:.0f} GFLOP/s\n")
    print("| model | `memory_gb` | s a step | sample | update | tokens | peak GB | of the rate |")
    print("|---" * 8 + "|")
    for size, memory in (ROWS[row] for row in arguments.row or ROWS):
        model = {"name": f"HuggingFaceTB/SmolLM2-{size}-Instruct", "dtype": arguments.dtype}
        table = recipe("gsm8k", 2, 8, 2) | {"model": model, "backend": {"memory_gb": memory}}
        result = in_own_process(str(Path(__file__).with_name("workloads.py")), table)
        assert result["kernels"].startswith("native")
        steps = result["sequences"]
        cells = [f"SmolLM2-{size}", f"{memory:g}" if memory else "default"]
        cells += [f"{result[key]:.1f}" for key in ("seconds", "sample", "update")]
        cells += [f"{result['tokens']:.0f}"]
        cells += [f"{result['peak_memory'] / 1e9:.2f}"]
        cells += [f"{needed_operations(steps, model['name']) / result['seconds'] / rate:.0%}"]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
