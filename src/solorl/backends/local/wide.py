"""Float32 copies of weights that train in 16 bits, where a step is mostly smaller than the gap between two values."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class WideWeights:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._pairs = [(weight, weight.detach().float()) for weight in weights if weight.dtype == torch.bfloat16]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """In the block the weights and their gradients are float32. After it they are rounded, and have no gradient."""
        narrow = [weight.data for weight, _ in self._pairs]
        for weight, wide in self._pairs:
            gradient, weight.grad = weight.grad, None
            weight.data = wide
            weight.grad = None if gradient is None else gradient.float()
        try:
            yield
        finally:
            for (weight, wide), own in zip(self._pairs, narrow, strict=True):
                weight.grad = None
                weight.data = own.copy_(wide)
