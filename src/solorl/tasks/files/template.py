"""Reads `task.template`: text with the names of columns in braces, beside the braces of LaTeX and JSON."""

import re
from dataclasses import dataclass
from functools import lru_cache

MAX_TEMPLATE = 100_000
"""Characters."""
_BRACES = re.compile(r"\\[{}]|[{}]")
# One letter is more likely a \n or a \t that no quotes have turned into its character.
_COMMAND = re.compile(r"\\[A-Za-z]{2,}\*?(?:\[\w*\])?(?=\{)")
_NAME = re.compile(r'[^{}"\\\n]{1,200}')


@dataclass(frozen=True)
class Template:
    texts: tuple[str, ...]
    """What stands before, between and after the columns."""
    columns: tuple[str, ...]
    kept: tuple[str, ...]
    """What stands in braces that were taken for LaTeX."""


@lru_cache(maxsize=16)
def parse_template(text: str) -> Template:
    """Raises `ValueError` if the braces do not pair up, or if no column is named."""
    closing, dropped = _pair_braces(text)
    arguments = {command.end() for command in _COMMAND.finditer(text)}
    names, kept = [], []
    for start, end in sorted(closing.items()):
        if start in dropped:
            continue
        if start in arguments and end > start + 1:
            arguments.add(end + 1)  # as in \frac{1}{2}
        if closing.get(start + 1) == end - 1:
            dropped |= {start + 1, end - 1}
        elif name := _NAME.fullmatch(text, start + 1, end):
            is_number = name[0].isdecimal() and not text.endswith(("^", "_"), 0, start)
            if start not in arguments and (is_number or any(map(str.isalpha, name[0]))):
                names.append((start, end))
            else:
                kept.append(name[0])
    if not names:
        raise ValueError(
            "it names no column, so every prompt would be the same. Put each name in single braces, as in "
            "'{Body} {Question}', and not directly after a LaTeX command"
        )
    bounds = zip([0, *(end + 1 for _, end in names)], [*(start for start, _ in names), len(text)], strict=True)
    texts = ["".join(text[place] for place in range(*span) if place not in dropped) for span in bounds]
    return Template(tuple(texts), tuple(text[start + 1 : end] for start, end in names), tuple(kept))


def _pair_braces(text: str) -> tuple[dict[int, int], set[int]]:
    """Where each opening brace closes, and the second half of each doubled brace that has no partner."""
    closing, opened, lone = {}, [], []
    for brace in _BRACES.finditer(text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened:
            closing[opened.pop()] = brace.start()
        elif brace[0] == "}":
            lone.append(brace.start())
    lone += opened
    doubles = set(lone[1::2])
    for place in lone[::2]:
        if place + 1 not in doubles or text[place] != text[place + 1]:
            raise ValueError(
                f"the {text[place]} at character {place + 1:,} has no partner. Add it, or write {text[place] * 2} "
                "for the brace itself"
            )
    return closing, doubles
