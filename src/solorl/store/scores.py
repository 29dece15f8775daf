"""What the rows of an evaluation add up to, and what that figure may be called. Reports read this too."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, Any]]
_JUDGES = {"math", "think", "think_accuracy", "exact", "choice", "first_integer"}


def graded(rows: Rows) -> Rows:
    """An item that no term scored has a `value` of 0, for readers that need a number, and is marked."""
    return [row for row in rows if not row.get("ungraded")]


def mean_value(rows: Rows) -> float:
    """Over the items that have a score, or 0 if none has."""
    values = [row["value"] for row in graded(rows)]
    return math.fsum(values) / max(len(values), 1)


def measure(rows: Rows, judged: bool) -> str:
    """It is an accuracy only if a term judges each reply right or wrong."""
    return "accuracy" if judged and all(row["value"] in (0, 1) for row in rows) else "score"


def is_accuracy(summary: Mapping[str, Any], manifest: Mapping[str, Any]) -> bool:
    """Also for a folder that is not finished, or whose summary is from before it named its measure."""
    if "measure" in summary:
        return summary["measure"] == "accuracy"
    if terms := manifest.get("identity_parts", {}).get("task.rewards"):
        return "grade" in terms or any(text.endswith(", judges") for text in terms.values())
    task = _task(manifest)
    return bool(task.get("eval_reward") or _JUDGES.intersection(task.get("rewards", ())))


def has_passes(summary: Mapping[str, Any], manifest: Mapping[str, Any]) -> bool:
    """A summary from before it named its measure also counted a sum of terms that reached 1 as a pass."""
    summed = "measure" not in summary and not is_accuracy(summary, manifest)
    return "pass_at" in summary and not (summed and len(_task(manifest).get("rewards", ())) > 1)


def _task(manifest: Mapping[str, Any]) -> Mapping[str, Any]:
    return manifest.get("recipe", {}).get("task", {})
