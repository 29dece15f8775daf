r"""Finds the last closed `\boxed{...}`, in time that is linear in the text whatever its braces."""

import re

MAX_ANSWER = 5000
"""Characters. Nothing longer is an answer."""

_MAX_UNCLOSED = 100
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s{0,20}\{| {1,20}(?=[^\s{])|(?=[\d\\]))")
_LAST_BOX = re.compile(rf"(?s:.*)({_BOX.pattern})")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"-?\d+(?:\.\d+)?(?![\w\\^/])|\\[a-z]+[^\s$]*|[A-Za-z](?![A-Za-z])|-?\d[^\s$]*")


def has_box(text: str) -> bool:
    """Whether a box opens anywhere, closed or not."""
    return _BOX.search(text) is not None


def last_box(text: str) -> str | None:
    """The content of the last closed box, or None if there is none."""
    if "\\boxed" not in text and "\\fbox" not in text:
        return None
    end = len(text)
    for _ in range(_MAX_UNCLOSED):
        if not (box := _LAST_BOX.match(text, 0, end)):
            break
        start = box.end()
        if not box[1].endswith("{"):
            if token := _UNBRACED.match(text, start, min(end, start + MAX_ANSWER)):
                return token[0].removesuffix(".")
        elif (close := closing_brace(text, start, min(end, start + MAX_ANSWER))) is not None:
            return text[start:close].strip()
        elif end - start > MAX_ANSWER and text.count("}", start, end) > text.count("{", start, end):
            return ""
        # A box around an unclosed one is unclosed too, so no character is read twice.
        end = text.rfind("}", 0, box.start(1)) + 1
    return None


def closing_brace(text: str, start: int, end: int) -> int | None:
    """Where the group that opened just before `start` closes."""
    depth = 1
    for brace in _BRACE.finditer(text, start, end):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return None
