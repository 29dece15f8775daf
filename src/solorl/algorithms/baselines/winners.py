"""Trains only on the rollouts that beat their group's mean, and weighs every problem that has some alike."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from solorl.algorithms.baselines.base import Baseline, BaselineSettings, Prediction, rewards_of
from solorl.records import Rollout


class WinnersSettings(BaselineSettings):
    type: Any = "winners"

    def build(self, questions: Iterable[str]) -> Baseline:
        return Winners()


class Winners(Baseline):
    memory = 0

    def predict(self, rollouts: Sequence[Rollout]) -> Prediction:
        rewards, groups = rewards_of(rollouts), np.array([rollout.group for rollout in rollouts])
        values, scales, uniform = rewards.copy(), np.ones(len(rewards)), []
        for group in np.unique(groups):
            own = rewards[members := groups == group]
            uniform.append(own.min() == own.max())
            if not uniform[-1] and (leads := (own - own.mean()).clip(0).sum()):
                # They sum to the range of the rewards, so a group that differs only in a small term counts for little.
                values[members], scales[members] = own.mean(), leads / np.ptp(own)
        diagnostics = {"uniform_group_share": float(np.mean(uniform))}
        return Prediction(values, scales, diagnostics, weights=(rewards > values).astype(float))
