"""How long work says what it is doing, and how far it is.

Work only leaves a way to count it, and whoever watches does the counting, so an inner loop pays nothing. Phases nest
by context: a new thread's phases are seen if it runs in `contextvars.copy_context()`.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Count(NamedTuple):
    done: int
    total: int
    unit: str
    tokens: int = 0


class Activity(NamedTuple):
    """What one thread is doing: its phases from the outermost, with the count and the age of the innermost."""

    run: Path | None
    names: tuple[str, ...]
    reached: Count | None
    seconds: float


class Phase:
    """One thread works in it, and any other may read it."""

    def __init__(self, name: str, run: Path | None, counted: bool) -> None:
        self.name, self.run, self.counted = name, run, counted
        self.started = time.monotonic()
        self.inner: list[Phase] = []
        # One attribute, so that a reader never adds a finished batch to the count that already holds it.
        self.counts: tuple[Count | None, Callable[[], Count] | None] = None, None
        """Where the work stood before the current batch, and how to count that batch."""

    def count(self) -> Count | None:
        before, count_batch = self.counts
        batch = count_batch() if count_batch else None
        if before is None or batch is None:
            return before or batch
        return before._replace(done=min(before.done + batch.done, before.total), tokens=before.tokens + batch.tokens)

    def activities(self) -> list[Activity]:
        names = (self.name,) if self.name else ()
        inner = [activity for phase in tuple(self.inner) for activity in phase.activities()]
        if not inner:
            return [Activity(self.run, names, self.count(), time.monotonic() - self.started)]
        return [activity._replace(run=activity.run or self.run, names=names + activity.names) for activity in inner]


_current: ContextVar[Phase | None] = ContextVar("solorl_phase", default=None)


@contextmanager
def phase(name: str = "", *, run: Path | None = None, counted: bool = True) -> Iterator[Phase]:
    """Name the block's work, or the `run` that it is for. Unless it is `counted`, it shows only its time."""
    outer, new = _current.get(), Phase(name, run, counted)
    siblings = outer.inner if outer else []
    siblings.append(new)
    token = _current.set(new)
    try:
        yield new
    finally:
        _current.reset(token)
        siblings.remove(new)


def follow(
    items: Sequence[T], unit: str, done: Callable[[T], object], tokens: Callable[[T], int] | None = None
) -> None:
    """Count the current phase by the `items` that are `done`. Both functions may be called from another thread."""

    def count() -> Count:
        return Count(
            sum(bool(done(item)) for item in items), len(items), unit, sum(map(tokens, items)) if tokens else 0
        )

    if (current := _current.get()) and current.counted:
        current.counts = current.counts[0], count


def reached(done: int, total: int, unit: str) -> None:
    """Say where a phase that goes in batches stands. What it follows next is added to `done`."""
    if current := _current.get():
        so_far = current.count()
        current.counts = Count(done, total, unit, so_far.tokens if so_far else 0), None
