"""About how many seeds and items would narrow an interval to a given half-width, if the variances stay as seen.

Tables are [seeds, items] of differences in [-1, 1], and half-widths are on that scale.
"""

import math

import numpy as np

from solorl.experiments import intervals

MANY_SEEDS = 30
"""Beyond this many seeds, more items are tried first."""


def items_needed(table: np.ndarray, method: str, alpha: float, target: float) -> int:
    """For an interval over items alone."""
    items = table.shape[-1]
    goal = math.log(2 / alpha)
    if method == "hoeffding":
        needed = 2 * goal / target**2
    elif method == "betting":
        # Bernstein's bound, which the best bets approach; small variances need stakes above the cap.
        needed = 2 * goal * float(table.var()) / target**2 + 4 * goal / (3 * target)
    else:
        needed = _tango_items(table, alpha, target)
    return _round_up(max(needed, 1.1 * items))


def seeds_and_items_needed(table: np.ndarray, alpha: float, target: float) -> tuple[int, int] | None:
    """More seeds alone where a few would do, else more items too; None if out of reach."""
    runs, items = table.shape
    squares = intervals.mean_squares(table)
    seed_variance = max(squares.seed - squares.residual, 0) / items
    item_variance = max(squares.item - squares.residual, 0) / runs
    fewest_items = math.ceil(_tango_items(table, alpha, target)) if intervals.is_sparse(table) else items

    counts = np.arange(runs, max(1000, 10 * runs))
    z, t = intervals.normal_quantile(alpha), intervals.student_quantile(alpha, counts - 1)
    for limit in (max(MANY_SEEDS, 3 * runs), counts[-1]):
        for size in (fewest_items * 2**doublings for doublings in range(8)):
            squared = t**2 * (seed_variance + squares.residual / size) / counts + z**2 * item_variance / size
            enough = counts[(squared < target**2) & (counts <= limit) & ((counts > runs) | (size > items))]
            if enough.size:
                return int(enough[0]), size if size == items else _round_up(size)
    return None


def _tango_items(table: np.ndarray, alpha: float, target: float) -> float:
    """Grow the counts of wins and losses in proportion, in steps of 2%, until the interval is narrow enough."""
    sizes = table.shape[-1] * 1.02 ** np.arange(2500)
    win_rate, loss_rate = table.clip(0, None).mean(), -table.clip(None, 0).mean()
    low, high = intervals.tango_from_counts(win_rate * sizes, loss_rate * sizes, sizes, alpha)
    return float(sizes[(high - low) / 2 <= target].min(initial=sizes[-1]))


def _round_up(count: float) -> int:
    """To two significant digits: these are estimates."""
    unit = 10 ** max(len(str(int(count))) - 2, 0)
    return math.ceil(count / unit) * unit
