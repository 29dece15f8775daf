"""Everything between two BitLinear layers is computed in float64.

In float32, decoding and the chunked scan differ in their last bits. That tips some 8-bit roundings the other way, each
of which tips more in the next layer, until the sampler and the learner of a deep model are different policies.
"""

import torch
from torch import Tensor, nn


def widened(values: Tensor) -> Tensor:
    return values.float() if values.is_mps else values.double()  # Apple's GPUs have no float64


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, hidden: Tensor) -> Tensor:
        normed = nn.functional.rms_norm(widened(hidden), self.weight.shape, widened(self.weight), eps=1e-6)
        return normed.to(self.weight.dtype)
