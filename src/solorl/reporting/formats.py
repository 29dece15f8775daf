"""Numbers and text as people read them, alike on a terminal, in a notebook and on the page."""

import re
from collections.abc import Iterable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from users and models, with nothing in it that a terminal would obey."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def are_fractions(scores: Iterable[float | None]) -> bool:
    """A user's reward may score outside [0, 1], and then none of its scores is a percentage."""
    return all(0 <= value <= 1 for value in scores if value is not None)


def score(value: float | None, fraction: bool = True) -> str:
    if value is None:
        return "unknown"
    return f"{value:.1%}" if fraction and are_fractions([value]) else f"{value:.4g}"


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{rest:02d}s"
