"""The mean of the step's other rewards: the control that every kernel has to beat."""

from collections.abc import Iterable, Sequence
from typing import Any

from solorl.algorithms.baselines.base import Baseline, BaselineSettings, Prediction, mean_of_others, rewards_of
from solorl.records import Rollout


class BatchMeanSettings(BaselineSettings):
    type: Any = "batch_mean"

    def build(self, questions: Iterable[str]) -> Baseline:
        return BatchMean()


class BatchMean(Baseline):
    memory = 0

    def predict(self, rollouts: Sequence[Rollout]) -> Prediction:
        return Prediction(mean_of_others(rewards_of(rollouts)))
