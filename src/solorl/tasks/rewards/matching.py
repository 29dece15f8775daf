"""Terms that read one piece of a reply, and pay 1 if it is the reference."""

import re
import unicodedata
from collections.abc import Callable, Mapping

from solorl.errors import InputError
from solorl.records import Reply
from solorl.tasks.grading import judge, reference_answer
from solorl.tasks.grading.box_lists import boxed_answer
from solorl.tasks.grading.boxes import MAX_ANSWER
from solorl.tasks.grading.choices import chosen_options, may_be_index, named_options, offered_options, read_labelled
from solorl.tasks.grading.notation import normalize
from solorl.tasks.grading.statements import stated_answer
from solorl.tasks.grading.stored import listed_strings, signed
from solorl.tasks.grading.thoughts import has_mark, split_thought
from solorl.tasks.rewards.terms import Builtin, Outcome

Reader = Callable[[str], str | None]

_NUMBER = re.compile(r"([-\u2212]?)([0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)")


def _matcher(read_reply: Reader, read_reference: Reader, whole: bool = False) -> Callable[[Reply], Outcome]:
    def score(reply: Reply) -> Outcome:
        prediction = read_reply(reply.text if whole else split_thought(reply.text, reply.thinking).said)
        reference = reference_answer(reply.problem.reference) or ""
        members = listed_strings(reference) or []
        forms = [reference, *members] if len(members) == 1 else [reference]
        if (option := read_labelled(reference)) and option.letter in offered_options(
            reply.problem.messages[-1]["content"]
        ):
            forms += option
        correct = bool(prediction) and prediction in map(read_reference, forms)
        return Outcome(float(correct), correct, prediction and prediction[:MAX_ANSWER])

    return score


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _phrase(text: str) -> str:
    text = _plain(text).removesuffix(".")
    return styled[1].strip() if (styled := re.fullmatch(r"\\text\{([^{}]*)\}", text)) else text


def _stated(text: str) -> str:
    return _phrase(boxed_answer(text) or stated_answer(text) or text)


def _choice(reply: Reply) -> Outcome:
    reference = reference_answer(reply.problem.reference) or ""
    options = offered_options("\n".join(turn["content"] for turn in reply.problem.messages))
    said, expected = split_thought(reply.text, reply.thinking).said, _right_options(_unlisted(reference), options)
    prediction = chosen_options(said, numbered=expected.isdigit())
    if expected and not (prediction or "").isalpha():
        prediction = _option_with_text(_stated(said), options) or prediction
    if expected and not (prediction or "").isalpha() and read_labelled(normalize(reference[:MAX_ANSWER])):
        result = judge(reply.text, reference, reply.thinking)  # The option's value picks it as well as its letter.
        return Outcome(float(result.correct), result.correct, result.prediction, result.error)
    correct = bool(expected) and prediction == expected
    return Outcome(float(correct), correct, prediction)


def _unlisted(text: str) -> str:
    return ", ".join(listed_strings(text) or [text])


def _right_options(reference: str, options: Mapping[str, str]) -> str:
    """Those that the reference names, or else the one whose text it is."""
    named = named_options(reference) or ""
    if named.isalpha() or not options:
        return named
    return _option_with_text(reference, options) or ""


def _option_with_text(text: str, options: Mapping[str, str]) -> str | None:
    wanted = _phrase(text).casefold()
    letters = [letter for letter, offered in options.items() if _phrase(offered).casefold() == wanted]
    return letters[0] if len(letters) == 1 and not may_be_index(wanted, options) else None


def _integer(text: str) -> str | None:
    text = signed(text).removesuffix(".0")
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

    # A pattern that names a thought's mark could never match what is left without the thoughts.
    whole = has_mark(pattern.replace("\\", ""))
    return Builtin(_matcher(captured, _plain, whole), judges=True, identity=pattern)


EXACT = Builtin(_matcher(_stated, _phrase), judges=True, ideal=str)
CHOICE = Builtin(_choice, judges=True, ideal=lambda answer: f"Answer: {_unlisted(answer)}")
FIRST_INTEGER = Builtin(
    _matcher(_first_integer, _integer), judges=True, ideal=lambda answer: f"The answer is {signed(_unlisted(answer))}"
)
