"""Matrix products, by `products.c`."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from solorl.engine.kernels import products
from solorl.engine.kernels.native.library import address, library
from solorl.engine.kernels.native.panels import Factor, Panels, multiply, narrowed
from solorl.engine.kernels.native.weights import PackedWeight


class _Member(ctypes.Structure):
    _fields_ = (
        ("weight", Factor),
        ("up", Factor),
        ("bias", ctypes.c_void_p),
        ("column", ctypes.c_int64),
        ("low", ctypes.c_int64),
    )


class _Linear(ctypes.Structure):
    _fields_ = (("width", ctypes.c_int64), ("count", ctypes.c_int64), ("members", ctypes.c_void_p), ("down", Factor))


class PackedLinear:
    """The twin of `products.PackedLinear`. It copies only the weights that the model does not hold packed."""

    def __init__(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor] | None, frozen: bool, rounds: bool = False
    ) -> None:
        self._rounds = rounds
        self._weights = [
            weight.panels if isinstance(weight, PackedWeight) else Panels(narrowed(weight) if frozen else weight)
            for weight in weights
        ]
        self._biases = [bias.detach().contiguous() for bias in biases or ()]
        *columns, self.width = accumulate((weight.shape[0] for weight in weights), initial=0)
        self.depth = weights[0].shape[1]
        self._members = (_Member * len(weights))()
        for member, weight, column in zip(self._members, self._weights, columns, strict=True):
            member.weight, member.column = weight.transposed.rounding(rounds), column
        for member, bias in zip(self._members, self._biases, strict=False):
            member.bias = address(bias)
        self._linear = _Linear(self.width, len(weights), ctypes.addressof(self._members))
        self.address = ctypes.addressof(self._linear)

    @property
    def lows(self) -> int:
        """The sum of the members' ranks."""
        return self._linear.down.columns

    def adapt(self, downs: Sequence[Tensor], ups: Sequence[Tensor]) -> None:
        kind = torch.bfloat16 if self._rounds else torch.float32
        self._down = Panels(torch.cat(list(downs)).to(kind)) if downs else None
        self._ups = [Panels(up.to(kind)) for up in ups]
        self._linear.down = self._down.transposed.rounding(self._rounds) if self._down else Factor()
        for member, up, low in zip(self._members, self._ups, accumulate(map(len, downs), initial=0), strict=False):
            member.up, member.low = up.transposed.rounding(self._rounds), low

    def __call__(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        if inputs.shape[-1] != self.depth:
            raise ValueError(f"a layer of {self.depth} inputs was given {inputs.shape[-1]}")
        inputs, rows = inputs.contiguous(), inputs.numel() // self.depth
        out = inputs.new_empty(*inputs.shape[:-1], self.width) if out is None else out
        assert out.numel() == rows * self.width and out.is_contiguous()
        lowered = inputs.new_empty(rows, self.lows)
        library().project(torch.get_num_threads(), self.address, rows, *map(address, (inputs, lowered, out)))
        return out


def pack_head(weight: Tensor, bias: Tensor | None, rounds: bool = False) -> products.HeadProduct:
    """A head is large, so one that the model does not hold packed is read as it lies."""
    if not isinstance(weight, PackedWeight):
        return products.pack_head(weight, bias)
    return PackedLinear([weight], None if bias is None else [bias], True, rounds)


def matmul(left: Tensor, right: Tensor, onto: Tensor | None = None, rounds: bool = False) -> Tensor:
    """The twin of `products.matmul`."""
    if isinstance(right, PackedWeight):
        return multiply(left, right.panels.upright.rounding(rounds), onto)
    if right.stride(1) != 1 or not len(right):
        return products.matmul(left, right, onto)
    return multiply(left, Factor.in_rows(right).rounding(rounds), onto)
