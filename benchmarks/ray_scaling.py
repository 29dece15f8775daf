"""Times the demo's 64 x 1 step on one and on several one-thread Ray workers, in turns, on the same prompts.

Usage: python benchmarks/ray_scaling.py [--workers 2] [--steps 3] [KEY=VALUE ...]
The traffic is all that crosses the machine's network interfaces, so keep the machine otherwise quiet.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import load_file

from solorl.recipes.loading import load_recipe
from solorl.store.journal import Journal
from solorl.training.loop import Loop
from solorl.training.rollout_source import RolloutSource
from solorl.training.session import RunSession, closing
from solorl.training.setup import Setup
from solorl.training.stopping import Stop

COLUMNS = ("seconds", "sample_seconds", "update_seconds", "traffic_mb")


def open_loop(stack: ExitStack, workers: int, overrides: list[str]) -> Loop:
    # Both groups stay loaded and take turns, so each worker reserves half of the core that its one thread uses.
    keys = ["backend.type=ray", "backend.device=cpu", "backend.cpus_per_worker=0.5", f"backend.workers={workers}"]
    setup = Setup(load_recipe("demo", keys + overrides))
    journal = Journal(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    session = RunSession(setup.recipe.backend, setup.blueprint, Stop(), journal, None, lambda restore: None)
    return Loop(RolloutSource(setup, journal, session), journal, stack.enter_context(closing(session)))


def measure(loop: Loop, step: int) -> dict[str, float]:
    before = psutil.net_io_counters().bytes_sent
    return loop.step(step)["metrics"] | {"traffic_mb": (psutil.net_io_counters().bytes_sent - before) / 1e6}


def weights_of(loop: Loop) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        loop.session.call(lambda learner: learner.save(Path(folder)))
        saved = load_file(Path(folder) / "weights.safetensors")
        return np.concatenate([saved[name].ravel() for name in sorted(saved)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()

    with ExitStack() as stack:
        loops = [open_loop(stack, workers, options.overrides) for workers in (1, options.workers)]
        rows: list[list[dict[str, float]]] = [[], []]
        for step in range(1, options.steps + 2):
            for side in (step % 2, 1 - step % 2):
                rows[side].append(measure(loops[side], step))
            one, many = rows[0][-1]["seconds"], rows[1][-1]["seconds"]
            print(f"step {step}: {one:.2f} s and {many:.2f} s, {one / many:.2f} times", flush=True)
        alone, shared = map(weights_of, loops)

    print("workers", *COLUMNS, "(means, without step 1)")
    means = [{key: statistics.mean(row[key] for row in side[1:]) for key in COLUMNS} for side in rows]
    for workers, mean in zip((1, options.workers), means, strict=True):
        print(f"{workers:7}", *(f"{mean[key]:{len(key)}.2f}" for key in COLUMNS))
    print(f"speed-up: {means[0]['seconds'] / means[1]['seconds']:.2f}")
    print(f"gradient: {alone.nbytes / 1e6:.1f} MB")
    gaps = abs(alone - shared)
    print(f"gap between the weights: mean {gaps.mean():.1e}, largest {gaps.max():.1e}")


if __name__ == "__main__":
    main()
