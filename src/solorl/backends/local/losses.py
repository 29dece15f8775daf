"""The losses, on one datum's log-probabilities. `solorl.algorithms.losses` holds their float64 twins."""

import torch
from torch import Tensor

from solorl import plugins
from solorl.errors import RunError
from solorl.records import Datum, Loss


def datum_loss(loss: Loss, datum: Datum, logprobs: Tensor) -> Tensor:
    """logprobs: [sampled tokens] -> the sum of the loss over them."""
    mask, sampler_logprobs, advantages = logprobs.new_tensor(
        [datum.action_mask, datum.sampler_logprobs, datum.advantages]
    )
    if plugins.is_reference(loss.type):
        return (_own_terms(loss.type, logprobs, sampler_logprobs, advantages) * mask).sum()
    if loss.type == "cross_entropy":
        return -(logprobs * advantages).sum()
    log_ratio = (logprobs - sampler_logprobs) * mask
    if loss.type == "gspo":
        # The rollout's ratio with each token's own gradient (GSPO-token). Where a rollout has one advantage this is
        # plain GSPO. Where it has many, plain GSPO would apply a later token's baseline to the earlier tokens.
        log_ratio = (log_ratio.sum() / mask.sum().clamp(min=1) - log_ratio).detach() + log_ratio
    ratio = log_ratio.exp()
    if loss.type == "importance_sampling":
        return -(ratio * advantages).sum()
    clipped = ratio.clamp(loss.low, loss.high)
    if loss.type == "cispo":
        return -(clipped.detach() * advantages * logprobs).sum()
    return -torch.minimum(ratio * advantages, clipped * advantages).sum()


def _own_terms(reference: str, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> Tensor:
    terms = plugins.load(reference)(logprobs, sampler_logprobs, advantages)
    if not isinstance(terms, Tensor) or terms.shape != logprobs.shape or terms.requires_grad < logprobs.requires_grad:
        raise RunError(
            f"The loss {reference} must return a tensor with one value for each token, computed from its first "
            "argument. Do not sum or detach it; loss.normalization sets the weights of the sum."
        )
    return terms
