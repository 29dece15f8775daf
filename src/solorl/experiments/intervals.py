"""Confidence intervals for the mean of paired differences that lie in [-1, 1].

Items are on the last axis. Any leading axes are independent experiments, so that a simulation runs this same code.
"""

from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

FEW_ITEMS = 30
"""Where fewer items than this carry all the variation, mean squares are too rough a guide to it."""

TINY = 1e-12
"""Differences closer than this are the same but for rounding."""


class Interval(NamedTuple):
    low: np.ndarray
    high: np.ndarray


class MeanSquares(NamedTuple):
    """The two-way analysis of variance of a [seeds, items] table."""

    seed: np.ndarray
    item: np.ndarray
    residual: np.ndarray


def normal_quantile(alpha: float) -> float:
    return -NormalDist().inv_cdf(alpha / 2)


def student_quantile(alpha: float, degrees: ArrayLike) -> np.ndarray:
    from scipy.special import stdtrit  # Only several seeds pay for this import.

    return -stdtrit(degrees, alpha / 2)


def tango(differences: np.ndarray, alpha: float) -> Interval:
    """Tango's score interval for paired 0/1 scores. `differences` is [..., items]."""
    wins, losses = differences.clip(0, None).sum(-1), -differences.clip(None, 0).sum(-1)
    return tango_from_counts(wins, losses, differences.shape[-1], alpha)


def tango_from_counts(wins: np.ndarray, losses: np.ndarray, items: int | np.ndarray, alpha: float) -> Interval:
    """`wins` items are right only in the treatment and `losses` only in the control."""
    z = normal_quantile(alpha)

    def keeps(delta: np.ndarray) -> np.ndarray:
        linear = -wins - losses + (2 * items - wins + losses) * delta
        constant = -losses * delta * (1 - delta)
        loss_rate = (np.sqrt(np.maximum(linear**2 - 8 * items * constant, 0)) - linear) / (4 * items)
        return (wins - losses - items * delta) ** 2 <= z**2 * items * (2 * loss_rate + delta * (1 - delta))

    mean = (wins - losses) / items
    return Interval(_edge(keeps, mean, -1), _edge(keeps, mean, 1))


def betting(differences: np.ndarray, alpha: float) -> Interval:
    """The hedged-capital interval of Waudby-Smith and Ramdas (arXiv 2010.09686). `differences` is [..., items].

    The order of the items must not depend on their values.
    """
    return Interval(_betting_low(differences, alpha), -_betting_low(-differences, alpha))


def _betting_low(differences: np.ndarray, alpha: float) -> np.ndarray:
    """Bet, item by item, that the mean exceeds a candidate; a candidate that ever makes us rich is rejected."""
    values = (differences + 1) / 2
    goal = np.log(2 / alpha)
    counts = np.arange(2, values.shape[-1] + 2)
    means = (0.5 + values.cumsum(-1)) / counts
    variances = (0.25 + ((values - means) ** 2).cumsum(-1)) / counts
    # A stake may use only the items before its own.
    earlier = np.concatenate([np.full_like(variances[..., :1], 0.25), variances[..., :-1]], -1)
    stakes = np.sqrt(2 * goal / (values.shape[-1] * earlier))

    def keeps(delta: np.ndarray) -> np.ndarray:
        candidate = np.maximum((delta[..., None] + 1) / 2, TINY)
        # No bet risks more than three quarters of the capital.
        returns = np.minimum(stakes, 0.75 / candidate) * (values - candidate)
        return np.log1p(returns).cumsum(-1).max(-1) < goal

    return _edge(keeps, differences.mean(-1), -1)


def hoeffding(differences: np.ndarray, alpha: float) -> Interval:
    """Hoeffding's bound, which ignores the variance. `differences` is [..., items]."""
    return _around(differences.mean(-1), np.sqrt(2 * np.log(2 / alpha) / differences.shape[-1]))


def seeds(table: np.ndarray, alpha: float) -> Interval:
    """An interval over both seeds and items, from the mean squares of `table`, which is [..., seeds, items].

    Discrete scores defeat the plain formula in two ways, and only there is it widened: see docs/statistics.md.
    """
    runs, items = table.shape[-2:]
    squares = mean_squares(table)
    z, t = normal_quantile(alpha), student_quantile(alpha, runs - 1)
    # Seeds whose totals tie by chance still carry their items' noise, which the residual measures.
    seed_term = np.where(squares.seed > TINY**2 * items, t**2 * squares.seed, z**2 * squares.residual)
    item_term = z**2 * np.maximum(squares.item - squares.residual, 0)
    low, high = _around(table.mean((-2, -1)), np.sqrt((seed_term + item_term) / (runs * items)))

    sparse = is_sparse(table)
    if sparse.any():
        floor = average_seed_tango(table[sparse], alpha)
        low[sparse], high[sparse] = np.minimum(low[sparse], floor.low), np.maximum(high[sparse], floor.high)
    return Interval(low, high)


def mean_squares(table: np.ndarray) -> MeanSquares:
    runs, items = table.shape[-2:]
    by_seed, by_item = table.mean(-1), table.mean(-2)
    mean = by_seed.mean(-1, keepdims=True)
    seed = items * ((by_seed - mean) ** 2).sum(-1)
    item = runs * ((by_item - mean) ** 2).sum(-1)
    total = np.einsum("...si,...si->...", table, table, dtype=float) - runs * items * mean[..., 0] ** 2
    item_degrees = max(items - 1, 1)
    residual = np.maximum(total - seed - item, 0)
    return MeanSquares(seed / (runs - 1), item / item_degrees, residual / ((runs - 1) * item_degrees))


def is_sparse(table: np.ndarray) -> np.ndarray:
    """Whether all but a few items show one difference in every seed: none, the least or the greatest."""
    least, greatest = table.min(-2), table.max(-2)
    departures = [
        np.maximum(-least, greatest) > TINY,
        greatest - least.min(-1, keepdims=True) > TINY,
        greatest.max(-1, keepdims=True) - least > TINY,
    ]
    return np.asarray(np.sum(departures, -1).min(0) < FEW_ITEMS)


def average_seed_tango(table: np.ndarray, alpha: float) -> Interval:
    """Tango's interval for the average seed's wins and losses. A fractional difference is that part of a win."""
    wins, losses = table.clip(0, None).sum(-1).mean(-1), -table.clip(None, 0).sum(-1).mean(-1)
    return tango_from_counts(wins, losses, table.shape[-1], alpha)


def _around(mean: np.ndarray, half_width: np.ndarray) -> Interval:
    return Interval(np.asarray(np.maximum(mean - half_width, -1)), np.asarray(np.minimum(mean + half_width, 1)))


def _edge(keeps: Callable[[np.ndarray], np.ndarray], start: np.ndarray, end: float) -> np.ndarray:
    """Bisect for the point between `start` and `end` at which `keeps` turns false."""
    inside, outside = np.asarray(start, float), np.full(np.shape(start), float(end))
    for _ in range(40):
        middle = (inside + outside) / 2
        kept = keeps(middle)
        inside, outside = np.where(kept, middle, inside), np.where(kept, outside, middle)
    return outside
