"""How a step's time and memory grow with its rollouts, its prompts and its vocabulary, and beside a busy process.

Usage: python benchmarks/growth.py [task | rollouts | roomy | prompts | logits | neighbor]
Each case has a process of its own. But for `task`, prompts are random tokens, which share no prefix.
"""

import subprocess
import sys
import time
from typing import Any

import numpy as np
import workloads
from workloads import LEARNING_RATE, MODEL, in_own_process, peak_memory, recipe

from solorl import process
from solorl.backends.local.settings import LocalSettings
from solorl.backends.protocol import Decoding, Request, Update
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.models.settings import ModelSettings
from solorl.records import Datum, Loss


def warm_learner(**settings: Any) -> Any:
    learner = LocalSettings(**settings).open(Blueprint(ModelSettings(name=MODEL), OptimizerSettings(), 0))
    step(learner, 16, 20)
    return learner


def step(learner: Any, rollouts: int, prompt_length: int, max_tokens: int = 5) -> float:
    random, decoding = np.random.default_rng(0), Decoding(max_tokens, 1.0, (), for_update=True)
    prompts = [tuple(random.integers(100, 40_000, prompt_length).tolist()) for _ in range(rollouts)]
    started = time.perf_counter()
    samples = learner.sample([Request(prompt, seed) for seed, prompt in enumerate(prompts)], decoding)
    datums = [
        Datum(prompt, sample.sampled_ids, (1,) * max_tokens, sample.logprobs, (random.normal(),) * max_tokens)
        for prompt, sample in zip(prompts, samples, strict=True)
    ]
    learner.update(Update(datums, Loss(), 1.0, LEARNING_RATE))
    return time.perf_counter() - started


def grow(*shapes: tuple[int, int], **settings: Any) -> None:
    learner = warm_learner(**settings)
    for rollouts, length in shapes:
        step(learner, min(rollouts, 160), length)  # the first large step pays for new pages
        seconds, tokens = step(learner, rollouts, length), rollouts * (length + 4)
        cost = f"{seconds:.2f} s, {1000 * seconds / tokens:.2f} ms a token, peak {peak_memory() / 1e9:.2f} GB"
        print(f"{rollouts} rollouts, prompts of {length} tokens: {cost}", flush=True)


def task() -> None:
    for group_size, rollouts in (8, 64), (1, 64), (8, 640), (1, 640):
        result = in_own_process(workloads.__file__, recipe("largest", rollouts // group_size, group_size, 3))
        cost = f"{result['seconds']:.2f} s, peak {result['peak_memory'] / 1e9:.2f} GB"
        print(f"largest, {rollouts // group_size} x {group_size}: {cost}", flush=True)


def neighbor() -> None:
    learner, shapes = warm_learner(), [(32, 20, 5), (8, 20, 32)]
    alone = [step(learner, *shape) for shape in shapes]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            beside = [step(learner, *shape) for shape in shapes]
        finally:
            busy.kill()
    for (rollouts, _, tokens), first, second in zip(shapes, alone, beside, strict=True):
        print(
            f"{rollouts} x {tokens} tokens: {first:.2f} s alone, {second:.2f} s beside it, {second / first:.2f} times"
        )


def logits() -> None:
    process.tune()
    import torch

    from solorl.engine.head import Head

    rows, layer = 16 * 1024, torch.nn.Linear(16, 150_000, bias=False)
    hidden, before = torch.randn(rows, 16, requires_grad=True), peak_memory()
    Head(layer.requires_grad_(False)).logprobs(hidden, np.arange(rows), list(range(rows)), 1.0).sum().backward()
    print(
        f"16 x 1,024 tokens over 150,000, with the gradient: {(peak_memory() - before) / 1e9:.2f} GB more at the peak"
    )


CASES = {
    "task": task,
    "rollouts": lambda: grow((16, 20), (160, 20), (1600, 20)),
    "roomy": lambda: grow((16, 20), (160, 20), memory_gb=8),
    "prompts": lambda: grow((8, 40), (8, 400)),
    "logits": logits,
    "neighbor": neighbor,
}

if __name__ == "__main__":
    if len(sys.argv) == 1:
        for name in CASES:
            subprocess.run([sys.executable, __file__, name], check=True)
    else:
        CASES.get(sys.argv[1], lambda: sys.exit(__doc__))()
