"""bfloat16 against float32 on the GSM8K workloads of `against_trl.py`: seconds a step, and the KL a token."""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any

from against_trl import ROLLOUTS, STEPS, needed_operations
from workloads import MODEL, fastest, in_own_process, recipe

from solorl.backends.local.settings import LocalSettings
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.models.settings import ModelSettings

DTYPES = ("float32", "bfloat16")


def divergence(name: str, rollouts: list[Any]) -> float:
    """Of bfloat16's whole distribution from float32's, at temperature 1, over the sampled tokens."""
    import torch

    models = [ModelSettings(name=name, dtype=dtype) for dtype in DTYPES]
    engines = [LocalSettings().open(Blueprint(model, OptimizerSettings(), 0)).engine for model in models]
    divergences = []
    with torch.no_grad():
        for prompt, sampled in rollouts:
            exact, rounded = (
                engine.head.table(hidden[len(prompt) - 1 :], 1.0).double()
                for engine in engines
                for _, hidden, _ in engine.forwards([(*prompt, *sampled[:-1])], None)
            )
            divergences += (exact.exp() * (exact - rounded)).sum(-1).tolist()
    return fmean(divergences)


def plain_divergence(name: str, rollouts: list[Any]) -> float:
    """As `divergence`, on any processor: transformers' own model, with both factors of each linear layer rounded."""
    import torch
    from transformers import AutoModelForCausalLM

    models = [AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).float() for dtype in DTYPES]
    for module in models[1].modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16().float())
    models[1].model.rotary_emb = models[0].model.rotary_emb
    divergences = []
    with torch.no_grad():
        for prompt, sampled in rollouts:
            ids = torch.tensor([[*prompt, *sampled[:-1]]])
            exact, rounded = (m(ids, logits_to_keep=len(sampled)).logits[0].double().log_softmax(-1) for m in models)
            divergences += (exact.exp() * (exact - rounded)).sum(-1).tolist()
    return fmean(divergences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="of each, in turn; the fastest counts")
    parser.add_argument("--plain", action="store_true", help="only the KL, with the rounding done in float32")
    arguments, script = parser.parse_args(), str(Path(__file__).with_name("workloads.py"))
    if arguments.plain:
        (rollouts,) = in_own_process(script, recipe("gsm8k", ROLLOUTS["gsm8k"], 1, 2))["sequences"]
        print(f"KL a token: {plain_divergence(MODEL, rollouts):.2g}")
        return
    print("| workload | kernels | s a step | sample | update | tokens | peak GB | as fast | for equal work |")
    print("|---" * 9 + "|")
    for size in (8, 1):
        table = recipe("gsm8k", ROLLOUTS["gsm8k"] // size, size, STEPS["gsm8k"])
        jobs = {dtype: (script, table | {"model": {"name": MODEL, "dtype": dtype}}) for dtype in DTYPES}
        results = fastest(jobs, arguments.rounds)
        # The two draw other replies once rounding has changed a token.
        rates = {key: needed_operations(each["sequences"], MODEL) / each["seconds"] for key, each in results.items()}
        for dtype, result in results.items():
            cells = [f"{ROLLOUTS['gsm8k'] // size} x {size}", result["kernels"]]
            cells += [f"{result[key]:.2f}" for key in ("seconds", "sample", "update")]
            cells += [f"{result['tokens']:.0f}", f"{result['peak_memory'] / 1e9:.2f}"]
            cells += [f"{results['float32']['seconds'] / result['seconds']:.2f}x"]
            print("| " + " | ".join([*cells, f"{rates[dtype] / rates['float32']:.2f}x"]) + " |", flush=True)
    print(f"\nKL a token: {divergence(MODEL, results['bfloat16']['sequences'][0]):.2g}")


if __name__ == "__main__":
    main()
