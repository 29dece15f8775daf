r"""Finds closed `\boxed{...}` from the end of a text, in time that is linear in it whatever its braces."""

import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_ANSWER = 5000
"""Characters. Nothing longer is an answer."""

_MAX_BOXES = 101
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s{0,20}\{| {1,20}(?=[^\s{])|(?=[\d\\]))")
_LAST_BOX = re.compile(rf"(?s:.*)({_BOX.pattern})")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"-?\d+(?:\.\d+)?(?![\w\\^/])|\\[a-z]+[^\s$]*|[A-Za-z](?![A-Za-z])|-?\d[^\s$]*")


class Box(NamedTuple):
    content: str
    """Empty also where it is too long to be an answer."""
    start: int
    end: int


def has_box(text: str) -> bool:
    """Whether a box opens anywhere, closed or not."""
    return _BOX.search(text) is not None


def last_box(text: str) -> str | None:
    """The content of the last closed box, or None if there is none."""
    return next((box.content for box in boxes_from_last(text)), None)


def boxes_from_last(text: str) -> Iterator[Box]:
    """The closed boxes that hold no other box, the last one first."""
    if "\\boxed" not in text and "\\fbox" not in text:
        return
    end = len(text)
    for _ in range(_MAX_BOXES):
        if not (box := _LAST_BOX.match(text, 0, end)):
            return
        start, found = box.end(), None
        if not box[1].endswith("{"):
            if token := _UNBRACED.match(text, start, min(end, start + MAX_ANSWER)):
                found = Box(token[0].removesuffix("."), box.start(1), token.end())
        elif (close := closing_brace(text, start, min(end, start + MAX_ANSWER))) is not None:
            found = Box(text[start:close].strip(), box.start(1), close + 1)
        elif end - start > MAX_ANSWER and text.count("}", start, end) > text.count("{", start, end):
            found = Box("", box.start(1), end)
        if found:
            yield found
        # A box around an unclosed one is unclosed too, so no character is read twice.
        end = found.start if found else text.rfind("}", 0, box.start(1)) + 1


def closing_brace(text: str, start: int, end: int) -> int | None:
    """Where the group that opened just before `start` closes."""
    depth = 1
    for brace in _BRACE.finditer(text, start, end):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return None
