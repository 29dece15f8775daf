"""A prompt's expected reward, borrowed from similar prompts by Nadaraya-Watson kernel regression."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from pydantic import Field

from solorl.algorithms.baselines.base import (
    Baseline,
    BaselineSettings,
    Prediction,
    effective_neighbors,
    mean_of_others,
    neighbor_diagnostics,
)
from solorl.errors import InputError
from solorl.records import Rollout

_LEAST_WEIGHT = 1e-3
_CONSTANT_SPREAD = 1e-9


class KernelSettings(BaselineSettings):
    type: Any = "kernel"
    bandwidth: float = Field(1.0, gt=0)
    """The width of the Gaussian kernel, in standard deviations of the features."""
    window: int = Field(256, ge=2)
    """How many of the latest rollouts are neighbours. It always holds the whole current step."""
    correct_drift: bool = False
    """Shift each older reward by how far the mean reward has moved since its step."""
    shrinkage: float = Field(0.0, ge=0)
    """Pull the baseline toward the batch mean, with the weight of this many neighbours."""

    def build(self, questions: Iterable[str]) -> Baseline:
        return Kernel(self)


def kernel_baseline(features: Any, rewards: Any, current: int, bandwidth: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """The baselines and effective neighbours of the last `current` rows, each predicted from all the other rows.

    features: [rows, features], standardised here. rewards: [rows].
    """
    try:
        features, rewards = np.asarray(features, np.float64), np.asarray(rewards, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"features must be a table of numbers, and rewards a list of them ({error}).") from None
    features = features[:, None] if features.ndim == 1 else features
    if features.ndim != 2 or rewards.shape != features.shape[:1]:
        raise InputError(f"features {features.shape} and rewards {rewards.shape} must have one row each per rollout.")
    if len(rewards) < 2:
        raise InputError("A kernel baseline needs at least two rows, since a row is no neighbour of itself.")
    if not (np.isfinite(features).all() and np.isfinite(rewards).all()):
        raise InputError("features and rewards must be finite. Leave out the rows with NaN or infinity.")
    if not isinstance(current, Integral) or not 1 <= current <= len(rewards):
        raise InputError(f"current is {current!r}. Give the number of last rows to predict, 1 to {len(rewards)}.")
    if not isinstance(bandwidth, Real) or not 0 < bandwidth < math.inf:
        raise InputError(f"bandwidth is {bandwidth!r}. Give a finite number above 0, such as 1.0.")
    shares, neighbors, _ = _neighbor_shares(features, current, bandwidth)
    return shares @ rewards, neighbors


def _neighbor_shares(features: np.ndarray, current: int, bandwidth: float) -> tuple[np.ndarray, np.ndarray, int]:
    """Each row's share [current, rows] in each baseline, the effective neighbours, and the number of fallbacks."""
    from scipy.spatial.distance import cdist

    mean, spread = features.mean(0), features.std(0)
    standard = (features - mean) / np.where(spread > _CONSTANT_SPREAD * np.maximum(1, abs(mean)), spread, 1)
    others = ~np.eye(current, len(features), len(features) - current, dtype=bool)
    with np.errstate(over="ignore"):
        weights = np.exp(-0.5 * (cdist(standard[-current:], standard) / bandwidth) ** 2) * others
    isolated = weights.sum(1, keepdims=True) < _LEAST_WEIGHT
    used = np.where(isolated, others, weights)
    return used / used.sum(1, keepdims=True), effective_neighbors(weights), int(isolated.sum())


class Kernel(Baseline):
    """Prompts are alike if they have a similar length, and are similarly likely under the policy."""

    needs_prompt_logprob = True

    def __init__(self, settings: KernelSettings) -> None:
        self.settings, self.memory = settings, settings.window
        self._past: deque[tuple[float, ...]] = deque(maxlen=settings.window)

    def predict(self, rollouts: Sequence[Rollout]) -> Prediction:
        current, settings = len(rollouts), self.settings
        window = np.array([*self._past, *_rows(rollouts)][-max(settings.window, current) :])
        rewards, step_means = window[:, 2], window[:, 3]
        if len(window) < 2:
            return Prediction(rewards, diagnostics=neighbor_diagnostics(np.zeros(1), 1))
        shares, neighbors, fallbacks = _neighbor_shares(window[:, :2], current, settings.bandwidth)
        values = shares @ rewards
        if current > 1:
            batch_mean = mean_of_others(rewards[-current:])
            if settings.correct_drift:
                values += (shares[:, :-current] * (batch_mean[:, None] - step_means[:-current])).sum(1)
            if settings.shrinkage:
                values = (neighbors * values + settings.shrinkage * batch_mean) / (neighbors + settings.shrinkage)
        return Prediction(values, diagnostics=neighbor_diagnostics(neighbors, fallbacks))

    def observe(self, rollouts: Sequence[Rollout]) -> None:
        self._past.extend(_rows(rollouts))


def _rows(rollouts: Sequence[Rollout]) -> list[tuple[float, ...]]:
    mean = math.fsum(rollout.reward for rollout in rollouts) / len(rollouts)
    return [(math.log(len(r.prompt_ids)), r.features.prompt_logprob or 0.0, r.reward, mean) for r in rollouts]
