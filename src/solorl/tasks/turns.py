"""What a chat template puts around a turn, found by rendering placeholders."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

from solorl.errors import InputError
from solorl.records import Message

GUARD = "\U0010fffd"
"""A private character, which marks a placeholder."""
Render = Callable[[Sequence[Message], bool], str]
"""Renders messages, with or without the opening of a reply."""


def placeholder(number: int) -> str:
    return f"{GUARD}{number}{GUARD}"


class Turns:
    def __init__(self, render: Render, bos: str, control: Collection[str]) -> None:
        self._render, self._bos = render, bos
        tokens = "|".join(map(re.escape, sorted(control, key=len, reverse=True))) or "(?!)"
        self._token, self._piece = re.compile(tokens), re.compile(rf"{tokens}|\S+")

    def frame(self, *roles: str, opened: bool = True) -> list[str]:
        """What stands before, between and after the messages that are rendered; nothing if the roles are refused."""
        return re.split(f"{GUARD}[0-9]+{GUARD}", text) if (text := self._probe(roles, opened)) else []

    def dropped(self, roles: Sequence[str]) -> list[int]:
        """The places of the messages that the template passes over without a word."""
        text = self._probe(roles, True)
        return [] if text is None else [place for place in range(len(roles)) if placeholder(place) not in text]

    def _probe(self, roles: Sequence[str], opened: bool) -> str | None:
        try:
            return self._render([{"role": role, "content": placeholder(n)} for n, role in enumerate(roles)], opened)
        except Exception:  # A template may raise anything.
            return None

    def default_system_block(self) -> str:
        """What the template puts before a first user turn and not before a second, BOS aside."""
        three, two = self.frame("user", "assistant", "user"), self.frame("user", "assistant", opened=False)
        if (len(three), len(two)) != (4, 3):
            return ""
        before, opening = three[0], three[2].removeprefix(two[2])
        if not opening or not before.endswith(opening):
            return ""
        block = before.removesuffix(opening)
        return block if opening.startswith(self._bos) else block.removeprefix(self._bos)

    def closing_tokens(self) -> list[str]:
        """The control tokens right after a reply. Some templates end a turn only by opening the next."""
        frames = self.frame("user", "assistant", opened=False), self.frame("user", "assistant", "user")
        closing = next((frame[2].strip() for frame in frames if len(frame) > 2 and frame[2].strip()), "")
        tokens = []
        while token := self._token.match(closing):
            tokens.append(token[0])
            closing = closing[token.end() :]
        return tokens

    @cached_property
    def _marks(self) -> tuple[tuple[str, ...], str, str]:
        """How a rendered prompt may begin, what closes a user's turn, and what then opens the reply."""
        opened, closed = self.frame("user"), self.frame("user", opened=False)
        if len(opened) != 2 or len(closed) != 2:
            return (), "", ""
        starts = [frame[0].removeprefix(self._bos) for frame in (opened, self.frame("system", "user")) if frame]
        heads = [piece[0] for start in starts if (piece := self._piece.search(start))]
        return (*heads, *filter(None, [self._bos])), closed[1], opened[1].removeprefix(closed[1])

    def is_rendered(self, text: str) -> bool:
        """Whether `text` is a whole prompt in this template. A mark in the middle of a question is only text."""
        heads, closing, opening = self._marks
        if not text.lstrip().startswith(heads):
            return False
        end = token[0] if (token := self._token.search(closing + opening)) else (closing + opening).strip()
        return bool(end) and end in text.lstrip()[1:]

    def opened(self, text: str) -> str:
        """A rendered prompt, with the opening of the reply where it was saved without, or trimmed."""
        _, closing, opening = self._marks
        bare, reply_opening = text.rstrip(), opening.strip()
        if (closing + opening).strip() and bare.endswith((closing + opening).strip()):
            return bare + (closing + opening)[len((closing + opening).rstrip()) :]
        if not (closing.strip() and bare.endswith(closing.strip())):
            return text
        _, found, reply = bare.rpartition(reply_opening or GUARD)
        if found and reply.count(closing.strip()) == 1:
            raise InputError(
                "the prompt is in the model's chat template, and ends with a finished reply. Take the reply off, or "
                "give the conversation as messages."
            )
        return bare + closing[len(closing.rstrip()) :] + opening
