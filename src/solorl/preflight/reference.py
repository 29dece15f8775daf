"""Advantages worked out again in plain Python floats, one rollout at a time, with none of the baselines' code."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from solorl.algorithms.baselines import Prediction
from solorl.records import Rollout
from solorl.training.setup import Setup

Estimate = tuple[Any, float]
"""A rollout's baseline, as a number or one for each token, and the scale that divides its advantages."""


def reference_advantages(setup: Setup, rollouts: Sequence[Rollout]) -> list[list[float]]:
    """For a run's first step, without the KL penalty."""
    loss, graded = setup.recipe.loss, [rollout for rollout in rollouts if rollout.score.reward is not None]
    estimates = dict(zip(map(id, graded), _estimates(setup, graded), strict=True))
    counted = {id(r): sum(r.action_mask) for r in rollouts if r.stop_reason == "stop" or not loss.mask_truncated}
    rows = []
    for rollout in rollouts:
        length = len(rollout.sampled_ids)
        if id(rollout) not in estimates or id(rollout) not in counted:
            rows.append([0.0] * length)
            continue
        (value, scale), own = estimates[id(rollout)], counted[id(rollout)]
        divisors = {
            "token_sum": 1,
            "token_mean": sum(counted.values()),
            "rollout_mean": own * len(counted),
        }
        reward, scale = rollout.reward, scale * divisors[loss.normalization]
        values = np.broadcast_to(value, length).tolist()
        row = [0.0 if math.isclose(reward, each, rel_tol=1e-12) else (reward - each) / scale for each in values]
        rows.append([each * chosen * rollout.weight for each, chosen in zip(row, rollout.action_mask, strict=True)])
    return rows


def _estimates(setup: Setup, rollouts: Sequence[Rollout]) -> list[Estimate]:
    settings: Any = setup.recipe.baseline
    pairs = [(own, [other for other in rollouts if other is not own]) for own in rollouts]
    if len(rollouts) < 2 or settings.type not in ("batch_mean", "group", "kernel", "tfidf"):
        return _predicted_again(setup, rollouts) if rollouts else []
    if settings.type == "group":
        return [_group(own, others, settings) for own, others in pairs]
    if settings.type == "kernel":
        return [(_kernel(own, others, settings), 1.0) for own, others in pairs]
    if settings.type == "tfidf":
        vectors = _tfidf_vectors(setup.task.questions(), [rollout.question for rollout in rollouts])
        return [(_tfidf(own, others, vectors, settings.tau), 1.0) for own, others in pairs]
    return [(statistics.fmean(other.reward for other in others), 1.0) for _, others in pairs]


def _predicted_again(setup: Setup, rollouts: Sequence[Rollout]) -> list[Estimate]:
    """A baseline with no twin here is asked twice more, which shows if `predict` is random or changes it."""
    baseline = setup.new_baseline()
    baseline.predict(rollouts)
    given = baseline.predict(rollouts)
    prediction = given if isinstance(given, Prediction) else Prediction(given)
    scales = [1.0] * len(rollouts) if prediction.scales is None else prediction.scales
    weights = [1.0] * len(rollouts) if prediction.weights is None else prediction.weights
    divisors = [float(scale / weight) if weight else math.inf for scale, weight in zip(scales, weights, strict=True)]
    return list(zip(prediction.values, divisors, strict=True))


def _group(own: Rollout, others: Sequence[Rollout], settings: Any) -> Estimate:
    siblings = [other.reward for other in others if other.group == own.group]
    if all(reward == own.reward for reward in siblings):
        return own.reward, 1.0
    rewards = [own.reward, *siblings]
    mean = statistics.fmean(siblings if settings.leave_one_out else rewards)
    if settings.mean_scaling:
        total = math.fsum(rewards)
        return mean, (1.0 if total < 1 and any(reward < 0 for reward in rewards) else total) / len(rewards)
    return mean, statistics.stdev(rewards) + 1e-8 if settings.std_scaling else 1.0


def _kernel(own: Rollout, others: Sequence[Rollout], settings: Any) -> float:
    columns = []
    for feature in (lambda r: math.log(len(r.prompt_ids)), lambda r: r.features.prompt_logprob or 0.0):
        mine, *theirs = values = [feature(rollout) for rollout in (own, *others)]
        mean = math.fsum(values) / len(values)
        spread = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / len(values))
        spread = spread if spread > 1e-9 * max(1, abs(mean)) else 1.0
        columns.append([(mine - value) / spread / settings.bandwidth for value in theirs])
    weights = [math.exp(-(x * x + y * y) / 2) for x, y in zip(*columns, strict=True)]
    rewards, squares = [other.reward for other in others], sum(weight * weight for weight in weights)
    value = statistics.fmean(rewards, weights if sum(weights) >= 1e-3 else None)
    if not settings.shrinkage:
        return value
    neighbors = sum(weights) ** 2 / squares if squares else 0.0
    return statistics.fmean([value, statistics.fmean(rewards)], [neighbors, settings.shrinkage])


def _tfidf_vectors(fitted: Iterable[str], questions: Sequence[str]) -> dict[str, dict[str, float]]:
    documents = [set(re.findall(r"\w+", question.lower())) for question in fitted]
    containing, vectors = Counter(word for document in documents for word in document), {}
    for question in questions:
        counts = Counter(word for word in re.findall(r"\w+", question.lower()) if word in containing)
        raw = {word: n * (math.log((1 + len(documents)) / (1 + containing[word])) + 1) for word, n in counts.items()}
        length = math.hypot(*raw.values())
        vectors[question] = {word: value / length for word, value in raw.items()}
    return vectors


def _tfidf(own: Rollout, others: Sequence[Rollout], vectors: dict[str, dict[str, float]], tau: float) -> float:
    mine = vectors[own.question]
    cosines = [sum(value * vectors[other.question].get(word, 0.0) for word, value in mine.items()) for other in others]
    nearest = max(cosines)
    return statistics.fmean([other.reward for other in others], [math.exp((each - nearest) / tau) for each in cosines])
