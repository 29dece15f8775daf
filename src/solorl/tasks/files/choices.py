"""Multiple choice with the options in columns: letters them in the prompt, and finds the one that the answer means."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from solorl.tasks.files.companions import option_label
from solorl.tasks.files.names import Names
from solorl.tasks.files.numbers import number_text
from solorl.tasks.files.reading import BadRow, quoted
from solorl.tasks.files.values import json_value, part_text
from solorl.tasks.grading.choices import offered_options, read_labelled
from solorl.tasks.grading.stored import listed_strings

LABEL, TEXT, FROM_0, FROM_1 = "an option's label", "an option's text", "an index from 0", "an index from 1"
_OWN_LABEL = re.compile(r"\(?([A-Za-z]) ?[).:] ?")
_LONGEST_ANSWER = 2000


@dataclass(frozen=True)
class Options:
    texts: tuple[str, ...]
    labels: tuple[str, ...]
    """As the data has them. The prompt's are always letters, or numbers past Z."""

    def shown(self, index: int) -> str:
        return ascii_uppercase[index] if len(self.texts) <= len(ascii_uppercase) else str(index + 1)

    def after(self, question: str) -> str:
        if len(self.texts) == 1:  # One cell that lists them in its own way.
            return question if self.texts[0] in question else f"{question}\n\n{self.texts[0]}"
        offered = offered_options(question).values()
        if len(offered) > 1 and all(text.startswith(own[:20]) for own, text in zip(offered, self.texts, strict=False)):
            return question
        return "\n".join([f"{question}\n", *(f"{self.shown(index)}. {text}" for index, text in enumerate(self.texts))])

    def meant(self, answer: str, style: str) -> int | None:
        if len(self.texts) == 1 or len(answer) > _LONGEST_ANSWER:
            return None
        if style == TEXT:
            keys, answer = (
                (list(self.texts), answer) if answer in self.texts else ([*map(_key, self.texts)], _key(answer))
            )
        elif style == LABEL:
            keys, answer = list(self.labels), number_text(answer.strip("().")).upper()
        else:
            keys, answer = [str(index + (style == FROM_1)) for index in range(len(self.texts))], number_text(answer)
        return keys.index(answer) if answer in keys else None

    def reference(self, answer: str, style: str) -> str | None:
        """None if `answer` names no option. A text keeps its place beside the letter, so that either is paid."""
        for reading in (style, LABEL, TEXT):
            if (index := self.meant(answer, reading)) is not None:
                both = f"({self.shown(index)}) {self.texts[index]}"
                return both if reading == TEXT and read_labelled(both) else self.shown(index)
            if reading in (FROM_0, FROM_1) and answer.lstrip("-").isdecimal():
                raise BadRow(
                    f"the answer {quoted(answer)} is not {reading} of {len(self.texts)} options, as others are"
                )
        return None


def _key(text: str) -> str:
    return number_text(text) if text[-1:].isdecimal() else " ".join(text.casefold().removesuffix(".").split())


def read_options(row: Mapping[str, Any], columns: Sequence[str]) -> Options | None:
    """None if the row has none, as an open question among others."""
    if len(columns) > 1:
        pairs = [(option_label(name), row[name]) for name in columns]
    else:
        pairs = _pairs(_parsed(json_value(row[columns[0]])))
    labels, texts = [str(label).upper() for label, _ in pairs], [part_text(v, columns[0]).strip() for _, v in pairs]
    while texts and not texts[-1]:
        del texts[-1], labels[-1]
    own = [_OWN_LABEL.match(text) for text in texts]
    if len(own) > 1 and "".join(label[1].upper() if label else "?" for label in own) == ascii_uppercase[: len(own)]:
        texts = [label.string[label.end() :].strip() for label in own if label]
    # A single word is rather a setting than a list of options.
    return Options(tuple(texts), tuple(labels)) if len(texts) > 1 or " " in "".join(texts) else None


def _parsed(value: Any) -> Any:
    """A table's cell holds a list as JSON, as Python prints it, or a line or a bar for each member."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json_value(json.loads(value))
    value = value.strip()
    return listed_strings(value) or value.split("\n" if "\n" in value else " | " if " | " in value else "|")


def _pairs(value: Any) -> list[tuple[Any, Any]]:
    """Each option's label and content."""
    if isinstance(value, dict):
        labels, texts = _label_and_text(value)
        if isinstance(texts, list):
            fits = isinstance(labels, list) and len(labels) == len(texts)
            return list(zip(labels, texts, strict=True)) if fits else _pairs(texts)
        return list(value.items()) if all(len(key) == 1 for key in value) else []
    if not isinstance(value, list):
        return []
    if all(isinstance(item, dict) for item in value):
        parts = [_label_and_text(item) for item in value]
        return [(label or _letter(index), text) for index, (label, text) in enumerate(parts)]
    return [(_letter(index), item) for index, item in enumerate(value)]


def _letter(index: int) -> str:
    return ascii_uppercase[index : index + 1] or "?"


def _label_and_text(value: dict[str, Any]) -> tuple[Any, Any]:
    names = Names(value)
    label, text = names.first("label", "labels", "key", "id"), names.first("text", "texts", "value", "content")
    return value.get(label or ""), value.get(text or "")


def answer_styles(sample: Sequence[tuple[Options, Any]]) -> list[str]:
    """The readings that fit most of these answers, the likeliest first. A later one would pick other options."""
    stored_as_numbers = all(isinstance(answer, int) for _, answer in sample)
    order = (LABEL, FROM_0, TEXT, FROM_1) if stored_as_numbers else (LABEL, TEXT, FROM_0, FROM_1)
    picks = {style: [options.meant(answer_key(answer), style) for options, answer in sample] for style in order}
    hits = {style: len(sample) - picked.count(None) for style, picked in picks.items()}
    best = [style for style in order if len(sample) < 2 * hits[style] == 2 * max(hits.values())]
    if best[:1] == [LABEL]:
        return [LABEL]
    return [style for style in best if style == best[0] or picks[style] != picks[best[0]]]


def answer_key(value: Any) -> str:
    """An answer as it is compared with options."""
    plain = json_value(value)
    plain = plain[0] if isinstance(plain, list) and len(plain) == 1 else plain
    return "" if isinstance(plain, list | dict) else part_text(plain, "answer").strip()
