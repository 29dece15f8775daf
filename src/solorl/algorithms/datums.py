"""From rewards and baselines to the per-token numbers that a backend trains on."""

from collections.abc import Sequence

import numpy as np

from solorl import plugins
from solorl.algorithms.baselines.base import Baseline, Prediction, mean_of_others, rewards_of
from solorl.algorithms.losses import LossSettings
from solorl.errors import RunError
from solorl.records import Datum, Rollout

_ROUNDING = 1e-12


def graded(rollouts: Sequence[Rollout]) -> list[Rollout]:
    return [rollout for rollout in rollouts if rollout.score.reward is not None]


def compute_advantages(
    baseline: Baseline, rollouts: Sequence[Rollout]
) -> tuple[list[np.ndarray], dict[str, float | None]]:
    """Each token's advantage, and the baseline's diagnostics. A rollout without a reward has advantage 0."""
    scored = graded(rollouts)
    if not scored:
        return [np.zeros(len(rollout.sampled_ids)) for rollout in rollouts], {"advantage_variance_ratio": None}
    given = baseline.predict(scored)
    prediction = given if isinstance(given, Prediction) else Prediction(given)
    values, rewards = _checked(baseline, prediction, scored), rewards_of(scored)
    scales = np.ones(len(scored)) if prediction.scales is None else np.asarray(prediction.scales, np.float64)
    if scales.shape != rewards.shape or not (scales > 0).all():
        raise RunError(
            f"The baseline {plugins.name_of(baseline)} must give each rollout a scale above 0, or give none."
        )
    weights = np.ones(len(scored)) if prediction.weights is None else np.asarray(prediction.weights, np.float64)
    if weights.shape != rewards.shape or not (np.isfinite(weights) & (weights >= 0)).all():
        raise RunError(
            f"The baseline {plugins.name_of(baseline)} must give each rollout a weight of 0 or more, or give none."
        )
    # Adam takes a full step along any gradient, so what is only a baseline's rounding error must be exactly 0.
    residuals = [np.where(abs(r - b) > _ROUNDING * abs(r), r - b, 0.0) for r, b in zip(rewards, values, strict=True)]
    each = (residual / scale * weight for residual, scale, weight in zip(residuals, scales, weights, strict=True))
    advantages = [np.zeros(len(r.sampled_ids)) + (0 if r.score.reward is None else next(each)) for r in rollouts]
    diagnostics = _diagnose(rewards, _of_actions(values, scored), _of_actions(residuals, scored))
    return advantages, diagnostics | prediction.diagnostics


def _of_actions(rows: list[np.ndarray], rollouts: Sequence[Rollout]) -> list[np.ndarray]:
    """Without the tokens that the policy did not choose."""
    return [row[np.array(r.action_mask, bool)] if row.ndim else row for row, r in zip(rows, rollouts, strict=True)]


def _checked(baseline: Baseline, prediction: Prediction, rollouts: Sequence[Rollout]) -> list[np.ndarray]:
    name = plugins.name_of(baseline)
    try:
        values = [np.asarray(value, np.float64) for value in prediction.values]
    except (TypeError, ValueError) as error:
        raise RunError(f"The baseline {name} must return a number for each rollout ({error}).") from None
    if len(values) != len(rollouts):
        raise RunError(f"The baseline {name} gave {len(values)} values for {len(rollouts)} rollouts. Give one each.")
    for value, rollout in zip(values, rollouts, strict=True):
        if value.shape not in ((), (len(rollout.sampled_ids),)) or not np.isfinite(value).all():
            raise RunError(
                f"The baseline {name} gave {value.tolist()} for problem {rollout.problem_id}. "
                f"Give a finite number, or one for each of its {len(rollout.sampled_ids)} tokens."
            )
    return values


def _diagnose(rewards: np.ndarray, values: list[np.ndarray], residuals: list[np.ndarray]) -> dict[str, float | None]:
    """Sums run over tokens for a baseline per token, and over rollouts for any other."""
    counts, plain = [value.size for value in values], mean_of_others(rewards)
    flat_values, flat_residuals = np.hstack(values), np.hstack(residuals)
    control = float(counts @ (rewards - plain) ** 2) if rewards.min() < rewards.max() else 0.0
    variance = float(flat_residuals @ flat_residuals)
    return {
        "advantage_variance_ratio": variance / control if control else None if variance else 1.0,
        "distance_from_batch_mean": float(abs(flat_values - np.repeat(plain, counts)).mean()),
        "advantage_mean": float(flat_residuals.mean()),
        "nonzero_advantage_share": float((abs(flat_residuals) > 1e-6).mean()),
    }


def make_datums(
    rollouts: Sequence[Rollout],
    advantages: Sequence[np.ndarray],
    settings: LossSettings,
    initial_logprobs: Sequence[Sequence[float]] | None = None,
) -> list[Datum]:
    """Fold masks, weights, the KL penalty and the normalisation into the advantages, so that a loss is a plain sum."""
    masks = [
        np.array(rollout.action_mask) * (not settings.mask_truncated or rollout.stop_reason == "stop")
        for rollout in rollouts
    ]
    tokens, trained = sum(mask.sum() for mask in masks), sum(mask.any() for mask in masks)
    datums = []
    for index, (rollout, values, mask) in enumerate(zip(rollouts, advantages, masks, strict=True)):
        if initial_logprobs is not None and rollout.score.reward is not None:
            # The gradient of a token's KL divergence is the policy gradient with its log-ratio as the reward.
            values = values - settings.kl_penalty * np.subtract(rollout.sampler_logprobs, initial_logprobs[index])
        divisor = {"token_sum": 1, "token_mean": tokens, "rollout_mean": mask.sum() * trained}[settings.normalization]
        datums.append(Datum.of(rollout, (values * mask * rollout.weight / max(divisor, 1)).tolist()))
    return datums
