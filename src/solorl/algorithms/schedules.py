"""The learning rate of each step."""

import math
from collections.abc import Sequence

from solorl.records import Datum


def rate_factor(step: int, warmup_steps: int, decay: str, decay_steps: int) -> float:
    """The share of the peak rate at `step`, counted from 1. It is above 0 up to `decay_steps`, and stays there."""
    if step <= warmup_steps:
        return step / warmup_steps
    done = max(0, min(step, decay_steps) - warmup_steps - 1) / max(1, decay_steps - warmup_steps)
    return {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[decay]


def evidence_factor(datums: Sequence[Datum], enough: int | None) -> float:
    """Adam takes as long a step on one mistake as on twenty, though it is then mostly noise.

    A step whose advantages are all positive counts as one mistake, so that it still trains.
    """
    if enough is None:
        return 1.0
    mistakes = sum(sum(datum.advantages) < 0 for datum in datums)
    return min(max(mistakes, 1) / enough, 1.0)
