"""The reward keys of a recipe's [task] table."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, field_serializer, field_validator

from solorl import plugins
from solorl.settings import Settings

_LARGEST_WEIGHT = 10**6


class RewardOptions(Settings):
    rewards: list[str | Callable[..., Any]] = Field(default=["math"], min_length=1, max_length=1000)
    """What earns reward: math, think, exact, choice, regex, first_integer, or your own "file.py:function"."""
    reward_weights: dict[str, Annotated[float, Field(ge=-_LARGEST_WEIGHT, le=_LARGEST_WEIGHT)]] = Field(default={})
    """Weights by term name. A term weighs 1 unless it is named here, and 0 switches it off."""
    reward_regex: str | None = None
    """The pattern of the regex term. Its first group must equal the reference; without one, a match is enough."""
    eval_reward: str | None = None
    """The term that decides correctness in evaluation; by default the first built-in that judges, else the reward."""
    reward_seconds: float | None = Field(None, gt=0)
    """The deadline of one call of your own function; by default 10 for each reply, and at least 300."""
    reward_retries: int = Field(3, ge=0, le=100)
    """How often your function is called again after it has raised or missed its deadline."""

    @field_validator("rewards", mode="before")
    @classmethod
    def _one_reward_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) or callable(value) else value

    @field_serializer("rewards", when_used="json")
    def _name_functions(self, rewards: list[Any]) -> list[str]:
        return [reward if isinstance(reward, str) else plugins.identity(reward) for reward in rewards]
