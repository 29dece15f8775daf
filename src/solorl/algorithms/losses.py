"""The [loss] table of a recipe, and each loss in float64: the reference that backends are held to."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from solorl import plugins
from solorl.records import Datum, Loss
from solorl.settings import Settings

BOUNDS = {"importance_sampling": (0.0, 0.0), "ppo": (0.8, 1.2), "cispo": (0.0, 4.0), "gspo": (1 - 3e-4, 1 + 4e-4)}


class LossSettings(Settings):
    type: str = "importance_sampling"
    """`importance_sampling`, `ppo`, `cispo`, `gspo`, or your own function as `file.py:name`."""
    clip_low: float | None = Field(None, ge=0, le=1)
    """The lower bound on the ratio: by default 0.8 for `ppo`, 0 for `cispo` and 0.9997 for `gspo`."""
    clip_high: float | None = Field(None, ge=1)
    """The upper bound on the ratio: by default 1.2 for `ppo`, 4 for `cispo` and 1.0004 for `gspo`."""
    normalization: Literal["token_sum", "token_mean", "rollout_mean"] = "token_sum"
    """`token_sum`, `token_mean` over the step's tokens, or `rollout_mean`: within each rollout, then over them."""
    updates_per_batch: int = Field(1, ge=1)
    """Optimizer steps on each batch. Clipping acts only from the second."""
    kl_penalty: float = Field(0.0, ge=0)
    """The weight of a per-token KL penalty toward the starting model."""
    mask_truncated: bool = False
    """Do not train on rollouts that reached `max_tokens`. Their rewards still count in baselines."""

    @model_validator(mode="after")
    def _known(self) -> Self:
        plugins.check_type(self.type, BOUNDS)
        if self.type not in ("ppo", "cispo", "gspo") and (self.clip_low, self.clip_high) != (None, None):
            raise ValueError(f'{self.type} does not clip. Remove clip_low and clip_high, or set loss.type = "ppo"')
        return self

    @property
    def spec(self) -> Loss:
        low, high = BOUNDS.get(self.type, (0.0, 0.0))
        return Loss(self.type, low if self.clip_low is None else self.clip_low, self.clip_high or high)


def ratios(loss: Loss, datum: Datum, logprobs: np.ndarray) -> np.ndarray:
    """Each token's probability under the learner over that under the sampler; for `gspo`, their geometric mean."""
    mask = np.array(datum.action_mask, np.float64)
    log_ratios = (logprobs - datum.sampler_logprobs) * mask
    return np.exp(np.full(len(mask), log_ratios.sum() / max(mask.sum(), 1)) if loss.type == "gspo" else log_ratios)


def clipped(loss: Loss, datum: Datum, logprobs: np.ndarray) -> np.ndarray:
    """The tokens on which the clip changes the gradient."""
    ratio, advantages = ratios(loss, datum, logprobs), np.array(datum.advantages)
    if loss.type == "cispo":
        return ((ratio < loss.low) | (ratio > loss.high)) & (advantages != 0)
    if loss.type in ("ppo", "gspo"):
        return ((ratio < loss.low) & (advantages < 0)) | ((ratio > loss.high) & (advantages > 0))
    return np.zeros(len(ratio), bool)


def reference_loss(loss: Loss, datum: Datum, logprobs: np.ndarray) -> tuple[float, np.ndarray]:
    """A datum's loss and its gradient with respect to `logprobs`, derived by hand."""
    ratio, advantages = ratios(loss, datum, logprobs), np.array(datum.advantages)
    if loss.type == "cross_entropy":
        return float(-advantages @ logprobs), -advantages
    cut = clipped(loss, datum, logprobs)
    terms = -np.where(cut, ratio.clip(loss.low, loss.high), ratio) * advantages
    if loss.type == "cispo":
        return float(terms @ logprobs), terms
    return float(terms.sum()), np.where(cut, 0.0, terms)
