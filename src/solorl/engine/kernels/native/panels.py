"""Matrices in the layout that `products.c` reads, and products with them."""

import ctypes

import torch
from torch import Tensor

from solorl.engine.kernels.native.library import address, lanes, library

_IN_PANELS, _TRANSPOSE_IN_PANELS, _IN_ROWS = range(3)


class Factor(ctypes.Structure):
    """The right factor of a product. Whoever holds one keeps its tensor alive."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("layout", "narrow", "depth", "columns", "rounds", "step")),
    )

    def rounding(self, rounds: bool) -> "Factor":
        """The same matrix. With `rounds`, a product with it rounds both factors to bfloat16, and sums in float32."""
        return Factor(self.data, self.layout, self.narrow, self.depth, self.columns, rounds, self.step)

    @classmethod
    def in_rows(cls, matrix: Tensor) -> "Factor":
        assert matrix.stride(1) == 1
        return cls(address(matrix), _IN_ROWS, False, *matrix.shape, False, 4 * matrix.stride(0))


class Panels:
    """A copy of a weight [out, in], in its own type: bfloat16 or float32."""

    def __init__(self, weight: Tensor) -> None:
        self.shape, self.narrow = weight.shape, weight.dtype is torch.bfloat16
        (width, depth), weight = weight.shape, weight if weight.stride(1) == 1 else weight.contiguous()
        self._panel = 2 * lanes()
        self.data = weight.new_empty(-(-width // self._panel), depth, self._panel)
        step = depth * self._panel * weight.itemsize
        self.transposed = Factor(self.data.data_ptr(), _IN_PANELS, self.narrow, depth, width, False, step)
        """What a layer's inputs are multiplied by."""
        self.upright = Factor(self.data.data_ptr(), _TRANSPOSE_IN_PANELS, self.narrow, width, depth, False, step)
        """What its outputs' gradient is multiplied by."""
        source = weight.data_ptr() if self.narrow else address(weight)
        library().pack(torch.get_num_threads(), ctypes.byref(self.transposed), source, weight.stride(0))

    def rows(self, indices: Tensor) -> Tensor:
        """indices: [...] -> those rows of the weight [..., in], in float32."""
        if indices.numel() and not 0 <= int(indices.min()) <= int(indices.max()) < self.shape[0]:
            raise IndexError(f"an index is outside a weight of {self.shape[0]} rows")
        place, half = indices % self._panel, self._panel // 2
        if self.narrow:
            place = place % half * 2 + place // half
        return self.data[indices // self._panel, :, place].float()

    def dense(self) -> Tensor:
        data = self.data.unflatten(2, (-1, 2)).permute(0, 3, 2, 1) if self.narrow else self.data.mT
        return torch.empty(data.shape).copy_(data).view(-1, self.shape[1])[: self.shape[0]]


def narrowed(weight: Tensor) -> Tensor:
    """In bfloat16, if that changes none of its bits."""
    exact = all(torch.equal(part.bfloat16().float(), part) for part in weight.split(256))
    return weight.bfloat16() if exact else weight


def multiply(left: Tensor, right: Factor, onto: Tensor | None = None) -> Tensor:
    """left: [rows, depth] -> [rows, columns], added to `onto` if that is given."""
    if left.shape[1] != right.depth:
        raise ValueError(f"a layer of {right.depth} inputs was given {left.shape[1]}")
    out = left.new_empty(len(left), right.columns) if onto is None else onto
    assert out.shape == (len(left), right.columns) and out.is_contiguous() and right.depth
    sides = address(left), *left.stride(), ctypes.byref(right)
    library().multiply(torch.get_num_threads(), len(left), *sides, address(out), onto is not None)
    return out
