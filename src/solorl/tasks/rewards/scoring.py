"""Builds the terms that a recipe names, and sums them into scores."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from solorl import plugins
from solorl.errors import InputError
from solorl.records import Problem, Reply, Score
from solorl.tasks.grading import reference_answer
from solorl.tasks.rewards import code, matching, reasoning, sandbox
from solorl.tasks.rewards.attempts import Attempts
from solorl.tasks.rewards.functions import UserFunction
from solorl.tasks.rewards.options import RewardOptions, is_builtin, term_names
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
        # A run that learns from a teacher or an environment may still be evaluated by a term.
        only_judges = not options.rewards and options.eval_reward is not None
        terms = _build_terms([options.eval_reward] if only_judges else options.rewards, options)
        judge = max(terms, key=lambda name: terms[name].judges) if only_judges else options.eval_reward
        for name in options.reward_weights:
            if name not in terms:
                raise _unknown("task.reward_weights", name, terms)
        if judge is not None and judge not in terms:
            raise _unknown("task.eval_reward", judge, terms)
        weights = {} if only_judges else {name: options.reward_weights.get(name, 1.0) for name in terms}
        self._weights = {name: weight for name, weight in weights.items() if weight}
        if weights and not self._weights:
            raise InputError("task.reward_weights switches every term off. Give at least one a weight other than 0.")
        self._judge = judge or next((name for name in self._weights if terms[name].judges), None)
        self._terms = {name: term for name, term in terms.items() if name in self._weights or name == self._judge}

        self.judged: bool = self._judge is not None
        """Whether a term decides correctness. If none does, evaluation gives the reward."""
        self.needs_reference: bool = any(term.judges and not term.columns for term in self._terms.values())
        self.runs_code: bool = isinstance(self._terms.get("code"), Builtin)
        self._options = options
        self._functions = [term for term in self._terms.values() if isinstance(term, UserFunction)]
        read = frozenset(column for term in self._terms.values() for column in term.columns)
        self.columns: frozenset[str] | None = None if self._functions else read
        """The other columns that the terms read; None stands for all."""

    def score(self, replies: Sequence[Reply], step: int = 0, steps: int = 0) -> list[Score]:
        """Score each reply. Users' functions see `step` (those finished) and `steps` in `trainer_state`."""
        if not replies:
            return []
        state = Progress(step, steps)
        own = Attempts(self._options, replies, state).outcomes(self._functions)
        outcomes = {
            name: term(replies, state) if isinstance(term, Builtin) else own[name] for name, term in self._terms.items()
        }
        return [self._combine({name: each[row] for name, each in outcomes.items()}) for row in range(len(replies))]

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


def _build_terms(entries: Sequence[Any], options: RewardOptions) -> dict[str, Term]:
    terms: dict[str, Term] = {}
    for entry in filter(is_builtin, entries):
        builtins = _expand(entry, options)
        if repeated := [name for name in builtins if name in terms]:
            raise InputError(f"task.rewards holds {repeated[0]} twice. Name it once, and set task.reward_weights.")
        terms |= builtins
    if options.reward_regex is not None and "regex" not in terms:
        raise InputError('task.reward_regex is set, but nothing uses it. Add "regex" to task.rewards.')
    for entry, (name, *_) in zip(entries, term_names(entries), strict=True):
        if not is_builtin(entry):
            terms[name] = UserFunction(name, _load(entry, name))
    return terms


def _expand(name: str, options: RewardOptions) -> Mapping[str, Term]:
    if name == "think":
        return reasoning.THINK
    if name == "regex":
        return {name: matching.regex(options.reward_regex)}
    if name == "code":
        return {name: code.term(sandbox.Limits(options.code_seconds, options.code_memory_gb))}
    if name not in _BUILTINS:
        error = _unknown("task.rewards", name, ["think", "regex", "code", *_BUILTINS])
        raise InputError(f'{error} Name your own function as "file.py:function".')
    return {name: _BUILTINS[name]}


def _load(entry: Any, name: str) -> Any:
    function = plugins.load(entry) if isinstance(entry, str) else entry
    if isinstance(function, type):
        raise InputError(f"task.rewards: {name} is a class. Give a function, or an instance that can be called.")
    return function


def _unknown(key: str, name: str, known: Iterable[str]) -> InputError:
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return InputError(f"{key}: there is no term '{name}'.{hint} The terms are: {', '.join(names)}.")
