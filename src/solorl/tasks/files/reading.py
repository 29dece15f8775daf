"""What every reader is given and what it hands back."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from solorl.tasks.files.options import FileOptions
from solorl.terminal import one_line

MAX_ROW = 16_000_000
"""Characters in one row."""
MAX_DEPTH = 64
"""Levels of lists and objects in one value."""
MAX_ROWS = 20_000_000
"""Rows in one set of problems, bad ones included."""
MAX_COLUMNS = 200_000
TOO_LONG = f"the row is longer than the limit of {MAX_ROW:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"
HEAD_ROWS = 100
"""How far into a file its header, or its first problem, is looked for."""


class BadRow(Exception):
    """A fault of one row, which `task.skip_invalid` passes over. A reader yields it in place of the row."""

    def __init__(self, fault: str, remedy: str = "Correct it") -> None:
        super().__init__(fault)
        self.remedy = remedy


Row = tuple[int, Any]
"""A row's number in its file, and its values by column name or a `BadRow`."""


@dataclass(frozen=True)
class Table:
    """The rows of one file, worksheet or Python object."""

    origin: str
    rows: Callable[[], Iterator[Row]]
    cells: bool = False
    """Whether it is a grid, in which people write numbers by the custom of their country."""
    delimiter: str | None = None
    selective: bool = False
    """Whether its rows hold only the `needed_columns`."""


@dataclass
class Reading:
    """One call of `load_problems`: what it asks for, and the doubts that it has gathered."""

    options: FileOptions
    split: str
    need_reference: bool
    columns: Collection[str] | None
    skipped: int = 0
    adaptations: set[str] = field(default_factory=set)
    glancing: bool = False
    """Whether a few rows are being read to see what their other columns hold."""
    _doubts: dict[str, tuple[str, str, int]] = field(default_factory=dict)
    """The first and last place of each, and the number of places."""

    @contextmanager
    def looking_ahead(self, glancing: bool = False) -> Iterator[None]:
        """Forget the doubts raised meanwhile, about rows that will be read again."""
        doubts, self.glancing = self._doubts.copy(), glancing
        try:
            yield
        finally:
            self._doubts, self.glancing = doubts, False

    def note(self, where: str, doubt: str) -> None:
        """Record a doubt. One that recurs is told once, with its first place and a count."""
        first, last, count = self._doubts.get(doubt, (where, "", 0))
        self._doubts[doubt] = first, where, count + (where != last)

    def notes(self) -> list[str]:
        return [
            f"{where}{f' and {count - 1:,} more' if count > 1 else ''}: {doubt}."
            for doubt, (where, _, count) in self._doubts.items()
        ]


def quoted(value: object, width: int = 60) -> str:
    """The start of a user's value, for a message."""
    text = str(value)
    return f"'{one_line(text[:width])}{'...' if len(text) > width else ''}'"


def listed(values: Iterable[object], most: int = 12) -> str:
    values = list(values)
    return ", ".join(map(quoted, values[:most])) + (f" and {len(values) - most:,} more" if len(values) > most else "")
