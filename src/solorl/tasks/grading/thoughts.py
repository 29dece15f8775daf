"""Tells what a model thought from what it said, whichever way its family marks a thought."""

import re
from collections.abc import Collection
from typing import NamedTuple

_FINAL_CHANNEL = "<|channel|>final<|message|>"
_CLOSERS = {
    **{f"<{tag}>": f"</{tag}>" for tag in ("think", "thinking", "thought", "reasoning", "seed:think")},
    "[THINK]": "[/THINK]",
    "\u25c1think\u25b7": "\u25c1/think\u25b7",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<start_working_out>": "<end_working_out>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": _FINAL_CHANNEL,
    "<|channel|>commentary": _FINAL_CHANNEL,
}
"""Each mark that opens a thought, and the one that closes it."""
_MARK = re.compile("(" + "|".join(map(re.escape, dict.fromkeys([*_CLOSERS, *_CLOSERS.values()]))) + ")")
_CHANNEL_TOKENS = frozenset({"<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"})
_FINAL_HEADER = re.compile(r"<\|channel\|> ?final(?:[^<]{0,40}(?:<\|constrain\|>[^<]{0,40})?<\|message\|>)?")
_FRAMING = re.compile(r"<\|start\|>(?:assistant)?|<\|(?:end|return|call)\|>")


class Speech(NamedTuple):
    thought: str
    said: str
    conclusion: str | None
    """What follows the last thought; None if there is no thought or the last one is still open."""


def split_thought(text: str, thinking: bool = False) -> Speech:
    """Split a reply. `thinking` says that the prompt opened a thought, which a lone closing mark also shows."""
    if "<|channel|>" in text:
        text = _FRAMING.sub("", _FINAL_HEADER.sub(_FINAL_CHANNEL, text))
    first, *rest = _MARK.split(text)
    thought, said = ([first], []) if thinking else ([], [first])
    awaited = None
    for mark, part in zip(rest[::2], rest[1::2], strict=True):
        if mark in _CLOSERS:
            awaited, thinking = awaited if thinking else _CLOSERS[mark], True
        elif not thinking:
            thought += said
            said = []
        elif awaited in (None, mark):  # A thought may quote another family's mark.
            awaited, thinking = None, False
        (thought if thinking else said).append(part)
    return Speech("".join(thought), "\n".join(said), rest[-1] if rest and not thinking else None)


def opens_thought(prompt: str) -> bool:
    """Whether a rendered prompt ends where a thought begins."""
    return prompt.rstrip().removesuffix("<|message|>").endswith(tuple(_CLOSERS))


def has_mark(text: str) -> bool:
    return _MARK.search(text) is not None


def thought_tokens(tokens: Collection[str]) -> frozenset[str]:
    """Those of a tokenizer's special tokens that a decoded reply must keep, or its thought would pass for speech."""
    marks = {*_CLOSERS, *_CLOSERS.values(), "<|channel>"}
    return frozenset(marks | _CHANNEL_TOKENS if "<|channel|>" in tokens else marks).intersection(tokens)
