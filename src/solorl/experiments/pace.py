"""How soon each arm reaches the control's final score, with an interval."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from solorl import durable
from solorl.experiments import intervals
from solorl.store import layout

_MOMENTS = 65


class Curve(NamedTuple):
    """A run's evaluations."""

    seconds: np.ndarray
    """Of training, at each one."""
    scores: np.ndarray
    """[evaluations, items]"""

    def at(self, moment: float) -> np.ndarray:
        """Each item's score, on straight lines between evaluations."""
        place = np.interp(moment, self.seconds, np.arange(len(self.seconds)))
        below = min(int(place), len(self.seconds) - 2)
        return self.scores[below] + (place - below) * (self.scores[below + 1] - self.scores[below])


def time_to_accuracy(folder: Path, terms: Mapping[str, Any], verdict: Mapping[str, Any]) -> dict[str, Any] | None:
    """Of an experiment that has its verdict. None without learning curves, or if the control gained nothing."""
    seeds, first = verdict.get("seeds", terms["seeds"]), verdict["comparisons"][0]
    runs = {arm: [layout.run_folder(folder, arm, seed) for seed in seeds] for arm in terms["arms"]}
    curves = {arm: [curve for run in group if (curve := _read_curve(run))] for arm, group in runs.items()}
    if any(len(group) < len(seeds) for group in curves.values()):
        return None
    scored = np.all([np.isfinite(curve.scores).all(0) for group in curves.values() for curve in group], 0)
    curves = {arm: [Curve(each.seconds, each.scores[:, scored]) for each in group] for arm, group in curves.items()}
    control = curves.pop(first["control"])
    before, target = (np.array([curve.scores[place] for curve in control]) for place in (0, -1))
    if not scored.any() or target.mean() <= before.mean():
        return None
    span = first["bounds"][1] - first["bounds"][0]
    return {
        "control": first["control"],
        "score": float(target.mean()),
        "control_seconds": float(np.mean([curve.seconds[-1] for curve in control])),
        "alpha": first["alpha"],
        "arms": {arm: crossing(group, target, first["alpha"], span) for arm, group in curves.items()},
    }


def crossing(curves: Sequence[Curve], target: np.ndarray, alpha: float, span: float = 1.0) -> dict[str, float | None]:
    """When the mean of `curves`, one for each seed, reaches that of `target`, which is [seeds, items].

    The interval holds every moment at which the two cannot be told apart. At the true moment they are equal, so it
    is missed no more often than alpha. None is later than `trained`, the seconds of the shortest run.
    """
    moments = np.linspace(0, min(curve.seconds[-1] for curve in curves), _MOMENTS)
    gaps = []
    for moment in moments:
        table = ((np.array([curve.at(moment) for curve in curves]) - target) / span).clip(-1, 1)
        low, high = intervals.seeds(table, alpha) if len(curves) > 1 else intervals.betting(table[0], alpha)
        gaps.append((table.mean(), low, high))
    means, lows, highs = np.array(gaps).T
    undecided = np.flatnonzero(lows < 0)
    return {
        "seconds": _rise(moments, means),
        "low": _rise(moments, highs),
        "high": _rise(moments, lows, undecided[-1] if undecided.size else 0),
        "trained": float(moments[-1]),
    }


def _rise(moments: np.ndarray, values: np.ndarray, start: int = 0) -> float | None:
    """The first moment, from the index `start` on, at which the values reach 0."""
    reached = start + np.flatnonzero(values[start:] >= -intervals.TINY)
    if not reached.size:
        return None
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return float(np.interp(0, values[around], moments[around]))


def _read_curve(run: Path) -> Curve | None:
    """Items without a score are NaN. None unless there is a whole evaluation at each end, and one between."""
    final, metrics = (durable.read_rows(run / name) for name in (layout.EVALUATION, layout.METRICS))
    seconds, points = np.cumsum([0.0, *(row["seconds"] for row in metrics)]), {}
    for step in layout.evaluated_steps(run):
        if step <= len(metrics) and len(rows := durable.read_rows(layout.evaluation_path(run, step))) == len(final):
            points[step] = [np.nan if row.get("ungraded") else row["value"] for row in rows]
    if len(points) < 3 or not {0, len(metrics)} <= points.keys():
        return None
    return Curve(seconds[list(points)], np.array(list(points.values()), float))
