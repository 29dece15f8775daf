"""Reads a set of real numbers in any notation, and gives it one form: its boundaries, and what lies in it."""

import functools
import itertools
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from solorl.tasks.grading.arithmetic import exact_value
from solorl.tasks.grading.structure import read_collection, read_inequality, split, unwrapped

SET_SIGN = re.compile(r"[<>]|\\(?:le|ge|ne|setminus|cap|notin)(?![a-z])|except|excluding|\\\{[^|:]*(?:[|:]|such)")
"""Only an answer that has one of these needs this module."""

_MAX_DEPTH = 8
_MAX_BOUNDARIES = 100
_VARIABLE = r"(?:[A-Za-z]|\\theta)"
_BUILDER = re.compile(
    rf"\\?\{{ ?(?P<variable>{_VARIABLE}) ?(?:\\in(?![a-z])(?P<domain>[^|:]+))?(?:[|:]|such that)(?P<rule>.+?)\\?\}}"
)
_CONDITION = re.compile(rf"(?P<variable>{_VARIABLE}) ?(?P<sign>=|\\(?:ne|notin|in)(?![a-z]))(?P<rest>.+)")
_INTEGERS = re.compile(r" ?(?:\\mathbb ?)?\{?Z\}? ?")
_REALS = re.compile(r"(?:R|\(-\\infty ?, ?\\infty ?\))(?P<half>[\^_]\{?[-+]\}?)?")
_CLAUSES = r",? ?\b(?:or|and)\b|[,;]"
_LESS = r"\\setminus|,? ?\b(?:except(?: for)?|excluding)\b"

Position = Fraction | float
Holds = Callable[[Position], bool]


class RealSet(NamedTuple):
    boundaries: list[str]
    """As they were written, from the lowest."""
    inside: list[bool]
    """For the stretch below the first boundary, that boundary, the stretch above it, and so on."""
    variable: str | None
    """The name that an inequality constrains. That of a set-builder is bound, and so does not count."""


class _NotASet(Exception):
    pass


class _NoValue(Exception):
    pass


def read_real_set(text: str) -> RealSet | None:
    """None if normalized `text` is no such set, or an empty one, or a list of guesses such as `x > 2 or x > 3`."""
    whole, clauses = _read(text), split(text, _CLAUSES)[::2]
    if whole and len(clauses) > 1:
        parts = [part for part in map(_read, clauses) if part and part.boundaries]
        if len(parts) > 1 and any(part[:2] == whole[:2] for part in parts):
            return None
    return whole


def _read(text: str, as_written: bool = False) -> RealSet | None:
    reader = _Reader(as_written)
    try:
        holds = reader.read(text, 0)
    except _NoValue:
        return _read(text, as_written=True)
    except (_NotASet, ArithmeticError):
        return None
    points = sorted(reader.points)
    between: list[Position] = [(low + high) / 2 for low, high in itertools.pairwise(points)]
    boundaries, inside = [], [holds(-math.inf)]
    for point, above in zip(points, [*between, math.inf], strict=False):
        if not inside[-1] == holds(point) == holds(above):
            boundaries.append(reader.points[point])
            inside += [holds(point), holds(above)]
    # A boundary that drops out may do so only because the order of writing is not that of size.
    if not any(inside) or len(reader.variables) > 1 or (as_written and len(boundaries) < len(points)):
        return None
    return RealSet(boundaries, inside, None if _BUILDER.fullmatch(text) else next(iter(reader.variables), None))


