"""The columns beside the question that belong in the prompt: its facts, its options and its settings."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from solorl.records import Message
from solorl.tasks.files.names import Names, fold
from solorl.tasks.files.reading import BadRow, quoted
from solorl.tasks.files.values import json_value, marks_no_value, part_text

FACTS = (
    *("instruction", "body", "context", "contexts", "passage", "passages", "paragraph", "story", "article"),
    *("document", "documents", "background", "scenario", "situation", "setup", "premise", "premises", "facts"),
)
_BESIDE_A_QUESTION = ("text", "description", "table")
"""Beside a `prompt` or a `problem`, these are as likely something else."""
OPTIONS = ("choices", "options", "answer_choices", "answer_options", "endings", "multiple_choice_targets")
SYSTEM = ("system", "system_prompt", "system_message")
TEMPLATE_OPTIONS = "chat_template_kwargs"
_ONE_OPTION = re.compile(r"((?:answer)?(?:option|choice)|opt?|ending|ans(?:wer)?|)\(?([a-j]|\d)\)?")
_NO_INPUT = re.compile(r"<?(?:no ?input(?: required| needed)?|none)\.?>?|-", re.IGNORECASE)
_NO_COINCIDENCE = 20
"""Characters from which a part that the prompt holds already is taken for the same."""


@dataclass(frozen=True)
class Companions:
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """One column with all of them, or one each."""

    @property
    def names(self) -> tuple[str, ...]:
        return *self.before, *self.after, *self.options

    @property
    def bare_letters(self) -> bool:
        """Columns named A, B and C may as well be a triangle's sides."""
        return len(self.options) > 1 and len(fold(self.options[0]).strip("()")) == 1

    def around(self, question: str, row: Mapping[str, Any], is_whole: bool) -> str:
        """`is_whole` says that the question may have been put together from these very columns."""

        def texts(names: tuple[str, ...]) -> list[str]:
            # A `text` that holds the question is the row written out for supervised training, with its answer.
            facts = {name: _fact(row[name], name) for name in names}
            parts = [text for name, text in facts.items() if text and not (fold(name) == "text" and question in text)]
            parts = [text for text in parts if text != question]
            return [text for text in parts if text not in question or not (is_whole or len(text) >= _NO_COINCIDENCE)]

        return "\n\n".join([*texts(self.before), question, *texts(self.after)])


def find_companions(names: Names, prompt: str, taken: Collection[str]) -> Companions:
    def free(*wanted: str) -> tuple[str, ...]:
        return tuple(name for each in wanted if (name := names.first(each)) and name not in taken)

    before = free(*FACTS, *(_BESIDE_A_QUESTION if fold(prompt) in ("question", "query") else ()))
    after = free("input", "question") if fold(prompt) == "problem" else free("input")
    return Companions(before, after, free(*OPTIONS)[:1] or _one_each(names, taken))


def option_label(name: str) -> str:
    """The `B` of `option_b`."""
    return fold(name).rstrip(")")[-1].upper()


def _one_each(names: Names, taken: Collection[str]) -> tuple[str, ...]:
    families: dict[str, dict[str, str]] = {}
    for name in names:
        if len(name) < 20 and name not in taken and (found := _ONE_OPTION.fullmatch(fold(name))):
            families.setdefault(found[1], {})[found[2]] = name
    for stem, members in sorted(families.items(), reverse=True):
        labels = "".join(sorted(members))
        runs = ("abcdefghij", "0123456789", "123456789") if stem else ("abcdefghij",)
        if len(labels) > 1 and any(run.startswith(labels) for run in runs):
            return tuple(members[label] for label in labels)
    return ()


def _fact(value: Any, name: str) -> str:
    plain = json_value(value)
    if isinstance(plain, list) and all(isinstance(item, str) for item in plain):
        return "\n".join(plain).strip()
    if isinstance(plain, list) and any(isinstance(item, dict) and "role" in item for item in plain):
        return ""
    text = part_text(value, name).strip()
    return "" if marks_no_value(text) or _NO_INPUT.fullmatch(text) or text in ("[]", "{}") else text


def with_system(messages: list[Message], columns: Mapping[str, Any]) -> list[Message]:
    """The messages behind the row's system prompt. One word, such as `metric`, is the name of a system."""
    text = columns.get(Names(columns).first(*SYSTEM) or "")
    if not isinstance(text, str) or (text.isascii() and len(text.split()) < 2):
        return messages
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    own = messages[0]["content"]
    return [{"role": "system", "content": own if text.strip() in own else f"{text}\n\n{own}"}, *messages[1:]]


def template_options(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The row's options for the chat template. Arrow gives every row every key, with None for those it lacks."""
    value = options = columns.get(Names(columns).first(TEMPLATE_OPTIONS) or "") or {}
    if isinstance(value, str):
        try:
            options = json_value(json.loads(value)) or {}
        except (ValueError, RecursionError):
            options = None
    if not isinstance(options, Mapping):
        raise BadRow(f"{TEMPLATE_OPTIONS} is {quoted(value)}", 'Write a JSON object, as in {"enable_thinking": false}')
    return {key: option for key, option in options.items() if option is not None}
