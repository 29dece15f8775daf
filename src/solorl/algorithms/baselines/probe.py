"""A rollout's expected reward, read from the policy's own hidden states by leave-one-out ridge regression.

The value for a token sees the states and the probabilities before that token, and the other rollouts' rewards.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from pydantic import Field

from solorl.algorithms.baselines.base import Baseline, BaselineSettings, Prediction, rewards_of
from solorl.records import Rollout

_TOKEN_POSITIONS = (0, 1, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256, 512, 1024)
_STRENGTHS = 2.0 ** np.arange(-7, 5)
"""Candidates for the variance that the features explain, as a multiple of the variance that nothing does."""
_USUAL_STRENGTH, _USUAL_OCTAVES = 2.0, 2
_FEWEST, _FEWEST_TO_CHOOSE, _MOST_TO_CHOOSE = 8, 32, 256
_PROBABILITY_WEIGHT, _DRIFT_WEIGHT, _DRIFT_STEPS = 0.05, 0.1, 4


class ProbeSettings(BaselineSettings):
    type: Any = "probe"
    per_token: bool = True
    """Fit the states before sampled tokens too, and not only the one at the end of the prompt."""
    window: int = Field(512, ge=2)
    """How many of the latest rollouts are fitted. It always holds the whole current step."""

    def build(self, questions: Iterable[str]) -> Baseline:
        return Probe(self)


class Probe(Baseline):
    def __init__(self, settings: ProbeSettings) -> None:
        self.memory = self._window = settings.window
        self.state_positions = _TOKEN_POSITIONS if settings.per_token else (0,)
        self._past: deque[Rollout] = deque(maxlen=settings.window)

    def predict(self, rollouts: Sequence[Rollout]) -> Prediction:
        window = [*self._past, *rollouts][-max(self._window, len(rollouts)) :]
        first = len(window) - len(rollouts)
        rewards, steps = rewards_of(window), np.array([rollout.step for rollout in window])
        # A lone rollout is its own baseline, so that it moves nothing.
        values = [np.full(len(rollout.sampled_ids), rollout.reward) for rollout in rollouts]
        strengths = []
        for position, members, similarity in _similarities(window, self.state_positions):
            earlier = int(np.searchsorted(members, first))
            if earlier == len(members):
                break
            # From earlier steps alone: a setting that saw a rollout's reward would bias its gradient.
            known = slice(max(0, earlier - _MOST_TO_CHOOSE), earlier)
            past = members[known]
            strengths.append(_likeliest_strength(similarity[known, known], rewards[past], steps[past]))
            drift = np.exp(-abs(steps[members] - steps[members, None]) / _DRIFT_STEPS)
            estimates = leave_one_out(strengths[-1] * similarity + _DRIFT_WEIGHT * drift, rewards[members])
            for member, estimate in zip(members[earlier:], estimates[earlier:], strict=True):
                values[member - first][position:] = estimate
        per_token = len(self.state_positions) > 1
        diagnostics = {"probe_strength": float(np.median(strengths))} if strengths else {}
        return Prediction(values if per_token else [value[0] for value in values], diagnostics=diagnostics)

    def observe(self, rollouts: Sequence[Rollout]) -> None:
        self._past.extend(rollouts)


def _similarities(window: list[Rollout], positions: Sequence[int]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each position: the rollouts that reach it, and their mean similarity over the positions so far."""
    members, total = np.arange(len(window)), np.zeros((len(window), len(window)))
    for index, position in enumerate(positions):
        reaching = np.array([len(window[member].features.states) > index for member in members])
        members, total = members[reaching], total[np.ix_(reaching, reaching)]
        if len(members) < (_FEWEST if index else 2):
            return
        total += _correlation(np.array([window[member].features.state(index) for member in members]))
        if index:
            since = slice(positions[index - 1], position)
            logprobs = np.array([window[member].sampler_logprobs[since] for member in members])
            total += _PROBABILITY_WEIGHT * _correlation(np.exp(logprobs.mean(1, keepdims=True)))
        yield position, members, total / (index + 1)


def _correlation(features: np.ndarray) -> np.ndarray:
    """features: [rollouts, width] -> [rollouts, rollouts]: the mean product of standardised features."""
    standard = (features - features.mean(0)) / (features.std(0) + 1e-6)
    return standard @ standard.T / features.shape[1]


def _likeliest_strength(similarity: np.ndarray, rewards: np.ndarray, steps: np.ndarray) -> float:
    """The strength under which a Gaussian process best explains the rewards within each step, at any reward scale."""
    if len(rewards) < _FEWEST_TO_CHOOSE or rewards.min() == rewards.max():
        return _USUAL_STRENGTH
    # Steps of a few rollouts share a mean, since taking out each one's own would leave nothing.
    blocks = steps // -(-_FEWEST * len(np.unique(steps)) // len(steps))
    same = blocks == blocks[:, None]
    centring = np.eye(len(steps)) - same / same.sum(1)
    sizes, directions = np.linalg.eigh(centring @ similarity @ centring)
    parts = directions.T @ centring @ ((rewards - rewards.min()) / np.ptp(rewards))
    variances = 1 + _STRENGTHS[:, None] * sizes.clip(0)
    costs = centring.trace() * np.log((parts**2 / variances).sum(1) + 1e-12) + np.log(variances).sum(1)
    prior = (np.log2(_STRENGTHS / _USUAL_STRENGTH) / _USUAL_OCTAVES) ** 2
    return float(_STRENGTHS[(costs + prior).argmin()])


def leave_one_out(kernel: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Each reward as predicted from the others, with a ridge of 1 and a free intercept, and kept within their range."""
    inverse = np.linalg.inv(kernel + np.eye(len(kernel)))
    sums = inverse.sum(1)
    inverse -= np.outer(sums, sums / sums.sum())
    weights = -inverse / inverse.diagonal()[:, None]
    np.fill_diagonal(weights, 0)
    ordered = np.sort(rewards)
    lowest = np.where(rewards == ordered[0], ordered[1], ordered[0])
    highest = np.where(rewards == ordered[-1], ordered[-2], ordered[-1])
    return np.clip(weights @ rewards, lowest, highest)
