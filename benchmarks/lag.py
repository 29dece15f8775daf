"""Times steps at lag 0 and at lag 1, with a sampler that takes as long as the update.

Usage: python -m benchmarks.lag [--steps 20] [--seconds 2]
The learner is real, on one thread, and repeats its update until that takes about `--seconds`. The sampler is the
tests' stand-in for vLLM, in a process of its own. It holds each answer back for as long as the last update took, since
a shared machine's speed drifts. Times are from commit to commit.
"""

import argparse
import ctypes
import multiprocessing
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from solorl.recipes.loading import load_recipe
from solorl.training.events import Event
from solorl.training.run import Context, train_run
from solorl.training.setup import Setup
from tests import runs, tiny
from tests.backends.vllm.standin import StandIn


def serve(model: str, seconds: ctypes.c_double, parent: Connection) -> None:
    torch.set_num_threads(1)
    server = StandIn()
    server.before = lambda *_: setattr(server, "seconds", seconds.value)
    server.start(model, "--enable-lora", "--logprobs-mode", "processed_logprobs")
    parent.send(server.url)
    parent.poll(None)


def measure(recipe: dict, seconds: ctypes.c_double, **changes: object) -> dict[str, float]:
    """Means over all steps but the first, which has no update to overlap."""
    rows = []

    def watch(event: Event) -> None:
        if event.kind == "step":
            rows.append(event.data | {"time": time.monotonic()})
            seconds.value = event.data["update_seconds"]

    with tempfile.TemporaryDirectory() as scratch:
        train_run(Setup(load_recipe(recipe, changes)), Path(scratch), Context(watch=watch))
    parts = {key: statistics.fmean(row[f"{key}_seconds"] for row in rows[1:]) for key in ("sample", "update")}
    return parts | {"step": (rows[-1]["time"] - rows[0]["time"]) / (len(rows) - 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=2.0)
    arguments, processes = parser.parse_args(), multiprocessing.get_context("spawn")
    seconds, (ours, theirs) = processes.RawValue("d"), processes.Pipe()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save(folder, hidden_size=128, intermediate_size=512, head_dim=32, initializer_range=0.05)
        server = processes.Process(target=serve, args=(model, seconds, theirs))
        server.start()
        keys = {"sampler__type": "vllm", "sampler__base_url": ours.recv(), "loss__type": "cispo", "optimizer__lr": 1e-5}
        recipe = runs.recipe(model, steps=arguments.steps, checkpoint_every=10, sampling__max_tokens=2, **keys)
        try:
            each = measure(recipe, seconds, steps=3, loss={"updates_per_batch": 10})["update"] / 10
            recipe["loss.updates_per_batch"] = max(1, round(arguments.seconds / each))
            found = [measure(recipe, seconds, sampler={"lag": lag}) for lag in (0, 1)]
        finally:
            server.kill()
    print("| lag | sampling | update | step |")
    for lag, row in enumerate(found):
        print(f"| {lag} | " + " | ".join(f"{seconds:.2f} s" for seconds in row.values()) + " |")
    print(f"Lag 1 is {found[0]['step'] / found[1]['step']:.2f} times as fast.")


if __name__ == "__main__":
    main()
