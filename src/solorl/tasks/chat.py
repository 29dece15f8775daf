"""Between messages and token ids. Whatever a message holds stays text."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Any

from solorl.errors import InputError
from solorl.records import Message, Tokens, fingerprint
from solorl.tasks.grading.thoughts import opens_thought
from solorl.tasks.special_tokens import unspoken_ids

# Some templates print today's date, which would give a resumed run other prompts.
_TEMPLATE_DATE = date(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THINK_TAGS = ("<think>", "</think>")
_GUARD = "\U0010fffd"
_GUARDED = re.compile(f"{_GUARD}([0-9]+){_GUARD}")


class Chat:
    def __init__(self, tokenizer: Any, thinking: bool | None = None, default_system: bool = True) -> None:
        self.tokenizer = tokenizer
        template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self._template = _TODAY.sub(lambda call: call[1] + _TEMPLATE_DATE.strftime(call[2]) + call[1], template)
        self._options = {} if thinking is None else {"enable_thinking": thinking}
        added = tokenizer.added_tokens_decoder
        special = {index: token.content for index, token in added.items() if token.special}
        special |= dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))
        self._unspoken = unspoken_ids(tokenizer, special, template)
        # DeepSeek's role markers, among others, are not declared special.
        markers = {index: token.content for index, token in added.items() if _is_marker(token.content, template)}
        self._control = {index: text for index, text in (special | markers).items() if text not in _THINK_TAGS}
        longest_first = sorted({*self._control.values(), _GUARD}, key=lambda text: (-len(text), text))
        self._control_text = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")
        self._needs_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._unwanted = "" if default_system or not template else self._default_system_block()

    def identity(self) -> dict[str, str]:
        probe = self.tokenizer.encode("The sunset at 19:45,\n  naïve café? 数学 $\\frac{12345}{6}$")
        vocabulary = fingerprint([self.tokenizer.get_vocab(), probe])
        return {"model.tokenizer": vocabulary, "model.chat_template": fingerprint(self.tokenizer.chat_template)}

    def encode(self, messages: Sequence[Message], prefill: str = "") -> tuple[Tokens, bool]:
        """The prompt's ids, and whether the template leaves a thought open before the prefill."""
        guarded: list[str] = []

        def guard(match: re.Match[str]) -> str:
            guarded.append(match[0])
            return f"{_GUARD}{len(guarded) - 1}{_GUARD}"

        text = self._render([{**m, "content": self._control_text.sub(guard, m["content"])} for m in messages])
        thinking = bool(self._template) and opens_thought(text)
        text += prefill
        ids = self._encode_guarded(text, guarded) if guarded else self.tokenize(text)
        if self._needs_bos and ids[:1] != [self.tokenizer.bos_token_id]:
            ids = [self.tokenizer.bos_token_id, *ids]
        return tuple(ids), thinking

    def decode(self, prompt_ids: Tokens, sampled_ids: Tokens) -> str:
        """The text of sampled ids. Decoding them behind a prompt token keeps a leading space that some would drop."""
        lead = [token for token in prompt_ids[-1:] if token not in self._unspoken]
        kept = [token for token in sampled_ids if token not in self._unspoken and token < len(self.tokenizer)]
        start, whole = (self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (lead, lead + kept))
        return whole[len(start) :] if whole.startswith(start) else self.tokenizer.decode(kept)

    def tokenize(self, text: str, **options: bool) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)

    def _encode_guarded(self, text: str, guarded: list[str]) -> list[int]:
        """The template's control tokens become their ids, and the messages' look-alikes ordinary text."""
        by_text = {value: index for index, value in self._control.items()}
        ids, pending = [], ""
        for piece in [*self._control_text.split(text), None]:
            if piece is not None and piece not in by_text:
                pending += piece
                continue
            ids += self._encode_text(_GUARDED.sub(lambda match: guarded[int(match[1])], pending))
            ids += [by_text[piece]] if piece else []
            pending = ""
        return ids

    def _encode_text(self, text: str) -> list[int]:
        ids = self.tokenize(text, split_special_tokens=True)
        smuggled = self._control.keys() & set(ids) - {self.tokenizer.unk_token_id}
        if smuggled and len(text) > 1:  # it is not declared special, or the ordinary vocabulary has it too
            return self._encode_text(text[: len(text) // 2]) + self._encode_text(text[len(text) // 2 :])
        return ids

    def _render(self, messages: Sequence[Message]) -> str:
        if not self._template:
            return "".join(m["content"] + ("\n" if m["role"] == "user" else "\n\n") for m in messages)
        try:
            text = self._apply(messages)
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(
                f"The model's chat template refuses the roles {roles} ({error}). Change task.system or the messages."
            ) from error
        return text if messages[0]["role"] == "system" else text.replace(self._unwanted, "", 1)

    def _apply(self, messages: Sequence[Message], opened: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            list(messages), chat_template=self._template, tokenize=False, add_generation_prompt=opened, **self._options
        )

    def _default_system_block(self) -> str:
        """What the template puts before a first user turn and not before a second, BOS aside."""
        first, reply, second = (f"{_GUARD}{number}{_GUARD}" for number in range(3))
        roles = zip(("user", "assistant", "user"), (first, reply, second), strict=True)
        turns = [{"role": role, "content": content} for role, content in roles]
        try:
            text, closing = self._apply(turns), self._apply(turns[:2], opened=False).partition(reply)[2]
        except Exception:
            return ""
        opening = text.partition(reply)[2].partition(second)[0].removeprefix(closing)
        before, bos = text.partition(first)[0], self.tokenizer.bos_token or ""
        if not opening or not before.endswith(opening):
            return ""
        block = before.removesuffix(opening)
        return block if opening.startswith(bos) else block.removeprefix(bos)


def _is_marker(token: str, template: str) -> bool:
    return token.startswith(("<", "[")) and len(token) > 2 and token in template
