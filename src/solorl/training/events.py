"""What a run tells those who watch it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Event:
    """`start` carries the recipe, the path taken, the steps done, and whether accuracy and truncation mean anything;
    `step` a row of metrics; `evaluated` the step and its accuracy; `evaluated_set` also a set's name, and `validated`
    the best step so far; `end` the status.
    """

    kind: Literal["start", "step", "evaluated", "evaluated_set", "validated", "end"]
    folder: Path
    data: Mapping[str, Any]


Watcher = Callable[[Event], None]
