"""The speed benchmarks' workloads, and one timed run of solorl on any of them in a process of its own."""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-5
"""Low, so that random rewards leave the length of replies as it is."""


def random_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Seeded, and different for equal replies too, so that no advantage is zero and no work can be skipped."""
    generator = random.Random(repr(completion_ids))
    return [generator.random() for _ in completion_ids]


def recipe(task: str, prompts: int, group_size: int, steps: int) -> dict[str, Any]:
    table: dict[str, Any] = {"name": task, "eval_size": 1, "rewards": [f"{Path(__file__).resolve()}:random_reward"]}
    if task == "gsm8k":
        table |= _gsm8k()
    return {
        "steps": steps,
        "rollouts": prompts * group_size,
        "group_size": group_size,
        "model": {"name": MODEL, "dtype": "float32"},
        "task": table,
        "sampling": {"max_tokens": 128 if task == "gsm8k" else 5},
        "baseline": {"type": "group" if group_size > 1 else "kernel"},
        "optimizer": {"lr": LEARNING_RATE, "max_gradient_norm": 1.0},
    }


def _gsm8k() -> dict[str, Any]:
    """The first two training problems are the worked examples."""
    local = Path(os.environ.get("SOLORL_SHARED", "../shared")) / "data/gsm8k/train.jsonl"
    if local.is_file():
        rows = [json.loads(line) for line in local.read_text().split("\n")[:300]]
    else:
        import datasets

        rows = list(datasets.load_dataset("openai/gsm8k", "main", split="train[:300]"))
    return {"train": rows[2:], "examples": rows[:2]}


def peak_memory() -> int:
    """Of the GPU, if one was used."""
    import torch

    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_own_process(script: str, job: dict[str, Any]) -> dict[str, Any]:
    """So that each contender has its own peak memory and settings, and runs the source beside its script."""
    beside = os.environ | {"PYTHONPATH": str(Path(script).resolve().parent.parent / "src")}
    done = subprocess.run([sys.executable, script], input=json.dumps(job), capture_output=True, text=True, env=beside)
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout.splitlines()[-1])
    return result | {"tokens": fmean(sum(len(sampled) for _, sampled in step) for step in result["sequences"])}


def fastest(jobs: dict[str, tuple[str, dict[str, Any]]], rounds: int) -> dict[str, dict[str, Any]]:
    """Each job's fastest run. They take turns, since a shared machine's speed drifts."""
    runs = [{name: in_own_process(*job) for name, job in jobs.items()} for _ in range(rounds)]
    return {name: min((each[name] for each in runs), key=lambda result: result["seconds"]) for name in jobs}


def time_solorl(table: dict[str, Any]) -> dict[str, Any]:
    """Means over the steps after the first. A step's time runs from the end of the one before: journal included."""
    from solorl.recipes.loading import load_recipe
    from solorl.store.journal import Journal
    from solorl.training.run import Context, train_run
    from solorl.training.setup import Setup

    ends, rows, backend = [], [], {}

    def watch(event: Any) -> None:
        if event.kind == "start":
            backend.update(event.data["backend"])
        if event.kind == "step":
            ends.append(time.perf_counter())
            rows.append(event.data)

    setup = Setup(load_recipe(table))
    runs = Path("runs")  # Not /tmp, which may be memory: the journal's writes are to count.
    runs.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=runs, prefix="benchmark-") as folder:
        train_run(setup, Path(folder), Context(watch=watch))
        batches = [Journal(Path(folder)).batch(row["step"]) for row in rows]
    decode = setup.task.chat.tokenizer.decode
    return {
        "seconds": (ends[-1] - ends[0]) / (len(ends) - 1),
        "sample": fmean(row["sample_seconds"] for row in rows[1:]),
        "update": fmean(row["update_seconds"] for row in rows[1:]),
        "peak_memory": peak_memory(),
        "kernels": backend.get("kernels"),
        "sequences": [[(r.prompt_ids, r.sampled_ids) for r in batch.rollouts] for batch in batches[1:]],
        "prompts": [decode(r.prompt_ids) for batch in batches for r in batch.rollouts[:: table["group_size"]]],
    }


if __name__ == "__main__":
    print(json.dumps(time_solorl(json.load(sys.stdin))))
