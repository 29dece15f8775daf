"""Users' reward functions, called as TRL's GRPOTrainer calls them."""

import asyncio
import copy
import functools
import inspect
import math
import os
import reprlib
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from solorl import plugins
from solorl.errors import InputError, RewardError
from solorl.records import Reply
from solorl.tasks.rewards.terms import Outcome, Progress


class UserFunction:
    """A term that hands the whole batch to `function(prompts, completions, **columns)`."""

    judges = False
    ideal = None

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

    def __call__(self, replies: Sequence[Reply], progress: Progress) -> list[Outcome]:
        columns = list(dict.fromkeys(key for reply in replies for key in reply.problem.columns))
        arguments = self._arguments(replies, columns, progress)
        try:
            returned = self._call(arguments)
        except Exception as error:
            place = self._place_of(error, replies, columns, progress)
            raise RewardError(
                f"The reward function {self.name} raised {type(error).__name__} {place}: {error}. "
                "Fix it, or have it return None for replies that it cannot score."
            ) from error
        if not isinstance(returned, list) or len(returned) != len(replies):
            what = f"{len(returned)} values" if isinstance(returned, list) else reprlib.repr(returned)
            raise RewardError(
                f"The reward function {self.name} returned {what} for {len(replies)} completions, starting with "
                f"problem {replies[0].problem.id}. Return a list with one number or None for each completion."
            )
        return [Outcome(self._number(value, reply)) for value, reply in zip(returned, replies, strict=True)]

    def _arguments(self, replies: Sequence[Reply], columns: list[str], progress: Progress) -> dict[str, Any]:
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
        extras = {"trainer_state": progress, "log_extra": _discard, "log_metric": _discard}
        for key in self._required:
            if key not in given and key not in extras:
                raise RewardError(
                    f"The reward function {self.name} takes '{key}', which problem {problems[0].id} does not have. "
                    f"Add that column to the data, or take one of: {', '.join(given)}."
                )
        return {key: value for key, value in (given | extras).items() if self._takes_all or key in self._named}

    def _call(self, arguments: dict[str, Any]) -> Any:
        returned = self.function(**arguments)
        if inspect.isawaitable(returned):
            returned = _wait_for(returned)
        if hasattr(returned, "tolist"):
            return returned.tolist()
        is_series = hasattr(returned, "__iter__") and not isinstance(returned, str | bytes | Mapping | set)
        return list(returned) if is_series else returned

    def _place_of(self, error: Exception, replies: Sequence[Reply], columns: list[str], progress: Progress) -> str:
        """Halve the batch while a half fails as the whole did, which takes few calls of a slow function."""

        def fails(part: Sequence[Reply]) -> bool:
            try:
                self._call(self._arguments(part, columns, progress))
            except Exception as again:
                return type(again) is type(error)
            return False

        while len(replies) > 1:
            halves = replies[: len(replies) // 2], replies[len(replies) // 2 :]
            if (failing := next(filter(fails, halves), None)) is None:
                return f"on {len(replies)} completions, starting with problem {replies[0].problem.id}"
            replies = failing
        return f"on problem {replies[0].problem.id}"

    def _number(self, value: Any, reply: Reply) -> float | None:
        if value is None:
            return None
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise RewardError(
                f"The reward function {self.name} returned {reprlib.repr(value)} for problem {reply.problem.id}. "
                "Return a finite number, or None to leave the reply out of this term."
            )
        return number


def _completion(reply: Reply) -> Any:
    return reply.text if isinstance(reply.problem.prompt, str) else [{"role": "assistant", "content": reply.text}]


def _discard(*args: Any, **kwargs: Any) -> None:
    """Stands for TRL's logging hooks, so that functions which call them run unchanged."""


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    # One loop for all calls, since clients and semaphores bind to the first they meet. Its own thread keeps it clear
    # of a notebook's running loop. Threads do not survive a fork, hence one per process id.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="solorl-rewards", daemon=True).start()
    return loop


def _wait_for(pending: Awaitable[Any]) -> Any:
    async def result() -> Any:
        return await pending

    future = asyncio.run_coroutine_threadsafe(result(), _event_loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()
