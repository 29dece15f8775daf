"""Notices text in a row that is neither in the prompt nor the answer."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from solorl.tasks.files.names import fold
from solorl.tasks.files.reading import quoted

_ASIDE = re.compile(
    r".*(?:solution|rationale|explanation|reasoning|thought|thinking|response|completion|generation|source|url|author)"
    r"s?\d*|(?:final|correct|expected|gold|long|full)?answers?|groundtruth|rewardmodel|reference|target|label|output"
    r"|cot|equation|formula|messages|conversations?|meta(?:data)?|extrainfo|licen[cs]e|tags?|images?|audio"
    r"|.*(?:type|kind|category|subject|topic|domain|difficulty|level|date|time)|(?:uu?|task|problem|question)?id"
)
_DEPTH, _MEMBERS = 4, 50


def is_aside(name: str) -> bool:
    """Whether the name says that a column is not for the model: a worked solution, or a fact about the row."""
    return len(name) < 200 and _ASIDE.fullmatch(fold(name)) is not None


def unseen_texts(row: Mapping[Any, Any], shown: Collection[str], answer: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each column with words that none of the `shown` columns has, and those words."""
    asked = " ".join(_text(row.get(name)) for name in shown)
    for name, value in row.items():
        if isinstance(value, str | list | dict) and isinstance(name, str) and name not in shown and name not in answer:
            text = _text(value)[:1000]
            has_words = text.count(" ") > 1 or len(text) - len(text.encode("ascii", "ignore")) > 7
            if has_words and text not in asked and not is_aside(name):
                yield name, text


def unseen_note(name: str, where: str, text: str) -> str:
    return (
        f"{where}: the column {quoted(name)} holds text that is not in the prompt and that no reward reads, such as "
        f"{quoted(text)}. If the model needs it, name it in task.template."
    )


def _text(value: Any, depth: int = _DEPTH) -> str:
    if isinstance(value, str | float):
        return " ".join(str(value)[:100_000].split())
    if depth and isinstance(value, dict | list | tuple):
        members = list(value.values() if isinstance(value, dict) else value)[:_MEMBERS]
        return " ".join(filter(None, (_text(member, depth - 1) for member in members)))
    return str(value) if type(value) is int and value.bit_length() < 64 else ""
