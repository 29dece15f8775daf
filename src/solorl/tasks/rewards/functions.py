"""Users' reward functions, called as TRL's GRPOTrainer calls them."""

import copy
import inspect
import logging
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

from solorl import plugins
from solorl.errors import InputError, RewardError
from solorl.records import Reply
from solorl.tasks import logged
from solorl.tasks.rewards.terms import Outcome, Progress

logger = logging.getLogger(__name__)

LARGEST_VALUE = 1e30
"""Times the largest weight, it still fits the float32 of an advantage."""


class UserFunction:
    """A term that hands the whole batch to `function(prompts, completions, **columns)`."""

    judges = False
    ideal = None
    columns: frozenset[str] = frozenset()

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self.function = function
        # Taken now, because counters that the function keeps would change it as the run goes.
        self.identity = plugins.identity(function)
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError) as error:
            raise InputError(
                f"task.rewards: {name} is not a Python function. Give one like f(prompts, completions, **columns)."
            ) from error
        named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
        self._takes_all = any(item.kind is item.VAR_KEYWORD for item in parameters)
        self._named = {item.name for item in named}
        self._required = [item.name for item in named if item.default is item.empty]
        self._told_of_nan = False

    def arguments(self, replies: Sequence[Reply], progress: Progress) -> dict[str, Any]:
        columns = dict.fromkeys(key for reply in replies for key in reply.problem.columns)
        problems = [reply.problem for reply in replies]
        given: dict[str, Any] = {}
        if any(problem.reference is not None for problem in problems):
            given = {key: [problem.reference for problem in problems] for key in ("reference", "answer", "solution")}
        for key in columns:
            # Copies, so that a function that edits its arguments cannot change the data.
            given[key] = [copy.deepcopy(problem.columns.get(key)) for problem in problems]
        given |= {
            "prompts": [
                problem.prompt if isinstance(problem.prompt, str) else problem.messages for problem in problems
            ],
            "completions": [_completion(reply) for reply in replies],
            "completion_ids": [list(reply.sampled_ids) for reply in replies],
        }
        if any(reply.messages for reply in replies):
            given["transcripts"] = [copy.deepcopy(list(reply.messages)) for reply in replies]
        if any(reply.environment is not None for reply in replies):
            given["environments"] = [reply.environment for reply in replies]
        extras = {"trainer_state": progress, "log_extra": _discard, "log_metric": logged.recorder()}
        for key in self._required:
            if key not in given and key not in extras:
                raise RewardError(
                    f"The reward function {self.name} takes '{key}', which problem {problems[0].id} does not have. "
                    f"Add that column to the data, or take one of: {', '.join(given)}."
                )
        return {key: value for key, value in (given | extras).items() if self._takes_all or key in self._named}

    def call(self, arguments: dict[str, Any], count: int) -> Any:
        """What the function returns for `count` replies, as a list if it is a series; or an awaitable of that."""
        returned = self.function(**arguments)

        async def awaited() -> Any:
            return _listed(await returned, count)

        return awaited() if inspect.isawaitable(returned) else _listed(returned, count)

    def outcomes(self, returned: Any, replies: Sequence[Reply]) -> list[Outcome]:
        if not isinstance(returned, list) or len(returned) != len(replies):
            what = f"{len(returned):,} values" if isinstance(returned, list) else reprlib.repr(returned)
            raise RewardError(
                f"The reward function {self.name} returned {what} for {len(replies):,} completions, starting with "
                f"problem {replies[0].problem.id}. Return a list with one number or None for each completion."
            )
        return [Outcome(self._number(value, reply)) for value, reply in zip(returned, replies, strict=True)]

    def _number(self, value: Any, reply: Reply) -> float | None:
        if value is None:
            return None
        try:
            number = math.inf if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = math.inf
        if abs(number) > LARGEST_VALUE:
            shown = f"a number of {value.bit_length():,} bits" if isinstance(value, int) else reprlib.repr(value)
            raise RewardError(
                f"The reward function {self.name} returned {shown} for problem {reply.problem.id}. Return a number "
                f"from {-LARGEST_VALUE:g} to {LARGEST_VALUE:g}, or None to leave the reply out of this term."
            )
        if math.isnan(number) and not self._told_of_nan:
            self._told_of_nan = True
            logger.warning(
                "The reward function %s returned NaN for problem %s. NaN counts as None: such replies are left out "
                "of this term.",
                self.name,
                reply.problem.id,
            )
        return None if math.isnan(number) else number


class _TooMany:
    def __repr__(self) -> str:
        return "too many values"


def _listed(returned: Any, count: int) -> Any:
    if hasattr(returned, "tolist"):
        return returned.tolist()
    if isinstance(returned, list | str | bytes | Mapping | set) or not hasattr(returned, "__iter__"):
        return returned
    values = list(islice(returned, count + 1))  # it may never end
    return values if len(values) <= count else _TooMany()


def _completion(reply: Reply) -> Any:
    if isinstance(reply.problem.prompt, str):
        return reply.text
    return copy.deepcopy(list(reply.messages)) or [{"role": "assistant", "content": reply.text}]


def _discard(*args: Any, **kwargs: Any) -> None:
    """Stands for TRL's `log_extra`, so that functions which call it run unchanged."""
