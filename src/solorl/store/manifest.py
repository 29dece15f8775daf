"""A run's manifest: what it is, and what has happened to it."""

import functools
import logging
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from solorl import durable
from solorl.records import fingerprint
from solorl.store import layout
from solorl.store.folder import now
from solorl.store.formats import FORMATS

logger = logging.getLogger(__name__)

GRADING = 2
"""The number of the grader's rules. Raise it when a reply's grade changes, so that stored runs are graded again."""

_KEYS = ("recipe", "identity", "identity_parts", "backend", "restores", "extensions", "reward_changes")


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("solorl", "torch", "transformers", "peft", "numpy", "tinker", "ray", "sandlock"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


class Definition(NamedTuple):
    """What a run is, as JSON."""

    recipe: dict[str, Any]
    identity: dict[str, Any]
    code_hashes: int
    notes: list[str]


def new_manifest(kind: str, definition: Definition, backend: dict[str, Any]) -> dict[str, Any]:
    recipe, identity = definition.recipe, definition.identity
    return {
        "format": FORMATS[kind],
        "kind": kind,
        "created": now(),
        "recipe": recipe,
        "identity": fingerprint(identity),
        "identity_parts": identity,
        "code_hashes": definition.code_hashes,
        "grading": GRADING,
        "versions": library_versions(),
        "origin": {"model": recipe["model"]["name"], "digest": identity["model.name"], "seed": recipe["seed"]},
        "backend": backend,
        "notes": definition.notes,
        "restores": [],
        "extensions": [],
        "reward_changes": [],
    }


def reward_failed_in(folder: Path) -> bool:
    return durable.read_derived(folder / layout.FAILURE).get("error") in ("RewardError", "RewardStopped")


class Manifest:
    def __init__(self, folder: Path, data: dict[str, Any]) -> None:
        """`data` is empty for a run that has not begun."""
        if data and (missing := [key for key in _KEYS if key not in data]):
            raise durable.Damaged(f"{folder / layout.MANIFEST} has no '{missing[0]}'. Restore it from a copy.")
        self.folder, self.data = folder, data

    def write(self) -> None:
        durable.write_json(self.folder / layout.MANIFEST, self.data)

    def record(self, history: str, **entry: Any) -> None:
        self.data[history].append({"time": now(), **entry})
        self.write()

    def raise_format(self) -> None:
        """Call this before the first new record, so that a solorl which could not read it refuses the folder."""
        if self.data["format"] < FORMATS["run"]:
            self.data["format"] = FORMATS["run"]
            self.write()

    def accept_mended_reward(self, identity: dict[str, Any], step: int) -> None:
        """`identity` stays the hash that the run began with, since it names the run's checkpoints."""
        parts = self.data["identity_parts"]
        before = parts["task.rewards"]
        parts |= {key: identity[key] for key in ("task.rewards", "task.type")}
        self.record("reward_changes", step=step, before=before, after=parts["task.rewards"])

    def follow(self, recipe: dict[str, Any], backend: dict[str, Any], step: int) -> None:
        """Take on what may differ between attempts, such as a moved model's path, and record a new length."""
        before, after = ({key: table[key] for key in ("steps", "budget")} for table in (self.data["recipe"], recipe))
        self.data |= {"recipe": recipe, "backend": self.data["backend"] or backend}
        # A manifest that names no kernels is from before there were two sets.
        first = self.data["backend"].get("kernels", "torch")
        if step and backend.get("kernels", first) != first:
            logger.warning(
                "This run began on %s kernels and goes on with %s ones, which round differently. "
                "For an uninterrupted run's bits, use the same backend.native_kernels and C compiler as then.",
                first,
                backend["kernels"],
            )
        if before != after:
            self.data["extensions"].append({"time": now(), "step": step, "before": before, "after": after})
        self.write()
