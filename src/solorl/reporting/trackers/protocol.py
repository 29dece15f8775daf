"""What a tracker is given, and what it must do."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class TrackedRun:
    folder: Path
    id: str
    """The same on every resume."""
    name: str
    group: str | None
    """The experiment and arm, for a run that has them."""
    recipe: Mapping[str, Any]


class Tracker(Protocol):
    """Once opened, it is given the whole run from its start, and sees to it that each point stands once."""

    def step(self, step: int, values: Mapping[str, float], when: float) -> None:
        """`when` is a Unix time."""

    def evaluation(self, step: int, accuracy: float, when: float, curve: str) -> None:
        """`curve` is `eval`, `eval/NAME` for a named set, or `validation`."""

    def close(self, failed: bool) -> None: ...
