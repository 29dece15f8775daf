"""The keys of a recipe's [task] table for tools and environments."""

from collections.abc import Callable
from typing import Any

from pydantic import Field, field_validator

from solorl.settings import Settings


class AgentOptions(Settings):
    tools: list[str | Callable[..., Any]] = Field(default=[], max_length=1000)
    """What the model may call: typed functions with docstrings, each as "file.py:function", or "python"."""
    environment: Any = None
    """What answers each turn: `file.py:Name` for a `solorl.Environment` or a TRL class, `gem:ID` or `textarena:ID`."""
    environment_options: dict[str, Any] = Field(default={})
    """Keyword arguments for making the environment, or the problems of `reasoning_gym:NAME`."""
    max_turns: int | None = Field(None, ge=1, le=10_000)
    """The most turns of the model's in an episode; by default 10, or 100 in GEM's and TextArena's games."""
    max_episode_tokens: int | None = Field(None, ge=2)
    """The most tokens in an episode, with its prompt and all results; by default the model's context."""
    max_result_chars: int = Field(4000, ge=1, le=10**7)
    """A longer result of a tool loses its middle, and says so."""
    no_answer_reward: float | None = Field(None, ge=-1e6, le=1e6)
    """The reward of an episode that meets a limit before its end, or calls no tool of a TRL class."""
    tool_seconds: float = Field(60.0, gt=0, le=1e6)
    """The deadline of one call of a tool or an environment."""
    tool_workers: int = Field(64, ge=1, le=1024)
    """How many episodes may be in a tool or an environment at once."""

    @field_validator("tools", mode="before")
    @classmethod
    def _one_tool_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) or callable(value) else value

    @field_validator("environment")
    @classmethod
    def _can_be_made(cls, value: Any) -> Any:
        if isinstance(value, int | float | list) or (isinstance(value, str) and value and ":" not in value):
            raise ValueError(f'give "file.py:Name", "gem:ID" or "textarena:ID", not {value!r:.60}')
        return None if value in ("", {}) else value
