"""Reads which options of a multiple-choice question a reply picks, or a reference names."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from solorl.tasks.grading.box_lists import boxed_answer
from solorl.tasks.grading.boxes import MAX_ANSWER, boxes_from_last
from solorl.tasks.grading.notation import normalize
from solorl.tasks.grading.statements import stated_answer

# "A" and "I" are also words, so they need a sign after them.
_OPTION = re.compile(
    r"(?i:(?:option|choice|letter) )?(?:[(\[] ?([A-Za-z\d]) ?[)\]]|([A-Za-z\d])(?:$|[).:](?= |$))"
    r"|([B-HJ-Z])(?=,? (?! ?[=<>+*/]))|([AI])(?= -|,| (?:or|and) \(?[B-J]\b))"
)
_AND = r"(?: ?[,;&+\u3001] ?(?:and )?| and | ?)"
_SEVERAL = re.compile(
    rf"(?i:both |(?:option|choice|letter)s? )*(?:\\?[\[{{(])?(?P<letters>\(?[A-J]\)?(?:{_AND}\(?[A-J]\)?){{1,9}}"
    r"|[a-j](?:(?:, ?| and |, and )[a-j]){1,9}|[1-9](?:(?:, ?| and |, and )[1-9]){1,8})(?:\\?[\]})])?"
    r"(?: are (?:both |all )?(?:correct|right|true)| only)?"
)
_WITH_TEXTS = re.compile(r"(?:^|(?:[,;]| and) )\(?([A-J])[).] ")
_VERDICT = re.compile(r"(?is:.*)\b(?i:(?:correct|right|best) (?:option|choice|letter)s?(?: is| are|:))([^\n]{1,200})")
_MENTION = re.compile(r"\(([A-Z])\)|(?i:\boption|\bchoice) ([A-Z])\b")
_SECOND_OPTION = re.compile(
    r"(?:\bor|\band|[,/]|^) ?(?i:maybe |option )?\(?[A-Z](?:[).,]|$| or\b)"
    r"|\([A-Z]\)|\bor (?:maybe )?\w\b"
)
_LABELLED = re.compile(
    r"(?:\( ?(?P<enclosed>[A-Z]) ?\)[.:]? ?|(?P<bare>[A-Z]) ?(?:\) ?|: |\. (?![a-z])))(?P<value>[^\s,;*/^=<>].*)"
    r"|(?P<before>.*[^\s,;]) \( ?(?P<after>[A-E]) ?\)"
)
_LABEL = re.compile(r"(?<!\w)\(?([A-J])[).:]\s")
_ANOTHER_LABEL = re.compile(r"(?<![\w^_{])[A-J][).:](?: |$)|\([A-J]\)|^(?:or|and)\b|\b(?:or|and)$")


class Labelled(NamedTuple):
    letter: str
    value: str


def read_labelled(text: str) -> Labelled | None:
    """Normalized text that gives one option's letter together with its value, such as `(D) 24`."""
    if not (found := _LABELLED.fullmatch(text)):
        return None
    value = found["value"] or found["before"]
    if _ANOTHER_LABEL.search(value):
        return None
    return Labelled(found["enclosed"] or found["bare"] or found["after"], value)


def offered_options(question: str) -> dict[str, str]:
    """The texts of the last options that a question letters from A on, by letter."""
    options: dict[str, str] = {}
    run: dict[str, str] = {}
    _, *parts = _LABEL.split(question)
    for letter, text in zip(parts[::2], parts[1::2], strict=True):
        run = {} if letter == "A" else run
        if ord(letter) - ord("A") == len(run):
            run[letter] = text.strip().partition("\n")[0].rstrip(" ,;.")
            options = run if len(run) > 1 else options
    return options


def may_be_index(reference: str, options: Mapping[str, str]) -> bool:
    """An index does not say whether it counts from 0 or from 1."""
    return bool(options) and reference in map(str, range(len(options) + 1))


def named_options(text: str) -> str | None:
    """The options that `text` opens with, in order and as one word. None if it names none, or offers a choice."""
    text = _plain(text)
    if several := _SEVERAL.fullmatch(text):
        letters = re.findall(r"[A-J\d]", several["letters"].replace(" and ", " ").upper())
        return "".join(sorted(letters)) if len(set(letters)) == len(letters) else None
    if _WITH_TEXTS.match(text) and len(letters := _WITH_TEXTS.findall(text)) > 1 and not re.search(r"\bor\b", text):
        return "".join(sorted(set(letters)))
    if not (option := _OPTION.match(text)):
        return labelled.letter if (labelled := read_labelled(text)) else None
    return None if _SECOND_OPTION.search(text[option.end() :]) else option[option.lastindex or 0].upper()


def chosen_options(text: str, numbered: bool = False) -> str | None:
    """The options that a reply picks. A digit is one only where they are `numbered`; else it is working."""

    def picks(clause: str | None) -> bool:
        plain = _plain(clause or "")
        named = _OPTION.match(plain) or _SEVERAL.fullmatch(plain) or read_labelled(plain)
        return bool(named) and (numbered or not (named_options(plain) or "").isdigit())

    if box := next(boxes_from_last(text), None):
        # From the end: a statement after the last box, that box, and what was said before the working that it holds.
        before, after = text[: box.start], text[box.end :]
        last_line = after.strip().rpartition("\n")[2].lstrip("$., ")
        for clause in (stated_answer(after), boxed_answer(text), last_line, stated_answer(text), boxed_answer(before)):
            if clause and picks(clause):
                return named_options(clause)
        return _verdict(text) or _mentioned(after)
    if (stated := stated_answer(text)) is not None:
        return named_options(stated)
    return named_options(text) or _verdict(text) or _mentioned(text)


def _verdict(text: str) -> str | None:
    verdict = _VERDICT.match(text)
    return verdict and named_options(verdict[1].lstrip(": ").partition(". ")[0])


def _mentioned(text: str) -> str | None:
    mentioned = {"".join(groups) for groups in _MENTION.findall(text)}
    return mentioned.pop() if len(mentioned) == 1 and not re.search(r"\bor \(?[A-Z]\b", text) else None


def _plain(text: str) -> str:
    return normalize(text.strip()[:MAX_ANSWER].replace("*", ""))
