"""The reward keys of a recipe's [task] table."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_serializer, field_validator

from solorl import plugins
from solorl.settings import Settings
from solorl.tasks.rewards.reasoning import THINK

_LARGEST_WEIGHT = 10**6


def is_builtin(entry: Any) -> bool:
    return isinstance(entry, str) and not plugins.is_reference(entry)


def term_names(entries: Sequence[Any]) -> list[list[str]]:
    """Those of each entry of `rewards`. A function whose name is taken gets a number."""
    names = [([*THINK] if entry == "think" else [entry]) if is_builtin(entry) else [] for entry in entries]
    taken = {name for each in names for name in each}
    for entry, each in zip(entries, names, strict=True):
        if not each:
            name = entry.rpartition(":")[2] if isinstance(entry, str) else plugins.name_of(entry).strip("<>")
            numbered = (f"{name}_{number}" for number in range(2, len(taken) + 2))
            each.append(next(free for free in (name, *numbered) if free not in taken))
            taken.update(each)
    return names


class RewardOptions(Settings):
    rewards: list[str | Callable[..., Any]] = Field(default=["math"], max_length=1000)
    """What earns reward: math, think, exact, choice, regex, first_integer, code, or your own "file.py:function"."""
    reward_weights: dict[str, Annotated[float, Field(ge=-_LARGEST_WEIGHT, le=_LARGEST_WEIGHT)]] = Field(default={})
    """Weights by term name, or as a list in the order of `rewards`. The default is 1, and 0 switches a term off."""
    reward_regex: str | None = None
    """The pattern of the regex term. Its first group must equal the reference; without one, a match is enough."""
    eval_reward: str | None = None
    """The term that decides correctness in evaluation; by default the first built-in that judges, else the reward."""
    reward_seconds: float | None = Field(None, gt=0)
    """The deadline of one call of your own function; by default 10 for each reply, and at least 300."""
    reward_retries: int = Field(3, ge=0, le=100)
    """How often your function is called again after it has raised or missed its deadline."""
    code_seconds: int = Field(5, ge=1, le=3600)
    """The processor time of one run of a program under the code reward. It may also wait for as long."""
    code_memory_gb: float = Field(1.0, ge=0.1, le=1024)
    """The memory of such a program."""

    @field_validator("rewards", mode="before")
    @classmethod
    def _one_reward_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) or callable(value) else value

    @field_validator("reward_weights", mode="before")
    @classmethod
    def _weights_in_order(cls, value: Any, info: ValidationInfo) -> Any:
        """As TRL has them."""
        if not isinstance(value, list | tuple) or "rewards" not in info.data:
            return value
        names = term_names(info.data["rewards"])
        if len(value) != len(names):
            raise ValueError(f"there are {len(value)} weights for {len(names)} entries of task.rewards. Give one each")
        return {name: weight for each, weight in zip(names, value, strict=True) for name in each}

    @field_serializer("rewards", when_used="json")
    def _name_functions(self, rewards: list[Any]) -> list[str]:
        return [reward if isinstance(reward, str) else plugins.identity(reward) for reward in rewards]
