"""Says where a reference can be read in two ways, so that whoever reads the data can warn of its row."""

import itertools
import re

from solorl.tasks.grading.box_lists import CORRECTION, boxed_answer
from solorl.tasks.grading.boxes import MAX_ANSWER, boxes_from_last
from solorl.tasks.grading.choices import may_be_index, offered_options
from solorl.tasks.grading.python_notation import is_unread_code
from solorl.tasks.grading.stored import OPTION_NUMBER, listed_strings

_NEAR = 80
"""A box is taken back within so many characters, if at all."""
_RUNS_ON = re.compile(r"-?\d*\.\d*?(\d)\1{3}\d")


def reference_doubt(question: str, text: str, answer: str) -> str | None:
    """What is doubtful in the `answer` that was read from `text`, and how to mend it."""
    if text.count("\\boxed") > 1 and _leaves_boxes_out(text):
        return "the solution boxes other results before its last, which alone is graded; put all that count in one box"
    if len(answer) == 1 and answer.isdecimal() and may_be_index(answer, offered_options(question)):
        return "the options have letters and the answer is a number; if it is an option's index, write the letter"
    if answer.isalnum() or len(answer) > MAX_ANSWER:
        return None
    if len(listed_strings(answer) or ()) > 1:
        return "the answer is a list, so a reply must give all its members; if they are alternatives, keep one"
    if OPTION_NUMBER.fullmatch(answer):
        return "the answer is a digit in brackets, which is read as positive; if it is negative, write it with a minus"
    if is_unread_code(answer):
        return "the answer is code that the grader cannot read, so no reply matches it; write its value"
    if _RUNS_ON.fullmatch(answer) and len(answer.lstrip("-0.").replace(".", "")) < 8 and "0000" not in answer:
        return "the answer looks rounded, and the exact value will not match it; write a fraction, or eight digits"
    return None


def _leaves_boxes_out(text: str) -> bool:
    answer = _pieces(boxed_answer(text) or "")
    for later, box in itertools.pairwise(boxes_from_last(text)):
        if box.content and _pieces(box.content) not in answer:
            return not CORRECTION.search(text[box.end : later.start][:_NEAR].lower())
    return False


def _pieces(text: str) -> str:
    """Spaced so that `3` is no part of `30`."""
    return " ".join(["", *re.findall(r"\w+|\S", text), ""])