class _Reader:
    def __init__(self, as_written: bool) -> None:
        """`as_written` takes the boundaries to rise in the order of their writing, for those without a value here."""
        self.points: dict[Fraction, str] = {}
        self.variables: set[str] = set()
        self._as_written = as_written

    def read(self, text: str, depth: int) -> Holds:
        text = unwrapped(text) if not _BUILDER.fullmatch(text) else text
        if depth > _MAX_DEPTH:
            raise _NotASet
        if len(parts := split(text, _LESS)[::2]) > 1 and not _CONDITION.fullmatch(text):
            whole, removed = self.read(parts[0], depth + 1), [self._members(part, depth + 1) for part in parts[1:]]
            return lambda x: whole(x) and not any(holds(x) for holds in removed)
        # In `x \ne 1, 2` and `x \in A \cup B`, the rest of the text belongs to the one condition.
        if (condition := _CONDITION.fullmatch(text)) and not re.search(
            r"[<>=]|\\(?:le|ge|ne|notin|in)(?![a-z])", condition["rest"]
        ):
            self.variables.add(condition["variable"])
            members = self._members(condition["rest"], depth + 1)
            return members if condition["sign"] in ("=", r"\in") else lambda x: not members(x)
        for separator, combine in ((r",? ?\bor\b|\\cup|(?<=[)\]]) ?U", any), (r",? ?\band\b|\\cap|[,;]", all)):
            if len(parts := split(text, separator)[::2]) > 1:
                return functools.partial(_combined, combine, [self.read(part, depth + 1) for part in parts])
        if builder := _BUILDER.fullmatch(text):
            self.variables.add(builder["variable"])
            if _INTEGERS.fullmatch(builder["domain"] or ""):
                return self._integers(self.read(builder["rule"].strip(), depth + 1))
            sets = [self.read(part.strip(), depth + 1) for part in (builder["domain"] or "R", builder["rule"])]
            return functools.partial(_combined, all, sets)
        if reals := _REALS.fullmatch(text):
            return self._interval({"": r"(-\infty, \infty)", "+": r"(0, \infty)", "-": r"(-\infty, 0)"}[_sign(reals)])
        if inequality := read_inequality(text):
            self.variables.add(inequality.variable)
            return self._interval(inequality.interval)
        if text.startswith(r"\{") and (finite := read_collection(text)) and finite.kind == "set":
            return {self._position(member) for member in finite.members}.__contains__
        return self._interval(text)

    def _integers(self, holds: Holds) -> Holds:
        if self._as_written or not self.points or holds(-math.inf) or holds(math.inf):
            raise _NotASet
        candidates = range(math.floor(min(self.points)), math.ceil(max(self.points)) + 1)
        if candidates[_MAX_BOUNDARIES:]:
            raise _NotASet
        return {self._position(str(number)) for number in candidates if holds(number)}.__contains__

    def _members(self, text: str, depth: int) -> Holds:
        """A set, or a bare list of its numbers."""
        text = text.strip()
        if re.match(r"R\b|\\\{|[(\[][^()\[\]]*,|.*(?:[<>=]|\\infty)", text):
            return self.read(text, depth)
        listed = read_collection(text)
        return {self._position(member) for member in (listed.members if listed else [unwrapped(text)])}.__contains__

    def _interval(self, text: str) -> Holds:
        interval = read_collection(text)
        if not interval or interval.kind not in ("()", "(]", "[)", "[]") or len(interval.members) != 2:
            raise _NotASet
        low, high = map(self._position, interval.members)
        if low >= high:
            raise _NotASet
        has_low, has_high = interval.kind[0] == "[" or low == -math.inf, interval.kind[1] == "]" or high == math.inf
        return lambda x: low < x < high or (has_low and x == low) or (has_high and x == high)

    def _position(self, text: str) -> Position:
        """Where a number lies, closely enough to order it. Whether two boundaries are equal is decided elsewhere."""
        if (spelling := text.replace(" ", "")) in (r"\infty", r"-\infty"):
            return -math.inf if spelling[0] == "-" else math.inf
        if len(self.points) >= _MAX_BOUNDARIES:
            raise _NotASet
        if self._as_written:
            spellings = [point.replace(" ", "") for point in self.points.values()]
            position = Fraction([*spellings, spelling].index(spelling))
        else:
            position = _rough_value(text)
        self.points.setdefault(position, text)
        return position


def _rough_value(text: str) -> Fraction:
    text = re.sub(r"\\sqrt\{(\d{1,15})\}", lambda root: f"({math.sqrt(int(root[1]))})", text)
    value = exact_value(re.sub(r"(?<![\\a-z\d])e\b", f"({math.e})", text.replace(r"\pi", f"({math.pi})")))
    if value is None:
        raise _NoValue
    return value


def _sign(reals: re.Match[str]) -> str:
    return (reals["half"] or "").strip("^_{}")


def _combined(combine: Callable[[list[bool]], bool], sets: list[Holds], x: Position) -> bool:
    return combine([holds(x) for holds in sets])
