"""Tells what a model thought inside `<think>` from what it said."""

import re
from typing import NamedTuple

_TAG = re.compile(r"(</?think>)")


class Speech(NamedTuple):
    thought: str
    said: str
    conclusion: str | None
    """What follows the last thought; None if there is no thought or the last one is still open."""


def split_thought(text: str, thinking: bool = False) -> Speech:
    """Split a reply. `thinking` says that the prompt opened the tag, which a lone `</think>` also shows."""
    first, *rest = _TAG.split(text)
    thought, said = ([first], []) if thinking else ([], [first])
    for tag, part in zip(rest[::2], rest[1::2], strict=True):
        if tag == "</think>" and not thinking:
            thought += said
            said = []
        thinking = tag == "<think>"
        (thought if thinking else said).append(part)
    return Speech("".join(thought), "\n".join(said), rest[-1] if rest and not thinking else None)
