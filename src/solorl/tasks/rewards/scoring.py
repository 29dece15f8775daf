"""Builds the terms that a recipe names, and sums them into scores."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from solorl import plugins
from solorl.errors import InputError
from solorl.records import Problem, Reply, Score
from solorl.tasks.grading import reference_answer
from solorl.tasks.rewards import matching, reasoning
from solorl.tasks.rewards.attempts import Attempts
from solorl.tasks.rewards.functions import UserFunction
from solorl.tasks.rewards.options import RewardOptions
from solorl.tasks.rewards.terms import Builtin, Outcome, Progress

Term = Builtin | UserFunction

_BUILTINS = {
    "math": reasoning.MATH,
    "exact": matching.EXACT,
    "choice": matching.CHOICE,
    "first_integer": matching.FIRST_INTEGER,
    **reasoning.THINK,
}


class Rewards:
    """The reward terms of a task."""

    def __init__(self, options: RewardOptions) -> None:
        terms = _build_terms(options)
        for name in options.reward_weights:
            if name not in terms:
                raise _unknown("task.reward_weights", name, terms)
        if options.eval_reward is not None and options.eval_reward not in terms:
            raise _unknown("task.eval_reward", options.eval_reward, terms)
        self._weights = {name: weight for name in terms if (weight := options.reward_weights.get(name, 1.0))}
        if not self._weights:
            raise InputError("task.reward_weights switches every term off. Give at least one a weight other than 0.")
        self._judge = options.eval_reward or next((name for name in self._weights if terms[name].judges), None)
        self._terms = {name: term for name, term in terms.items() if name in self._weights or name == self._judge}

        self.judged: bool = self._judge is not None
        """Whether a term decides correctness. If none does, evaluation gives the reward."""
        self.needs_reference: bool = any(term.judges for term in self._terms.values())
        self._options = options
        self._functions = [term for term in self._terms.values() if isinstance(term, UserFunction)]
        self.columns: frozenset[str] | None = None if self._functions else frozenset()
        """The other columns that the terms read; None stands for all."""

    def score(self, replies: Sequence[Reply], step: int = 0, steps: int = 0) -> list[Score]:
        """Score each reply. Users' functions see `step` (those finished) and `steps` in `trainer_state`."""
        if not replies:
            return []
        state = Progress(step, steps)
        own = Attempts(self._options, replies, state).outcomes(self._functions)
        outcomes = [
            term(replies, state) if isinstance(term, Builtin) else own[name] for name, term in self._terms.items()
        ]
        return [self._combine(dict(zip(self._terms, row, strict=True))) for row in zip(*outcomes, strict=True)]

    def builtin_score(self, reply: Reply) -> Score:
        """As far as it is known without calling users' functions, whose terms are None."""
        terms = self._terms.items()
        outcomes = {name: term.score(reply) if isinstance(term, Builtin) else Outcome(None) for name, term in terms}
        score = self._combine(outcomes)
        return score if self._judge or None not in score.terms.values() else Score(None, None, score.terms)

    def identity(self) -> dict[str, str]:
        """For each term, all that decides its scores."""
        return {
            name: f"{term.identity}, weight {self._weights.get(name, 0.0)}" + ", judges" * (name == self._judge)
            for name, term in self._terms.items()
        }

    @property
    def builtin_judge(self) -> tuple[str, Builtin] | None:
        term = self._terms.get(self._judge or "")
        return (self._judge, term) if self._judge and isinstance(term, Builtin) and term.judges else None

    @property
    def own_code(self) -> list[Any]:
        return [term.function for term in self._functions]

    def ideal_reply(self, problem: Problem) -> str | None:
        """A reply that states the reference as the judging term expects it, or None if that form is unknown."""
        ideal = self._terms[self._judge].ideal if self._judge else None
        return ideal(reference_answer(problem.reference) or "") if ideal else None

    def _combine(self, outcomes: Mapping[str, Outcome]) -> Score:
        terms = {name: outcomes[name].value for name in self._weights}
        weighted = [self._weights[name] * value for name, value in terms.items() if value is not None]
        reward = math.fsum(weighted) if weighted else None
        judged = outcomes[self._judge] if self._judge else Outcome(reward)
        correct = judged.value if judged.correct is None else float(judged.correct)
        error = next((outcome.error for outcome in outcomes.values() if outcome.error), None)
        return Score(reward, correct, terms, judged.prediction, error)


def _build_terms(options: RewardOptions) -> dict[str, Term]:
    terms: dict[str, Term] = {}
    functions = []
    for entry in options.rewards:
        if isinstance(entry, str) and not plugins.is_reference(entry):
            builtins = _expand(entry, options)
            if repeated := [name for name in builtins if name in terms]:
                raise InputError(f"task.rewards holds {repeated[0]} twice. Name it once, and set task.reward_weights.")
            terms |= builtins
        else:
            functions.append(entry)
    if options.reward_regex is not None and "regex" not in terms:
        raise InputError('task.reward_regex is set, but nothing uses it. Add "regex" to task.rewards.')
    for entry in functions:
        name, function = _load(entry)
        name = next(free for free in (name, *(f"{name}_{n}" for n in range(2, len(terms) + 2))) if free not in terms)
        terms[name] = UserFunction(name, function)
    return terms


def _expand(name: str, options: RewardOptions) -> Mapping[str, Term]:
    if name == "think":
        return reasoning.THINK
    if name == "regex":
        return {name: matching.regex(options.reward_regex)}
    if name not in _BUILTINS:
        error = _unknown("task.rewards", name, ["think", "regex", *_BUILTINS])
        raise InputError(f'{error} Name your own function as "file.py:function".')
    return {name: _BUILTINS[name]}


def _load(entry: Any) -> tuple[str, Any]:
    if isinstance(entry, str):
        name, function = entry.rpartition(":")[2], plugins.load(entry)
    else:
        name, function = plugins.name_of(entry).strip("<>"), entry
    if isinstance(function, type):
        raise InputError(f"task.rewards: {name} is a class. Give a function, or an instance that can be called.")
    return name, function


def _unknown(key: str, name: str, known: Iterable[str]) -> InputError:
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return InputError(f"{key}: there is no term '{name}'.{hint} The terms are: {', '.join(names)}.")
