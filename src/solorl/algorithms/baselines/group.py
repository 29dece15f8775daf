"""The mean reward of a prompt's rollouts: GRPO's baseline, RLOO's with `leave_one_out`, MaxRL's with `mean_scaling`."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from solorl.algorithms.baselines.base import Baseline, BaselineSettings, Prediction, mean_of_others, rewards_of
from solorl.records import Rollout


class GroupSettings(BaselineSettings):
    type: Any = "group"
    leave_one_out: bool = False
    """Leave a rollout's own reward out of its group's mean."""
    std_scaling: bool = False
    """Divide advantages by the group's sample standard deviation."""
    mean_scaling: bool = False
    """Divide advantages by the group's mean reward, which weighs hard problems up."""

    @model_validator(mode="after")
    def _one_divisor(self) -> Self:
        if self.std_scaling and self.mean_scaling:
            raise ValueError("std_scaling and mean_scaling each choose the divisor of advantages. Set one to false")
        return self

    def build(self, questions: Iterable[str]) -> Baseline:
        return GroupMean(self)


class GroupMean(Baseline):
    memory = 0

    def __init__(self, settings: GroupSettings) -> None:
        self.settings = settings

    def predict(self, rollouts: Sequence[Rollout]) -> Prediction:
        rewards, groups = rewards_of(rollouts), np.array([rollout.group for rollout in rollouts])
        values, scales, uniform = rewards.copy(), np.ones(len(rewards)), []
        for group in np.unique(groups):
            members = groups == group
            own = rewards[members]
            uniform.append(own.min() == own.max())
            # A mean of equal rewards can be off by a rounding error, which scaling would blow up.
            if not uniform[-1]:
                values[members] = mean_of_others(own) if self.settings.leave_one_out else own.mean()
                scales[members] = self._scale(own)
        return Prediction(values, scales, {"uniform_group_share": float(np.mean(uniform))})

    def _scale(self, rewards: np.ndarray) -> float:
        if self.settings.std_scaling:
            return rewards.std(ddof=1) + 1e-8
        if self.settings.mean_scaling:
            # Penalties can bring the mean to 0 or below. The floor is the mean of a group with one success.
            return max(rewards.mean(), 1 / len(rewards)) if rewards.min() < 0 else rewards.mean()
        return 1.0
