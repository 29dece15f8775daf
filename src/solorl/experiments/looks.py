"""The planned numbers of seeds at which an experiment may stop, and each one's share of the error rate."""

import math
from collections.abc import Sequence
from itertools import count, islice, pairwise

_FIRST_LOOK = 3
"""Of a recipe with one seed. An interval over two seeds is too wide to be worth a share."""


def planned_seeds(given: Sequence[int], most: int | None) -> list[int]:
    """`given`, and then the lowest whole numbers that it lacks."""
    others = (seed for seed in count() if seed not in given)
    return [*given, *islice(others, max((most or 0) - len(given), 0))]


def planned_looks(given: int, most: int) -> list[int]:
    """From `given` seeds to `most`, in equal ratios of at most two."""
    first = min(given if given > 1 else _FIRST_LOOK, most)
    gaps = math.ceil(math.log2(most / first))
    return [*(round(first * (most / first) ** (gap / gaps)) for gap in range(gaps)), most]


def alpha_shares(looks: Sequence[int]) -> list[float]:
    """In proportion to the seeds that each look adds. They sum to 1, so all looks' intervals hold together."""
    return [(after - before) / looks[-1] for before, after in pairwise([0, *looks])]
