"""Grades one completion against one reference."""

import functools
import re
from dataclasses import dataclass
from typing import Any, NoReturn

from solorl.errors import InputError
from solorl.tasks.grading.boxes import MAX_ANSWER
from solorl.tasks.grading.choices import chosen_options, named_options
from solorl.tasks.grading.equality import Comparison
from solorl.tasks.grading.extraction import final_answer
from solorl.tasks.grading.python_notation import is_unread_code
from solorl.tasks.grading.references import reference_answer
from solorl.tasks.grading.stored import listed_strings, reference_text
from solorl.tasks.grading.thoughts import split_thought
from solorl.tasks.grading.worker import LimitExceeded, Worker

WORKER = Worker()

_WORD = re.compile(r" [a-z]{2,}(?= )")
_LETTERED = re.compile(r"\W*(?:[a-z]+\W+)?[A-E](?:\W*$|\W{0,2}\))")


@dataclass(frozen=True, slots=True)
class Judgement:
    correct: bool
    prediction: str | None
    error: str | None = None
    """Why the grader gave up. The answer then counts as wrong."""


class _NeedsAlgebra(Exception):
    pass


def grade(completion: str, reference: Any) -> bool:
    """Whether the final answer of `completion` equals `reference`, which may be bare or a whole solution."""
    if not isinstance(completion, str):
        raise InputError(f"grade needs the completion as text, not {type(completion).__name__}. Pass the reply's text.")
    return judge(completion, reference_text(reference)).correct


def judge(completion: str, reference: str | None, thinking: bool = False) -> Judgement:
    """Grade a completion. `thinking` says that the prompt left a thought open."""
    said = split_thought(completion, thinking).said
    prediction, expected = final_answer(said), reference_answer(reference)
    if expected is None or len(expected) > MAX_ANSWER:
        return Judgement(False, prediction)
    if expected.isdecimal():
        return _compare(prediction, expected)
    if is_unread_code(expected):
        return Judgement(False, prediction)
    if members := listed_strings(expected):
        # The list itself may be what was asked for, as where the question is a program's output.
        prediction = prediction and ", ".join(listed_strings(prediction) or [prediction])
        expected = ", ".join(reference_answer(member) or "" for member in members)
    if "\\text" not in expected and len(_WORD.findall(expected)) >= 5 and not _LETTERED.match(expected):
        # A solution that marks no answer is read as a reply would be.
        expected = final_answer(expected) or expected
    if _LETTERED.match(expected) and named_options(expected):
        prediction = _picked_option(said, prediction)
    return _compare(prediction, expected)


def _picked_option(said: str, prediction: str | None) -> str | None:
    """A reply that picks an option is held to it, whatever it boxed on the way."""
    letter = chosen_options(said)
    return letter if letter in set("ABCDEFGHIJ") and named_options(prediction or "") != letter else prediction


@functools.lru_cache(maxsize=4096)
def _compare(prediction: str | None, expected: str) -> Judgement:
    if not prediction or not expected:
        return Judgement(False, prediction)
    if prediction == expected:
        return Judgement(True, prediction)
    try:
        return Judgement(Comparison(_refuse).equal(prediction, expected), prediction)
    except _NeedsAlgebra:
        pass
    # The worker starts the comparison over, so that all the members of a list share one time limit.
    try:
        return Judgement(WORKER.equal(prediction, expected), prediction)
    except LimitExceeded as error:
        return Judgement(False, prediction, str(error))


def _refuse(answer: str, reference: str) -> NoReturn:
    raise _NeedsAlgebra
