"""Matrix products, by `products.c`."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from solorl.backends.local import products
from solorl.backends.local.native.library import address, constant, library


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("depth", "width", "panels", "narrow")),
        *((name, ctypes.c_void_p) for name in ("weight", "bias", "spans")),
        ("largest_rank", ctypes.c_int64),
        ("up", ctypes.c_void_p),
    )


class PackedLinear:
    """The twin of `products.PackedLinear`. A frozen weight is held in bfloat16 where that changes none of its bits."""

    def __init__(self, weight: Tensor, bias: Tensor | None, widths: Sequence[int], frozen: bool) -> None:
        self.width, self.depth = weight.shape
        self._panel, self._widths = constant("panel_width"), widths
        narrow = frozen and _is_bfloat16(weight)
        self._weight = self._in_panels((weight.bfloat16() if narrow else weight).split(list(widths)))
        if narrow:
            self._weight = self._weight.unflatten(2, (-1, 2, constant("lanes"))).mT
        self._weight = self._weight.contiguous()
        self._bias = None if bias is None else bias.detach().contiguous()
        self._layer = _Layer(self.depth, self.width, len(self._weight), narrow, self._weight.data_ptr())
        self._layer.bias = None if self._bias is None else address(self._bias)
        self._address = ctypes.addressof(self._layer)
        self.adapt([], [])

    def _in_panels(self, members: Sequence[Tensor]) -> Tensor:
        """Each [out, depth] -> [panels, depth, panel width]. No panel spans two members."""
        whole = [pad(each, (0, 0, 0, spare)) if (spare := -len(each) % self._panel) else each for each in members]
        return (torch.cat(whole) if len(whole) > 1 else whole[0]).detach().unflatten(0, (-1, self._panel)).mT

    def adapt(self, downs: Sequence[Tensor], ups: Sequence[Tensor]) -> None:
        ranks = [len(down) for down in downs] or [0] * len(self._widths)
        starts = accumulate(self._widths, initial=0), accumulate(ranks, initial=0)
        spans = [
            (start + column, min(self._panel, width - column), low, rank)
            for width, rank, start, low in zip(self._widths, ranks, *starts, strict=False)
            for column in range(0, width, self._panel)
        ]
        self._spans = torch.tensor(spans, dtype=torch.int64)
        self._layer.spans, self._layer.largest_rank = self._spans.data_ptr(), max(ranks)
        self._down = PackedLinear(torch.cat(list(downs)), None, [sum(ranks)], False) if downs else None
        if ups:
            level = [pad(up, (0, spare)) if (spare := max(ranks) - up.shape[1]) else up for up in ups]
            self._up = self._in_panels(level).contiguous()
            self._layer.up = address(self._up)

    def __call__(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        inputs, down = inputs.contiguous(), self._down
        rows = inputs.numel() // self.depth
        if inputs.shape[-1] != self.depth:
            raise ValueError(f"a layer of {self.depth} inputs was given {inputs.shape[-1]}")
        out = inputs.new_empty(*inputs.shape[:-1], self.width) if out is None else out
        assert out.numel() == rows * self.width and out.is_contiguous()
        lowered = inputs.new_empty(rows, down.width) if down else None
        library().project(
            torch.get_num_threads(),
            self._address,
            down and down._address,
            rows,
            address(inputs),
            None if lowered is None else lowered.data_ptr(),
            address(out),
        )
        return out


def _is_bfloat16(weight: Tensor) -> bool:
    return all(torch.equal(part.bfloat16(), part) for part in weight.split(4096))


def pack_head(weight: Tensor, bias: Tensor | None) -> products.HeadProduct:
    """A head is large, so it is held a second time only if that takes half the memory."""
    if weight.requires_grad or not _is_bfloat16(weight):
        return products.pack_head(weight, bias)
    return PackedLinear(weight, bias, [len(weight)], True)


def matmul(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """The twin of `products.matmul`."""
    (rows, depth), columns = left.shape, right.shape[1]
    if right.stride(1) != 1 or not depth or len(right) != depth:
        return products.matmul(left, right, onto)
    narrow, out = right.dtype is torch.bfloat16, left.new_empty(rows, columns) if onto is None else onto
    assert out.shape == (rows, columns) and out.is_contiguous()
    sides = address(left), *left.stride(), right.data_ptr() if narrow else address(right), right.stride(0), narrow
    library().multiply(torch.get_num_threads(), rows, columns, depth, *sides, address(out), onto is not None)
    return out
