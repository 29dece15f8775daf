"""Gets the outcomes of users' reward functions: within a deadline, with retries, or else with a message."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from solorl import progress
from solorl.errors import RewardError, RewardStopped
from solorl.records import Reply
from solorl.tasks.rewards.calls import Failure, call_together
from solorl.tasks.rewards.functions import UserFunction
from solorl.tasks.rewards.options import RewardOptions
from solorl.tasks.rewards.patience import Overdue, Patience, signal_received
from solorl.tasks.rewards.terms import Outcome, Progress

logger = logging.getLogger(__name__)

_LEAST_SECONDS, _SECONDS_A_REPLY = 300.0, 10.0
_LONGEST_PAUSE = 60.0
# These come from a bug or from one odd answer of a judge, and waiting cures neither.
_NO_PAUSE = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError, ValueError, Overdue)


class Attempts:
    """The calls that one batch of replies takes."""

    def __init__(self, options: RewardOptions, replies: Sequence[Reply], state: Progress) -> None:
        self.replies, self.state, self.retries = replies, state, options.reward_retries
        self.seconds = options.reward_seconds or max(_LEAST_SECONDS, _SECONDS_A_REPLY * len(replies))

    def outcomes(self, functions: Sequence[UserFunction]) -> dict[str, list[Outcome]]:
        """By name. A function that has answered is not asked again when another fails."""
        outcomes, attempt = {}, 0
        while functions:
            failed = {}
            for function, answer in zip(functions, self._ask(functions, self.replies), strict=True):
                if isinstance(answer, Failure):
                    failed[function] = answer.error
                else:
                    outcomes[function.name] = function.outcomes(answer, self.replies)
            if failed:
                self._await_retry(failed, attempt)
            functions, attempt = list(failed), attempt + 1
        return outcomes

    def _ask(self, functions: Sequence[UserFunction], replies: Sequence[Reply]) -> list[Any]:
        calls = [partial(each.call, each.arguments(replies, self.state), len(replies)) for each in functions]
        try:
            with progress.phase(f"waiting for {_names(functions)}", counted=False):
                return call_together(calls, self.seconds)
        except KeyboardInterrupt:
            _stop_if_signalled(functions)
            raise

    def _await_retry(self, failed: dict[UserFunction, BaseException], attempt: int) -> None:
        pause = 0 if all(isinstance(e, _NO_PAUSE) for e in failed.values()) else min(2.0**attempt, _LONGEST_PAUSE)
        _stop_if_signalled(failed)
        for function, error in failed.items():
            if attempt >= self.retries or not isinstance(error, Exception | Overdue):
                raise RewardError(f"The reward function {function.name} {self._explain(function, error)}") from error
        for function, error in failed.items():
            # Without the error's text, which may quote a key.
            what = f"took over {self.seconds:g} s" if isinstance(error, Overdue) else f"raised {type(error).__name__}"
            logger.warning("The reward function %s %s. Retry %d of %d.", function.name, what, attempt + 1, self.retries)
        Patience(pause).sleep()
        _stop_if_signalled(failed)

    def _explain(self, function: UserFunction, error: BaseException) -> str:
        if isinstance(error, Overdue):
            return (
                f"gave no answer within {self.seconds:g} s {_place(self.replies)}. "
                "Fix it if it hangs, or raise task.reward_seconds, and run the same command again."
            )
        found = f"raised {type(error).__name__} {_place(self._failing(function, error))}: {error!s:.2000}"
        if isinstance(error, SystemExit):
            return f"{found.removesuffix(': ')}. Run code that may call sys.exit in a subprocess, or catch SystemExit."
        return f"{found.removesuffix(': ')}. Fix it, or have it return None for replies that it cannot score."

    def _failing(self, function: UserFunction, error: BaseException) -> Sequence[Reply]:
        """Halve the batch while a half fails as the whole did, which takes few calls of a slow function."""

        def fails(part: Sequence[Reply]) -> bool:
            try:
                (answer,) = self._ask([function], part)
            except RewardError:  # these replies lack a column that others have
                return False
            return isinstance(answer, Failure) and type(answer.error) is type(error)

        replies = self.replies
        while len(replies) > 1 and not signal_received():
            halves = replies[: len(replies) // 2], replies[len(replies) // 2 :]
            if (failing := next(filter(fails, halves), None)) is None:
                break
            replies = failing
        return replies


def _stop_if_signalled(unanswered: Iterable[UserFunction]) -> None:
    if name := signal_received():
        raise RewardStopped(
            f"Stopped by {name} while waiting for {_names(unanswered)}. Nothing is lost: "
            "mend the reward if it hangs, and run the same command again to resume."
        )


def _names(functions: Iterable[UserFunction]) -> str:
    return ", ".join(function.name for function in functions)


def _place(replies: Sequence[Reply]) -> str:
    several = f"{len(replies)} completions, starting with " * (len(replies) > 1)
    return f"on {several}problem {replies[0].problem.id}"
