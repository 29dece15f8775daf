"""Grades one completion against one reference."""

import functools
import re
from dataclasses import dataclass
from typing import NoReturn

from solorl.errors import InputError
from solorl.tasks.grading.boxes import MAX_ANSWER
from solorl.tasks.grading.equality import Comparison
from solorl.tasks.grading.extraction import final_answer
from solorl.tasks.grading.references import reference_answer
from solorl.tasks.grading.thoughts import split_thought
from solorl.tasks.grading.worker import LimitExceeded, Worker

WORKER = Worker()

_WORD = re.compile(r" [a-z]{2,}(?= )")


@dataclass(frozen=True, slots=True)
class Judgement:
    correct: bool
    prediction: str | None
    error: str | None = None
    """Why the grader gave up. The answer then counts as wrong."""


class _NeedsAlgebra(Exception):
    pass


def grade(completion: str, reference: str | float | None) -> bool:
    """Whether the final answer of `completion` equals `reference`, which may be bare or a whole solution."""
    if not isinstance(completion, str):
        raise InputError(f"grade needs the completion as text, not {type(completion).__name__}. Pass the reply's text.")
    return judge(completion, None if reference is None else str(reference)).correct


def judge(completion: str, reference: str | None, thinking: bool = False) -> Judgement:
    """Grade a completion. `thinking` says that the prompt left a `<think>` open."""
    prediction = final_answer(split_thought(completion, thinking).said)
    expected = reference_answer(reference)
    if prediction is None or expected is None or len(expected) > MAX_ANSWER:
        return Judgement(False, prediction)
    if "\\text" not in expected and len(_WORD.findall(expected)) >= 5:
        # A solution that marks no answer is read as a reply would be.
        expected = final_answer(expected) or expected
    return _compare(prediction, expected)


@functools.lru_cache(maxsize=4096)
def _compare(prediction: str, expected: str) -> Judgement:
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
