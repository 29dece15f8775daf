"""Journal records of every format, as the newest. Reports read this too, so it needs neither NumPy nor pydantic.

A record says its own format, and one that does not is of format 1. It is read as it lies, and never rewritten.
"""

from pathlib import Path
from typing import Any

from solorl import durable
from solorl.store import layout

FORMATS = {"run": 2, "evaluation": 1, "experiment": 1, "sweep": 1}
"""The newest of each kind of folder."""


def read_record(run: Path, step: int, kind: str) -> dict[str, Any]:
    path = layout.record_path(run, step, kind)
    record = durable.read_sealed(path)
    if record["step"] != step:
        raise durable.Damaged(f"{path} holds step {record['step']}. Restore it from a copy.")
    if record.pop("format", 1) == 1 and kind == "prepare":
        record["datums"] = [{"rollout": n, "advantages": row} for n, row in enumerate(record.pop("advantages"))]
        record["source_state"] = {"curriculum": record.pop("curriculum")}
        del record["sampled_with"]
    return record


def write_record(run: Path, step: int, kind: str, record: dict[str, Any]) -> None:
    durable.write_sealed(layout.record_path(run, step, kind), {"format": FORMATS["run"], "step": step, **record})


def read_rollouts(run: Path, step: int) -> list[dict[str, Any]]:
    """A step's rollouts as JSON, each with its `advantages`; none if the run was copied without its journal."""
    try:
        batch = read_record(run, step, "prepare")
    except FileNotFoundError:
        return []
    advantages = {datum.get("rollout"): datum["advantages"] for datum in batch["datums"]}
    return [row | {"advantages": advantages.get(index, [])} for index, row in enumerate(batch["rollouts"])]
