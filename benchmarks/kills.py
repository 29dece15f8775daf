"""Kills `train` and `compare` with SIGKILL at random moments, and holds every result to an uninterrupted run's.

    python -m benchmarks.kills --kills 200 --seed 0

Every other restart has another `backend.memory_gb`, down to one that leaves no room for a tape or a second row.
Each attempt is a fork of this process, which has torch loaded, so that kills fall into the work and not into imports.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

# Thread pools do not survive a fork.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import solorl
from tests import runs, tiny
from tests.tasks.agents import worlds
from tests.training import faulty
from tests.training.folders import ARMS, read, results

RESULTS = ("summary.json", "verdict.json")
Command = Callable[..., object]
MEMORY_GB = [None, None, None, 1e-5, 1e-3, 1.0]


def commands(model: str) -> dict[str, Command]:
    recipe = partial(runs.recipe, model, backend__type=faulty.Faulty, evaluation__every=4, checkpoint_every=3)
    filtered = recipe(
        steps=6,
        group_size=2,
        model__lora_rank=0,
        baseline__type="group",
        loss=dict(type="ppo", updates_per_batch=2),
        curriculum__drop_uniform_groups=True,
    )
    game = {"environment": f"{worlds.__file__}:Dice", "train_size": 50, "eval_size": 4}
    shown = [{"prompt": row["question"], "completion": row["answer"]} for row in runs.problems(12)]
    taught = recipe(steps=4, warm_start=dict(data=shown, batch_size=2), teacher__name=model, optimizer__lr="auto")
    return {
        "train, LoRA": partial(solorl.train, recipe(steps=12, sampling__target_entropy=5), quiet=True),
        "train, all weights": partial(solorl.train, filtered, quiet=True),
        "compare": partial(solorl.compare, recipe(steps=5, arms=ARMS), quiet=True),
        "episodes": partial(solorl.train, recipe(steps=6) | {"task": game}, quiet=True),
        "warm start and teacher": partial(solorl.train, taught, quiet=True),
    }


def attempt(command: Command, folder: Path, seconds: float | None, memory_gb: float | None = None) -> bool:
    """Run the command in a new process, and kill it after `seconds`. Returns whether the kill came before its end."""
    log, kept = Path(os.environ[faulty.SAMPLE_LOG]), faulty.journalled(folder)
    log.write_text("")
    overrides = {"backend.memory_gb": memory_gb} if memory_gb else {}
    process = multiprocessing.get_context("fork").Process(target=command, args=[folder, overrides])
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"an attempt ended with status {process.exitcode}"
    assert kept.isdisjoint(log.read_text().split()), "a journalled rollout was sampled again"
    return process.exitcode != 0


def phase(folder: Path) -> str:
    """What a killed process was doing, as far as its folder shows."""
    if any(folder.rglob("*.partial")):
        return "inside a write"
    if not any(folder.rglob("journal/*")):
        return "before the first step"
    if any(folder.rglob("*.sampling")):
        return "inside a step"
    return "after the result" if any((folder / name).exists() for name in RESULTS) else "between steps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", help="such as episodes; by default every kind of run")
    arguments = parser.parse_args()
    chance, phases, trials = random.Random(arguments.seed), Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ[faulty.SAMPLE_LOG] = f"{scratch}/sampled.log"
        folder, cases = Path(scratch, "out"), []
        for name, command in commands(tiny.save(Path(scratch, "model"))).items():
            if arguments.only and name not in arguments.only:
                continue
            command(folder)
            expected = results(folder)
            shutil.rmtree(folder)
            gc.freeze()  # or each fork's first collection would copy all the memory
            started = time.monotonic()
            attempt(command, folder, None)
            cases.append((name, command, expected, time.monotonic() - started))
            shutil.rmtree(folder)
        for name, command, expected, seconds in itertools.cycle(cases):
            if phases.total() == arguments.kills:
                break
            # Delays are shorter than a run, so that most kills hit a process that is itself a recovery.
            for _ in range(min(8, arguments.kills - phases.total())):
                if not attempt(command, folder, chance.uniform(0, seconds * 0.4), chance.choice(MEMORY_GB)):
                    break
                phases[phase(folder)] += 1
            attempt(command, folder, None, chance.choice(MEMORY_GB))
            manifests = [read(path) for path in folder.rglob("manifest.json")]
            assert {manifest["backend"]["kernels"] for manifest in manifests} == {"native"}
            assert results(folder) == expected, f"{name} ended with other results than without kills"
            trials[name] += 1
            print(f"{name}: the same results. Kills so far: {phases.total()}", file=sys.stderr, flush=True)
            shutil.rmtree(folder)
    print(f"{phases.total()} kills: {dict(phases)}")
    print(f"{trials.total()} folders, each equal to its uninterrupted twin: {dict(trials)}")


if __name__ == "__main__":
    main()
