"""Seconds a step of solorl and of TRL's GRPOTrainer, in turn: the same model, prompts, LoRA, precision and cores."""

import argparse
import time
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Any

from workloads import MODEL, in_own_process, recipe

from solorl.engine.tree import count_nodes

HERE = Path(__file__).parent
ROLLOUTS = {"largest": 64, "gsm8k": 16}
MICRO_BATCHES = {"largest": [8, 16, 32], "gsm8k": [1, 2, 4]}
"""Tried in order, until one is slower than the one before."""
STEPS = {"largest": 4, "gsm8k": 3}


def matrix_rate() -> float:
    """The best rate of torch's float32 matrix products."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    matrix, best = torch.randn(2048, 2048, device=device), float("inf")
    products = [lambda: matrix @ matrix]
    if device == "cpu" and torch.backends.mkldnn.is_available():  # on AMD processors, twice as fast as torch's BLAS
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""))
    for product in products * 10:
        started = time.perf_counter()
        product()[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * 2048**3 / best


def needed_operations(steps: list[Any], name: str) -> float:
    """In a mean step: one forward and one backward product for each distinct prefix and each distinct prediction."""
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
    layers = sum(weight.numel() for weight in model.base_model.layers.parameters())
    head = model.get_output_embeddings().weight.numel()

    def needed(step: list[Any]) -> int:
        nodes = count_nodes([(*prompt, *sampled[:-1]) for prompt, sampled in step])
        prompts = [tuple(prompt) for prompt, _ in step]
        return 4 * (nodes * layers + (nodes - count_nodes(prompts) + len(set(prompts))) * head)

    return fmean(map(needed, steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=list(ROLLOUTS), action="append", help="by default, both")
    parser.add_argument("--micro-batch", type=int, action="append", help="TRL's candidates; by default, three")
    arguments = parser.parse_args()
    results: list[tuple[str, str, dict[str, Any], dict[str, Any]]] = []
    for task in arguments.task or ROLLOUTS:
        rollouts, steps = ROLLOUTS[task], STEPS[task]
        tables = {f"{rollouts // size} x {size}": recipe(task, rollouts // size, size, steps) for size in (8, 1)}
        ours = {shape: in_own_process(str(HERE / "workloads.py"), table) for shape, table in tables.items()}
        grouped = next(iter(tables))
        job = {"prompts": ours[grouped]["prompts"], "rollouts": rollouts, **tables[grouped]["sampling"]}
        candidates, trials = arguments.micro_batch or MICRO_BATCHES[task], {}
        for size in candidates if len(candidates) > 1 else ():
            trials[size] = trial = in_own_process(str(HERE / "trl_side.py"), job | {"micro_batch": size, "steps": 1})
            memory = trial["peak_memory"] / 1e9
            print(f"{task}: TRL at micro-batch {size} takes {trial['seconds']:.1f} s and {memory:.2f} GB", flush=True)
            if trial["update"] > min(each["update"] for each in trials.values()):
                break
        best = min(trials, key=lambda size: trials[size]["update"], default=candidates[0])
        peer = in_own_process(str(HERE / "trl_side.py"), job | {"micro_batch": best, "steps": steps})
        results.append((f"{task}, {grouped}", f"TRL, micro-batch {best}", peer, peer))
        results += [
            (f"{task}, {shape}", f"solorl, {result['kernels']} kernels", result, peer) for shape, result in ours.items()
        ]

    rate = matrix_rate()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "peft", "trl"))
    print(f"\n{versions}; matrix products at {rate / 1e9:.0f} GFLOP/s\n")
    print("| workload | trainer | s a step | sample | update | other | tokens | peak GB | against TRL | of the rate |")
    print("|---" * 10 + "|")
    for workload, trainer, result, peer in results:
        seconds, steps = result["seconds"], result["sequences"]
        parts = [seconds, result["sample"], result["update"], max(0, seconds - result["sample"] - result["update"])]
        share = needed_operations(steps, MODEL) / seconds / rate
        cells = [workload, trainer, *(f"{part:.2f}" for part in parts), f"{result['tokens']:.0f}"]
        cells += [f"{result['peak_memory'] / 1e9:.2f}", f"{peer['seconds'] / seconds:.1f}x", f"{share:.0%}"]
        print("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
