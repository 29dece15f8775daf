"""What every reward term provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from solorl.records import Reply


class Outcome(NamedTuple):
    """One term's view of one reply, before weighting."""

    value: float | None
    correct: bool | None = None
    prediction: str | None = None
    error: str | None = None


class Progress(NamedTuple):
    """The fields of TRL's `trainer_state` that reward schedules read."""

    global_step: int
    max_steps: int


@dataclass(frozen=True, slots=True)
class Builtin:
    """A term that scores each reply alone."""

    score: Callable[[Reply], Outcome]
    judges: bool = False
    """Whether it compares the reply with the reference."""
    ideal: Callable[[str], str] | None = None
    """Writes a reference as this term expects to find it in a reply."""
    identity: str = "built-in"
    columns: frozenset[str] = frozenset()
    """Those that it judges by, in place of the reference."""
    score_all: Callable[[Sequence[Reply]], list[Outcome]] | None = None
    """The same outcomes, sooner."""

    def __call__(self, replies: Sequence[Reply], progress: Progress) -> list[Outcome]:
        return self.score_all(replies) if self.score_all else [self.score(reply) for reply in replies]
