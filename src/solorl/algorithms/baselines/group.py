"""The mean reward of a prompt's rollouts: GRPO's baseline, or RLOO's with `leave_one_out`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from solorl.algorithms.baselines.base import Baseline, BaselineSettings, Prediction, mean_of_others, rewards_of
from solorl.records import Rollout


class GroupSettings(BaselineSettings):
    type: Any = "group"
    leave_one_out: bool = False
    """Leave a rollout's own reward out of its group's mean."""
    std_scaling: bool = False
    """Divide advantages by the group's sample standard deviation."""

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
                scales[members] = own.std(ddof=1) + 1e-8 if self.settings.std_scaling else 1.0
        return Prediction(values, scales, {"uniform_group_share": float(np.mean(uniform))})
