"""Per-item scores: read from any tool's files, checked, and paired by id."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from solorl.errors import InputError
from solorl.experiments.score_files import score_rows
from solorl.tasks.files.reading import listed, quoted


@dataclass(frozen=True, slots=True)
class Scores:
    """One run's score on each item, by id. `source` names the run in messages."""

    source: str
    values: Mapping[str, float]
    evaluator_id: str | None = None
    notes: tuple[str, ...] = ()
    """What reading the file guessed or left out, such as a row of totals."""
    ungraded: frozenset[str] = frozenset()
    """The items that no reward term scored. Their values mean nothing."""


def read_scores(path: str | Path) -> Scores:
    """Read a JSONL or CSV file with an `item_id` and a `value` in each row."""
    rows, notes = score_rows(Path(path).expanduser())
    if not rows:
        raise InputError(f"{path} has no scores. Give it a row with an item_id and a value for each item.")
    values: dict[str, float] = {}
    evaluator = ""
    for row in rows:
        if row.item in values:
            raise InputError(
                f"{row.where}: item {quoted(row.item)} is repeated. Give one row an item, averaging its samples, "
                "and one file a seed."
            )
        values[row.item] = row.value
        evaluator = evaluator or row.evaluator
        if row.evaluator not in ("", evaluator):
            raise InputError(
                f"{row.where}: the evaluator_id is {quoted(row.evaluator)}, but earlier rows have {quoted(evaluator)}. "
                "Score every item with the same evaluator."
            )
    return Scores(str(path), values, evaluator or None, tuple(notes), frozenset(r.item for r in rows if r.ungraded))


def pair(arms: Mapping[str, Sequence[Scores]], bounds: tuple[float, float]) -> np.ndarray:
    """The scores as [arms, seeds, items], with the items in an order that depends only on their ids.

    An item that lacks a score in any run is left out.
    """
    _check_seeds(arms)
    runs = [run for seeds in arms.values() for run in seeds]
    _check_evaluators(runs)
    for run in runs:
        if not run.values:
            raise InputError(f"{run.source} has no scores. Evaluate at least one item.")
        _check_has_items(run, runs[0])
        _check_has_items(runs[0], run)
    if not (scored := runs[0].values.keys() - {item for run in runs for item in run.ungraded}):
        raise InputError("No item has a score in every run. Have the reward return a number, and not None, for more.")
    ids = sorted(scored, key=lambda item: hashlib.sha256(item.encode(errors="surrogatepass")).digest())
    return np.array([[_in_order(run, ids, bounds) for run in seeds] for seeds in arms.values()])


def _check_seeds(arms: Mapping[str, Sequence[Scores]]) -> None:
    counts = {len(seeds) for seeds in arms.values()}
    if len(counts) > 1 or counts == {0}:
        numbers = ", ".join(f"{name} has {len(seeds)}" for name, seeds in arms.items())
        raise InputError(f"The arms need the same number of seeds, but {numbers}. Give one score file a seed for each.")
    for name, seeds in arms.items():
        seen = set()
        for run in seeds:
            if (identity := _identity(run.source)) in seen:
                raise InputError(f"{run.source} is given twice for {name}. Each seed needs the file of its own run.")
            seen.add(identity)


def _identity(source: str) -> object:
    """The same for every path and link to one file."""
    try:
        status = Path(source).stat()
    except (OSError, ValueError):
        return source
    return (status.st_dev, status.st_ino) if status.st_ino else source


def _check_evaluators(runs: Sequence[Scores]) -> None:
    named = [run for run in runs if run.evaluator_id is not None]
    for run in named:
        if run.evaluator_id != named[0].evaluator_id:
            raise InputError(
                f"The evaluators differ: {named[0].source} has evaluator_id {quoted(named[0].evaluator_id)} and "
                f"{run.source} has {quoted(run.evaluator_id)}. Score every run with the same evaluator."
            )


def _check_has_items(run: Scores, other: Scores) -> None:
    if missing := other.values.keys() - run.values.keys():
        raise InputError(
            f"{run.source} is missing {len(missing):,} of the items in {other.source}: {listed(sorted(missing), 5)}. "
            "Score every run on the same items, under the same ids."
        )


def _in_order(run: Scores, ids: Sequence[str], bounds: tuple[float, float]) -> np.ndarray:
    values = np.array([run.values[item] for item in ids], float)
    slack = 1e-9 * (bounds[1] - bounds[0])  # A mean of ones can exceed 1 by rounding.
    inside = (values >= bounds[0] - slack) & (values <= bounds[1] + slack)
    if not inside.all():
        index = int(inside.argmin())
        where = f"{run.source}, item {quoted(ids[index])}"
        if not math.isfinite(values[index]):
            raise InputError(f"{where}: the value is not a finite number. Score the item again.")
        raise InputError(
            f"{where}: the value {values[index]:g} is outside the bounds, {bounds[0]:g} to {bounds[1]:g}. "
            "Give the lowest and highest possible score as the bounds, such as --bounds 0 100."
        )
    return values.clip(*bounds)
