"""The class to extend for a game or any other task of several turns."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from solorl.errors import RewardError
from solorl.records import Problem
from solorl.tasks.rewards.functions import LARGEST_VALUE

Said = dict[str, Any]
"""A message. The model's may have `tool_calls`, and a tool's has its `name`."""


@dataclass(frozen=True)
class Step:
    """An environment's answer to a turn. A tool may return one too."""

    messages: Sequence[Said] = ()
    """Only the new ones."""
    reward: float | None = 0.0
    """None leaves the whole episode without a reward."""
    done: bool = False
    correct: bool | float | None = None
    """The episode's score in evaluation, where that is not its reward. The last one given counts."""


class Environment:
    """Messages in, messages out. One object serves one episode, and any method may be async."""

    tools: Sequence[Any] = ()
    """Read after `reset`: functions or methods, which solorl calls, and JSON schemas, whose calls go to `step`."""

    def reset(self, problem: Problem, seed: int) -> list[Said]:
        """The opening messages. The episodes of a group get the same seed."""
        return problem.messages

    def step(self, message: Said) -> Step:
        """Answer a turn of the model's."""
        return Step(done=True)

    def close(self) -> None:
        """Called however the episode ends."""


def checked_messages(given: Any, source: str) -> list[Said]:
    """Copies that JSON can hold. A text stands for one message of the user's."""
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    given = [given] if isinstance(given, Mapping) else given

    def is_message(each: Any) -> bool:
        return isinstance(each, Mapping) and all(isinstance(each.get(key), str) for key in ("role", "content"))

    if not isinstance(given, list | tuple) or not all(map(is_message, given)):
        raise RewardError(
            f"{source} gave {given!r:.100} for messages. Give a list like [{{'role': 'user', 'content': 'text'}}]."
        )
    return [{key: each[key] for key in ("role", "content", "name", "tool_calls") if key in each} for each in given]


def checked_step(given: Any, source: str) -> Step:
    if not isinstance(given, Step):
        raise RewardError(f"{source} returned {given!r:.100}. Return solorl.Step(messages=..., reward=..., done=...).")
    messages = checked_messages(given.messages or (), source)
    return Step(messages, checked_reward(given.reward, source), bool(given.done), checked_reward(given.correct, source))


def checked_reward(given: Any, source: str) -> float | None:
    """NaN counts as None, as it does from a reward function."""
    value = given.item() if getattr(given, "shape", None) == () else given
    if value is not None and (not isinstance(value, numbers.Real) or abs(value) > LARGEST_VALUE):  # type: ignore[operator]
        raise RewardError(
            f"{source} gave the reward {given!r:.100}. Give a number from {-LARGEST_VALUE:g} to {LARGEST_VALUE:g}, "
            "or None."
        )
    return None if value is None or math.isnan(value) else float(value)
