"""Terms that read one piece of a reply, and pay 1 if it is the reference."""

import re
import unicodedata
from collections.abc import Callable

from solorl.errors import InputError
from solorl.records import Reply
from solorl.tasks.grading import reference_answer
from solorl.tasks.grading.boxes import MAX_ANSWER, last_box
from solorl.tasks.grading.notation import normalize
from solorl.tasks.grading.statements import stated_answer
from solorl.tasks.grading.thoughts import split_thought
from solorl.tasks.rewards.terms import Builtin, Outcome

Reader = Callable[[str], str | None]

_NUMBER = re.compile(r"([-\u2212]?)([0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)")
# "A" and "I" are also words, so they need a sign after them.
_OPTION = re.compile(
    r"(?i:(?:option|choice|letter) )?(?:[(\[] ?([A-Za-z\d]) ?[)\]]|([A-Za-z\d])(?:$|[).:](?= |$))"
    r"|([B-HJ-Z])(?=,? )|([AI])(?= -|,))"
)
_MENTION = re.compile(r"\(([A-Z])\)|(?i:\boption|\bchoice) ([A-Z])\b")
_SECOND_OPTION = re.compile(
    r"(?:\bor|\band|[,/]|^) ?(?i:maybe |option )?\(?[A-Z](?:[).,]|$| or\b)"
    r"|\([A-Z]\)|\bor (?:maybe )?\w\b"
)


def _matcher(read_reply: Reader, read_reference: Reader) -> Callable[[Reply], Outcome]:
    def score(reply: Reply) -> Outcome:
        prediction = read_reply(split_thought(reply.text, reply.thinking).said)
        expected = read_reference(reference_answer(reply.problem.reference) or "")
        correct = bool(expected) and prediction == expected
        return Outcome(float(correct), correct, prediction and prediction[:MAX_ANSWER])

    return score


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _phrase(text: str) -> str:
    text = _plain(text).removesuffix(".")
    return styled[1].strip() if (styled := re.fullmatch(r"\\text\{([^{}]*)\}", text)) else text


def _stated(text: str) -> str:
    return _phrase(last_box(text) or stated_answer(text) or text)


def _option(text: str) -> str | None:
    """The option that `text` opens with, unless it goes on to name another."""
    text = normalize(text.strip()[:MAX_ANSWER].replace("*", ""))
    option = _OPTION.match(text)
    if not option or _SECOND_OPTION.search(text[option.end() :]):
        return None
    return option[option.lastindex or 0].upper()


def _choice(text: str) -> str | None:
    if (stated := last_box(text) or stated_answer(text)) is not None:
        return _option(stated)
    if option := _option(text):
        return option
    mentioned = {"".join(groups) for groups in _MENTION.findall(text)}
    return mentioned.pop() if len(mentioned) == 1 and not re.search(r"\bor \(?[A-Z]\b", text) else None


def _integer(text: str) -> str | None:
    text = text.removesuffix(".0")
    return _first_integer(text) if _NUMBER.fullmatch(text) else None


def _first_integer(text: str) -> str | None:
    if not (number := _NUMBER.search(text)):
        return None
    digits = number[2].replace(",", "").lstrip("0")
    return "-" * bool(number[1]) + digits if digits else "0"


def regex(pattern: str | None) -> Builtin:
    if not pattern:
        raise InputError("task.rewards names regex, which needs a pattern. Set task.reward_regex.")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"task.reward_regex is not a regular expression: {error}. Use Python's syntax.") from error
    if not compiled.groups:
        return Builtin(lambda reply: Outcome(float(bool(compiled.search(reply.text)))), identity=pattern)

    def captured(text: str) -> str | None:
        groups = [match[1] for match in compiled.finditer(text)]
        return _plain(groups[-1] or "") if groups else None

    return Builtin(_matcher(captured, _plain), judges=True, identity=pattern)


EXACT = Builtin(_matcher(_stated, _phrase), judges=True, ideal=str)
CHOICE = Builtin(_matcher(_choice, _option), judges=True, ideal="Answer: {}".format)
FIRST_INTEGER = Builtin(_matcher(_first_integer, _integer), judges=True, ideal="The answer is {}".format)
