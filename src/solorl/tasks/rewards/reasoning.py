"""The `math` term and the four terms of `think`, which share one grader."""

from solorl.records import Reply
from solorl.tasks.grading import judge
from solorl.tasks.grading.boxes import last_box
from solorl.tasks.grading.thoughts import split_thought
from solorl.tasks.rewards.terms import Builtin, Outcome


def _math(reply: Reply) -> Outcome:
    result = judge(reply.text, reply.problem.reference, reply.thinking)
    formatted = reply.finished and bool(last_box(split_thought(reply.text, reply.thinking).said))
    return Outcome(result.correct + 0.1 * (formatted - 1), result.correct, result.prediction, result.error)


def _format(reply: Reply) -> Outcome:
    conclusion = split_thought(reply.text, reply.thinking).conclusion
    if conclusion is None:
        return Outcome(0.0)
    return Outcome(1.0 if conclusion.strip() else 0.5)


def _accuracy(reply: Reply) -> Outcome:
    result = judge(reply.text, reply.problem.reference, reply.thinking)
    return Outcome(2.0 * result.correct, result.correct, result.prediction, result.error)


def _conciseness(reply: Reply) -> Outcome:
    speech = split_thought(reply.text, reply.thinking)
    return Outcome(-0.5 if len(speech.thought.strip()) > 10 * len(speech.said.strip()) else 0.0)


def _length(reply: Reply) -> Outcome:
    return Outcome(-len(reply.text) / 10_000)


MATH = Builtin(_math, judges=True, ideal=lambda answer: f"\\boxed{{{answer}}}")
THINK = {
    "think_format": Builtin(_format),
    "think_accuracy": Builtin(_accuracy, judges=True, ideal=lambda answer: f"<think></think>\\boxed{{{answer}}}"),
    "think_conciseness": Builtin(_conciseness),
    "think_length": Builtin(_length),
}
