"""Small real runs on a tiny model, and ways to compare their folders."""

import json
from pathlib import Path

from safetensors.numpy import load_file


def low_ids(completion_ids, **_):
    """A reward that a random model earns about half of, and can learn in a few steps."""
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]


def high_ids(completion_ids, **_):
    """A reward that the tiny model's greedy replies earn little of, so that learning shows in an evaluation."""
    return [1 - value for value in low_ids(completion_ids)]


def starts_low(completion_ids, **_):
    """A reward of 0 or 1."""
    return [float(ids[0] < 130) for ids in completion_ids]


def problems(count=24):
    return [
        {"question": f"What is {n} + {n * n}?" + " Be quick." * (n % 3), "answer": str(n + n * n)} for n in range(count)
    ]


def write_problems(path, rows=None):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows or problems()))
    return str(path)


def recipe(model, **overrides):
    """Keywords are dotted keys, written with `__` for the dot."""
    return {
        "steps": 3,
        "rollouts": 8,
        "group_size": 1,
        "checkpoint_every": 2,
        "model": {"name": model, "lora_rank": 4},
        "task": {"train": problems(), "eval_size": 6, "rewards": [f"{__file__}:low_ids"], "instruction": ""},
        "sampling": {"max_tokens": 4},
        "optimizer": {"lr": 1e-2},
        **{key.replace("__", "."): value for key, value in overrides.items()},
    }


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def weights(run):
    """The final weights as bytes, by name."""
    (file,) = (Path(run) / "final").glob("*.safetensors")
    return {name: tensor.tobytes() for name, tensor in load_file(file).items()}


def outcome(run):
    """All that must not depend on interruptions: weights, metrics without timings, and the evaluation."""
    metrics = [{k: v for k, v in row.items() if "seconds" not in k} for row in rows(Path(run) / "metrics.jsonl")]
    return {"weights": weights(run), "metrics": metrics, "eval": rows(Path(run) / "eval.jsonl")}
