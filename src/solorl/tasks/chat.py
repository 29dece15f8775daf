"""Between messages and token ids. Whatever a message holds stays text."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any

from solorl.errors import InputError
from solorl.records import Message, Tokens, fingerprint
from solorl.tasks.grading.thoughts import opens_thought
from solorl.tasks.special_tokens import unspoken_ids
from solorl.tasks.turns import GUARD, Turns, placeholder

# Some templates print today's date, which would give a resumed run other prompts.
_TEMPLATE_DATE = date(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THINK_TAGS = ("<think>", "</think>")
_GUARDED = re.compile(f"{GUARD}([0-9]+){GUARD}")
_REPLY = f"{GUARD}reply{GUARD}"
_QUESTION = {"role": "user", "content": "?"}
_CALL_ARGUMENTS = re.compile(
    r"conversations?|messages|chat_template|add_generation_prompt|continue_final_message|tokenize(r_kwargs)?|padding"
    r"|truncation|max_length|return_\w+|self"
)
"""Arguments of `apply_chat_template` itself, which data may not set."""


class Chat:
    def __init__(
        self, tokenizer: Any, thinking: bool | None = None, default_system: bool = True, adapt: bool = True
    ) -> None:
        self.tokenizer, self._adapt = tokenizer, adapt
        self.adaptations: set[str] = set()
        """The `ADAPTATIONS` that the prompts so far have needed."""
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
        longest_first = sorted({*self._control.values(), GUARD}, key=lambda text: (-len(text), text))
        self._control_text = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")
        self._needs_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._turns = Turns(self._apply, tokenizer.bos_token or "", self._control.values())
        self._dropped: dict[tuple[str, ...], list[int]] = {}
        self._as_parts = False
        if adapt and template and self._turns.dropped(["user"]):
            self._as_parts = True  # A processor's template may look for text only among a message's parts.
            self.adaptations.add("folded")
        self._unwanted = "" if default_system or not template else self._turns.default_system_block()

    def end_of_turn(self) -> list[int]:
        """The control tokens with which the template closes a reply."""
        by_text = {text: index for index, text in self._control.items()}
        return [by_text[text] for text in self._turns.closing_tokens()] if self._template else []

    def is_rendered(self, messages: Sequence[Message]) -> bool:
        """Whether the one message is a prompt to which this template was applied already."""
        alone = self._adapt and bool(self._template) and len(messages) == 1
        return alone and self._turns.is_rendered(messages[0]["content"])

    def opening(self, messages: Sequence[Message]) -> str | None:
        """The start of the reply, if the messages end with one."""
        continued = self._adapt and len(messages) > 1 and messages[-1]["role"] == "assistant"
        return messages[-1]["content"] if continued else None

    def ignores(self, option: str) -> bool:
        return option not in self._template

    def identity(self) -> dict[str, str]:
        probe = self.tokenizer.encode("The sunset at 19:45,\n  naïve café? 数学 $\\frac{12345}{6}$")
        vocabulary = fingerprint([self.tokenizer.get_vocab(), probe])
        return {"model.tokenizer": vocabulary, "model.chat_template": fingerprint(self.tokenizer.chat_template)}

    def encode(
        self, messages: Sequence[Message], prefill: str = "", options: Mapping[str, Any] | None = None
    ) -> tuple[Tokens, bool]:
        """The prompt's ids, and whether the template leaves a thought open. `options` are for the template."""
        guarded: list[str] = []
        guard = partial(self.guard, guarded)
        if (opening := self.opening(messages)) is not None:
            self.adaptations.add("continued")
            messages = messages[:-1]
        if opening is None and self.is_rendered(messages):
            self.adaptations.add("rendered")
            text = self._turns.opened(messages[0]["content"])
        else:
            text = self._render([*map(guard, messages)], guard(dict(options or {})))
        thinking = bool(self._template) and opens_thought(text)
        if thinking and opening and (mark := re.match(r"\s*(<[^<>]+>|\[\w+\])", opening)):
            text = text.rstrip().removesuffix(mark[1]) if text.rstrip().endswith(mark[1]) else text  # It opens once.
        text += guard(opening or "") + prefill
        ids = self.encode_guarded(text, guarded) if guarded else self.tokenize(text)
        if self._needs_bos and ids[:1] != [self.tokenizer.bos_token_id]:
            ids = [self.tokenizer.bos_token_id, *ids]
        return tuple(ids), thinking

    def encode_next(
        self, messages: Sequence[Message], prefill: str, options: Mapping[str, Any], closed_by: int | None = None
    ) -> tuple[Tokens, bool]:
        """As `encode`, for all that follows a reply's text. `closed_by` is the stop id, if the reply has its own.

        The messages are rendered behind a stand-in for the reply: alone, they would get a BOS or a system prompt.
        """
        guarded: list[str] = []
        guard = partial(self.guard, guarded)
        turns = [_QUESTION, {"role": "assistant", "content": _REPLY}, *map(guard, messages)]
        _, found, text = self._render(turns, guard(dict(options))).partition(_REPLY)
        if not found:
            raise InputError("The model's chat template drops earlier replies. Set model.tokenizer to another.")
        ids = self.encode_guarded(text + prefill, guarded) if guarded else self.tokenize(text + prefill)
        start = next((place for place, token in enumerate(ids) if self.spelled((token,)).strip()), None)
        if closed_by is not None and start is not None and ids[start] in (closed_by, *self.tokenize(self._closer)[:1]):
            ids = ids[start + 1 :]
        return tuple(ids), bool(self._template) and opens_thought(text)

    @cached_property
    def _closer(self) -> str:
        """What ends the last reply of a conversation, if that is a control token."""
        closing = "".join(self._turns.frame("user", "assistant", opened=False)[2:]) if self._template else ""
        return token[0] if (token := self._control_text.match(closing.lstrip())) else ""

    def written(self, message: Mapping[str, Any], options: Mapping[str, Any]) -> str:
        """The text that the model would sample for a reply, such as one with calls, without its closing token."""
        turns: list[Any] = [_QUESTION, message]
        try:
            opened, whole = self._apply(turns[:1], True, options), self._apply(turns, False, options)
        except Exception as error:  # A template may raise anything.
            raise InputError(f"The model's chat template cannot write a call of a tool ({error}).") from error
        shared = len(commonprefix([opened, whole]))  # noqa: RUF071
        cut = max(opened.rfind("<", 0, shared + 1), 0) if shared < len(opened) else shared  # not inside a tag
        return whole[cut:].rstrip().removesuffix(self._closer)

    def takes_system(self) -> bool:
        return not self._template or bool(self._turns.frame("system", "user"))

    def spelled(self, ids: Tokens) -> str:
        """With every special token."""
        known = [token for token in ids if token < len(self.tokenizer)]
        return self.tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def decode(self, prompt_ids: Tokens, sampled_ids: Tokens) -> str:
        """The text of sampled ids. Decoding them behind a prompt token keeps a leading space that some would drop."""
        lead = [token for token in prompt_ids[-1:] if token not in self._unspoken]
        kept = [token for token in sampled_ids if token not in self._unspoken and token < len(self.tokenizer)]
        start, whole = (self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (lead, lead + kept))
        return whole[len(start) :] if whole.startswith(start) else self.tokenizer.decode(kept)

    def tokenize(self, text: str, **options: bool) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)

    def guard(self, guarded: list[str], value: Any) -> Any:
        """With a placeholder for each look-alike of a control token, which is added to `guarded`."""

        def hide(match: re.Match[str]) -> str:
            guarded.append(match[0])
            return placeholder(len(guarded) - 1)

        if isinstance(value, dict):
            return {self.guard(guarded, key): self.guard(guarded, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.guard(guarded, item) for item in value]
        return self._control_text.sub(hide, value) if isinstance(value, str) else value

    def encode_guarded(self, text: str, guarded: list[str]) -> list[int]:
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

    def _render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        if not self._template:
            return "".join(m["content"] + ("\n" if m["role"] == "user" else "\n\n") for m in messages)
        if refused := [key for key in options if _CALL_ARGUMENTS.fullmatch(key)]:
            raise InputError(f"chat_template_kwargs sets '{refused[0]}', which is no option of a template. Remove it.")
        messages = self._with_nothing_dropped(messages) if self._adapt else messages
        try:
            text = self._apply(messages, True, options)
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages[:12])
            raise InputError(
                f"The model's chat template refuses the roles {roles} ({error}). Change task.system or the messages."
            ) from error
        return text if messages[0]["role"] == "system" else text.replace(self._unwanted, "", 1)

    def _with_nothing_dropped(self, messages: Sequence[Message]) -> list[Message]:
        """A system message that the template passes over goes before the next user's message."""
        roles = tuple(message["role"] for message in messages)
        if roles not in self._dropped:
            self._dropped[roles] = self._turns.dropped(roles)
        kept: list[Message] = list(messages)
        for place in reversed(self._dropped[roles]):
            user = next((index for index in range(place + 1, len(kept)) if kept[index]["role"] == "user"), None)
            if roles[place] not in ("system", "developer") or user is None:
                raise InputError(
                    f"The model's chat template leaves out message {place + 1}, whose role is {roles[place]}. "
                    "Put its text into another message, or set model.tokenizer to one with another template."
                )
            self.adaptations.add("folded")
            kept[user] = {**kept[user], "content": f"{kept[place]['content']}\n\n{kept[user]['content']}".lstrip()}
            del kept[place]
        return kept

    def _apply(self, messages: Sequence[Message], opened: bool, options: Mapping[str, Any] | None = None) -> str:
        turns: list[Any] = list(messages)
        if self._as_parts:
            turns = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        options = {**self._options, **(options or {})}
        return self.tokenizer.apply_chat_template(
            turns, chat_template=self._template, tokenize=False, add_generation_prompt=opened, **options
        )


def _is_marker(token: str, template: str) -> bool:
    return token.startswith(("<", "[")) and len(token) > 2 and token in template
