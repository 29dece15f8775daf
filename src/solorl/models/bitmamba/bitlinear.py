"""A linear layer with 8-bit inputs and ternary weights."""

from typing import Any

import torch
from torch import Tensor, nn

from .precision import widened


class _StraightThrough(torch.autograd.Function):
    """Gives `rounded`, with the gradient of `exact`."""

    @staticmethod
    def forward(ctx: Any, exact: Tensor, rounded: Tensor) -> Tensor:
        return rounded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None


class BitLinear(nn.Linear):
    """The weight is stored unquantised. Its scale is not multiplied back, so outputs grow with the fan-in."""

    kept: Tensor | None = None
    """The ternary weight while a sequence is decoded: making it costs more than multiplying by it."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def ternary(self) -> Tensor:
        sizes = self.weight.detach().float().abs()
        large = sizes.ge_(sizes.mean().clamp(min=1e-5) / 2)
        return self.weight.detach().sign().mul_(large)

    def forward(self, input: Tensor) -> Tensor:
        normed = nn.functional.layer_norm(widened(input), input.shape[-1:], eps=1e-5)
        scale = 127 / normed.detach().abs().amax(-1, keepdim=True).clamp(min=1e-5)
        levels = normed * scale
        levels = _StraightThrough.apply(levels, levels.detach().round().clamp(-128, 127))
        weight = self.kept
        if weight is None or torch.is_grad_enabled():
            weight = _StraightThrough.apply(self.weight, self.ternary())
        # Scaling back comes last: sums of small integers are exact in float32, in any order and so in any batch.
        sums = nn.functional.linear(levels.to(weight.dtype), weight)
        return (sums / scale.to(torch.promote_types(sums.dtype, torch.float32))).to(sums.dtype)
