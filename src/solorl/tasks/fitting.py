"""Tries a split's prompts on the model's tokenizer before any training, without encoding them all."""

import math
import re
from collections.abc import Hashable
from itertools import accumulate
from typing import Any

import numpy as np

from solorl.errors import InputError
from solorl.records import Message, Problem
from solorl.tasks.adaptations import TEMPLATE_OPENING
from solorl.tasks.files.reading import quoted
from solorl.tasks.prompting import Prompter
from solorl.tasks.splits import Split

MAX_PROMPT_TOKENS = 1 << 20
"""Also for a model whose context is longer, or has no end."""
_TOKENS_AROUND_A_MESSAGE = 32
_PIECE = 100_000
"""Characters that are encoded at once to count them. A tokenizer takes over 100 bytes for each."""


class Fitting:
    def __init__(self, prompter: Prompter, context: int | None, max_tokens: int, embeddings: int | None) -> None:
        self._prompter, self._chat, self._max_tokens = prompter, prompter.chat, max_tokens
        self.context = min(context or MAX_PROMPT_TOKENS + max_tokens, MAX_PROMPT_TOKENS + max_tokens)
        self._limit = f"the model's context of {self.context:,}"
        if (episode := prompter.settings.max_episode_tokens) and episode < self.context:
            self.context, self._limit = episode, f"task.max_episode_tokens = {episode:,}"
        added = self._chat.tokenizer.added_tokens_decoder
        self._embeddings = embeddings or math.inf
        unembedded = [re.escape(token.content) for index, token in added.items() if index >= self._embeddings]
        self._unembedded = re.compile("|".join(unembedded)) if unembedded else None
        self.longest_prompt = 0
        """In tokens. A prompt that surely fits is encoded only if it is a tenth larger than all before it."""
        self.notes: dict[str, str] = {}
        """The first place of each doubt."""

    def kept(self, split: Split, skip_invalid: bool) -> Split:
        """Refuse, or drop, the problems whose prompt and longest reply do not fit the context."""
        # A token is at least a byte, so most prompts are cleared by their size without being encoded.
        prompter, room = self._prompter, self.context - self._max_tokens
        fixed = math.inf if prompter.own else len(prompter.prompt(Problem("", "?")).ids)
        fits, tried, largest = np.ones(len(split), bool), set[Hashable](), 0
        for index, problem in enumerate(split):
            try:
                messages, options = prompter.asked(problem), prompter.options(problem)
                texts = [message["content"] for message in messages] + ([str(options)] if options else [])
                size = sum(len(text.encode(errors="replace")) + _TOKENS_AROUND_A_MESSAGE for text in texts)
                kind = self._kind(messages, options, texts)
                if fixed + size < room and kind in tried and kind is not None and size <= 1.1 * largest:
                    continue
                self._doubt(messages, options, split.where(index))
                length = self._length(problem, texts, room)
            except InputError as error:
                raise InputError(f"{split.where(index)}: {error}") from error
            tried.add(kind)
            fits[index] = length is not None and length <= room
            if length is not None and fits[index]:
                largest, self.longest_prompt = max(largest, size), max(self.longest_prompt, length)
            elif not (skip_invalid and (index < len(split) - 1 or fits.any())):
                count = f"{sum(map(len, texts)):,} characters" if length is None else f"{length:,} tokens"
                skipping = "" if skip_invalid else ", or set task.skip_invalid = true to leave such problems out"
                raise InputError(
                    f"{split.where(index)}: the prompt's {count} and sampling.max_tokens = {self._max_tokens:,} do not "
                    f"fit {self._limit}. Lower sampling.max_tokens or shorten the prompt"
                    f"{skipping}."
                )
        return split.keep(fits)

    def _kind(self, messages: list[Message], options: dict[str, Any], texts: list[str]) -> Hashable:
        """Alike for prompts that the template treats alike. None for one that must be tried in any case."""
        if self._unembedded and any(map(self._unembedded.search, texts)):
            return None
        rendered = self._chat.is_rendered(messages) and texts[0][-8:]
        return rendered, bool(TEMPLATE_OPENING.match(texts[0])), *options, *(message["role"] for message in messages)

    def _doubt(self, messages: list[Message], options: dict[str, Any], where: str) -> None:
        if TEMPLATE_OPENING.match(messages[0]["content"]) and not self._chat.is_rendered(messages):
            doubt = (
                "the prompt seems to be in a chat template already, and is sent as the text of a message. Give the "
                "plain question or chat messages"
            )
            self.notes.setdefault(doubt, where)
        for option in filter(self._chat.ignores, options):
            doubt = f"chat_template_kwargs sets {quoted(option)}, which the model's chat template does not read"
            self.notes.setdefault(doubt, where)

    def _length(self, problem: Problem, texts: list[str], room: float) -> int | None:
        """None for a prompt of which a part is far too long already."""
        if len(whole := "\n".join(texts)) > _PIECE:
            pieces = (whole[start : start + _PIECE] for start in range(0, len(whole), _PIECE))
            if any(count > 1.1 * room + 1000 for count in accumulate(len(self._chat.tokenize(p)) for p in pieces)):
                return None
        ids = self._prompter.prompt(problem).ids
        if (token := max(ids, default=0)) >= self._embeddings:
            raise InputError(
                f"the prompt holds the token {quoted(self._chat.tokenizer.decode([token]))}, for which the model has "
                f"no embedding: its id is {token:,}, and the model has {self._embeddings:,}. Call "
                "resize_token_embeddings on the model and save it, or give the tokenizer that it was trained with."
            )
        if not ids:
            raise InputError("the prompt has no tokens. Give the model's own tokenizer in model.tokenizer.")
        return len(ids)
