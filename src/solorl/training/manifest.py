"""A run's manifest: what it is, and what has happened to it."""

import functools
import logging
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from solorl import durable
from solorl.errors import InputError
from solorl.records import fingerprint
from solorl.training.folder import FAILURE, FORMAT, now
from solorl.training.journal import Journal
from solorl.training.setup import Setup, changes

logger = logging.getLogger(__name__)

_KEYS = ("recipe", "identity", "identity_parts", "backend", "restores", "extensions", "reward_changes")


@functools.cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("solorl", "torch", "transformers", "peft", "numpy", "tinker", "ray"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _recipe_of(setup: Setup) -> dict[str, Any]:
    return {key: value for key, value in setup.recipe.to_json().items() if key not in ("arms", "experiment")}


def new_manifest(kind: str, setup: Setup, backend: dict[str, Any]) -> dict[str, Any]:
    recipe = _recipe_of(setup)
    return {
        "format": FORMAT,
        "kind": kind,
        "created": now(),
        "recipe": recipe,
        "identity": fingerprint(setup.identity),
        "identity_parts": setup.identity,
        "code_hashes": setup.code_hashes,
        "versions": library_versions(),
        "origin": {"model": setup.recipe.model.name, "digest": setup.identity["model.name"], "seed": recipe["seed"]},
        "backend": backend,
        "notes": setup.workload.notes,
        "restores": [],
        "extensions": [],
        "reward_changes": [],
    }


def refuse_changes(folder: Path, changed: dict[str, str]) -> None:
    if changed:
        advice = "Undo that to resume it, or choose another --out."
        if [*changed] == ["optimizer.decay_steps"]:
            advice += " It follows steps unless it is set: to extend the run, set it to its old value."
        raise InputError(f"{folder} was started with other settings or data: {'; '.join(changed.values())}. {advice}")


def reward_failed_in(folder: Path) -> bool:
    return durable.read_derived(folder / FAILURE).get("error") == "RewardError"


def _mends_reward(stored: dict[str, Any], current: dict[str, Any], changed: dict[str, str]) -> bool:
    """Whether only the code of users' rewards differs: not the terms, their weights, or which one judges."""

    def without_code(terms: dict[str, str]) -> dict[str, str]:
        return {name: re.sub(r"@[0-9a-f]{16}(?=, weight)", "", text) for name, text in terms.items()}

    # A task that grades is a reward's code too.
    code = {"task.rewards", "task.type"} if "grade" in current["task.rewards"] else {"task.rewards"}
    return changed.keys() <= code and without_code(stored["task.rewards"]) == without_code(current["task.rewards"])


class Manifest:
    def __init__(self, folder: Path, data: dict[str, Any]) -> None:
        self.folder, self.data = folder, data

    def write(self) -> None:
        durable.write_json(self.folder / "manifest.json", self.data)

    def record(self, history: str, **entry: Any) -> None:
        self.data[history].append({"time": now(), **entry})
        self.write()

    def check_identity(self, setup: Setup, journal: Journal, reward_failed: bool = False) -> dict[str, str]:
        """Refuse a changed identity, except the mending of whatever made the run fail. Returns the allowed changes."""
        if missing := [key for key in _KEYS if key not in self.data]:
            raise durable.Damaged(f"{self.folder / 'manifest.json'} has no '{missing[0]}'. Restore it from a copy.")
        stored = self.data["identity_parts"]
        changed = changes(stored, setup.identity)
        never_began = journal.empty and (self.folder / FAILURE).exists()
        reward_failed = reward_failed or reward_failed_in(self.folder)
        if not never_began and not (reward_failed and _mends_reward(stored, setup.identity, changed)):
            refuse_changes(self.folder, changed)
        return changed

    def accept_mended_reward(self, setup: Setup, step: int) -> None:
        """`identity` stays the hash that the run began with, since it names the run's checkpoints."""
        parts = self.data["identity_parts"]
        before = parts["task.rewards"]
        parts |= {key: setup.identity[key] for key in ("task.rewards", "task.type")}
        self.record("reward_changes", step=step, before=before, after=parts["task.rewards"])

    def follow(self, setup: Setup, backend: dict[str, Any], step: int) -> None:
        """Take on what may differ between attempts, such as a moved model's path, and record a new length."""
        recipe = _recipe_of(setup)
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
