"""Finds the token that completes a stop string. Ids are decoded to be looked at, and never encoded again."""

from collections.abc import Sequence
from typing import Any

_BROKEN = "\ufffd"
_LONGEST_CHARACTER = 4
"""Bytes in UTF-8."""


class StopStrings:
    """Call it with a reply's ids after each token. A special token counts as its own text."""

    def __init__(self, tokenizer: Any, texts: Sequence[str]) -> None:
        self._tokenizer, self._texts, self._vocabulary = tokenizer, texts, len(tokenizer)
        # A token is at least a byte, so a string that the last token completes lies within so many.
        self._window = max(len(text.encode()) for text in texts)
        # Some tokenizers drop the leading space of the first token that they decode.
        self._lead = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._lead_length = len(self._decode([]))

    def __call__(self, sampled_ids: Sequence[int]) -> bool:
        # A model may have more outputs than its tokenizer has tokens.
        known = [token for token in sampled_ids if token < self._vocabulary]
        # A window that starts inside a character can spoil the whole run of byte tokens that follows.
        for size in range(self._window, self._window + _LONGEST_CHARACTER):
            tail = self._decode(known[-size:])[self._lead_length :]
            if size >= len(known) or not tail.startswith(_BROKEN):
                break
        return any(text in tail for text in self._texts)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(self._lead + ids, clean_up_tokenization_spaces=False)
