"""Numbers as people read them, alike on a terminal, in a notebook and on the page."""

from collections.abc import Iterable


def are_fractions(scores: Iterable[float | None]) -> bool:
    """A user's reward may score outside [0, 1], and then none of its scores is a percentage."""
    return all(0 <= value <= 1 for value in scores if value is not None)


def score(value: float | None, fraction: bool = True) -> str:
    if value is None:
        return "unknown"
    return f"{value:.1%}" if fraction and are_fractions([value]) else f"{value:.4g}"


def scored_items(items: int, ungraded: int, noun: str = "items") -> str:
    """What a mean is over."""
    return f"{items - ungraded:,} {noun}" + f" ({ungraded:,} more got no score)" * bool(ungraded)


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{rest:02d}s"
