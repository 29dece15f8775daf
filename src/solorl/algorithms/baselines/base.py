"""What a baseline is, and what all of them share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from solorl import plugins
from solorl.records import Rollout
from solorl.settings import OwnSettings, Settings


@dataclass(frozen=True)
class Prediction:
    """Baselines with their diagnostics. An advantage is weight * (reward - value) / scale."""

    values: Any
    """For each rollout: a number, or one for each sampled token."""
    scales: np.ndarray | None = None
    diagnostics: dict[str, float] = field(default_factory=dict)
    weights: np.ndarray | None = None
    """A rollout whose weight is 0 is left out of the update, and costs nothing there."""


class Baseline:
    """Extend this, and override `predict`.

    The gradient stays unbiased as long as a rollout's value depends neither on its own reward nor on the tokens that
    the value is subtracted from. A resumed run rebuilds a baseline by calling `observe` on its journalled steps.
    """

    memory: int | None = None
    """How many of the latest rollouts `observe` must see for that. None is all of them."""
    needs_prompt_logprob: bool = False
    """Whether to fill each rollout's `features.prompt_logprob`."""
    state_positions: tuple[int, ...] = ()
    """The sampled tokens before which each rollout's `features.state(i)` is the policy's hidden state."""

    def predict(self, rollouts: Sequence[Rollout]) -> Sequence[float] | Sequence[Sequence[float]] | Prediction:
        """A value for each of a step's rollouts, or for each of their tokens. It must change nothing."""
        raise NotImplementedError

    def observe(self, rollouts: Sequence[Rollout]) -> None:
        """Learn from a step's rollouts, after their update."""


class BaselineSettings(Settings):
    type: Any

    def build(self, questions: Iterable[str]) -> Baseline:
        """`questions` are the training questions."""
        raise NotImplementedError


class OwnBaselineSettings(BaselineSettings, OwnSettings):
    def build(self, questions: Iterable[str]) -> Baseline:
        return plugins.construct("baseline.type", self.type, self.model_extra or {}, Baseline)


def rewards_of(rollouts: Iterable[Rollout]) -> np.ndarray:
    return np.array([rollout.reward for rollout in rollouts], np.float64)


def mean_of_others(rewards: np.ndarray) -> np.ndarray:
    """A lone reward has no others. It is its own mean, so that it moves nothing."""
    if len(rewards) < 2:
        return rewards.copy()
    # Taking a reward back out of the total would leave its rounding error in its own baseline.
    before, after = np.r_[0, rewards[:-1].cumsum()], np.r_[rewards[:0:-1].cumsum()[::-1], 0]
    return (before + after) / (len(rewards) - 1)


def effective_neighbors(weights: np.ndarray) -> np.ndarray:
    """weights: [rollouts, neighbours]. As many equal weights would average as much noise away."""
    squares = (weights**2).sum(1)
    return np.divide(weights.sum(1) ** 2, squares, out=np.zeros(len(weights)), where=squares > 0)


def neighbor_diagnostics(neighbors: np.ndarray, fallbacks: int) -> dict[str, float]:
    return {
        "effective_neighbors": float(neighbors.mean()),
        "effective_neighbors_p10": float(np.percentile(neighbors, 10)),
        "fallbacks": fallbacks,
    }
