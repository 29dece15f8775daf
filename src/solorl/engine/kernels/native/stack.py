"""A forward pass through all decoder layers in one call, by `stack.c`."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from solorl.engine.kernels.native.attention import Pooled, Softmax, problem_in_pool
from solorl.engine.kernels.native.library import address, library
from solorl.engine.kernels.native.products import PackedLinear


class Layer(NamedTuple):
    linears: Sequence[PackedLinear]
    """Into and out of attention, and into and out of the MLP."""
    gains: Sequence[Tensor | None]
    """Of the norms before attention and before the MLP, and of those on each head's query and key."""
    window: int | None
    rotates: bool


class _Pass(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("threads", "count")),
        ("layers", ctypes.c_void_p),
        ("epsilon", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("attention", "pools")),
        ("turned", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("cos", "sin", "tape")),
        ("first_row", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("hidden", "wide", "narrow", "other", "lowered", "log_totals")),
    )


class Stack:
    def __init__(
        self, layers: Sequence[Layer], heads: int, groups: int, size: int, scale: float, epsilon: float
    ) -> None:
        self._layers, self._heads, self._groups, self._size = layers, heads, groups, size
        self._softmax, self._epsilon = Softmax(scale, None, None), epsilon
        self._table = np.array([_fields(layer) for layer in layers], np.int64)
        linears = [linear for layer in layers for linear in layer.linears]
        self._width = linears[-1].width
        attention_in, attention_out, mlp_in, mlp_out = layers[0].linears
        assert attention_in.width == (heads + 2 * groups) * size and mlp_in.width == 2 * mlp_out.depth
        assert all(
            (linear.width, linear.depth) == (linears[n % 4].width, linears[n % 4].depth)
            for n, linear in enumerate(linears)
        )
        self._scratch_widths = (
            max(attention_in.width, mlp_in.width),
            max(self._width, attention_out.depth),
            max(self._width, attention_in.width, mlp_out.depth),
            max(linear.lows for linear in linears),
            heads,
        )

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Pooled, tape: np.ndarray | None, first_row: int
    ) -> Tensor:
        """hidden: [rows, width], which is written over. cos and sin: [rows, turned].

        tape: [layers x activations, 2], the address and the rows of each block, in the order of `stack.c`.
        """
        rows, turned = cos.shape
        cos, sin = cos.contiguous(), sin.contiguous()
        assert hidden.shape == (rows, self._width) and hidden.is_contiguous() and turned <= self._size
        assert rows == attend.index.queries
        pools = attend.pools(len(self._layers), self._groups, self._size)
        problem = problem_in_pool(attend.index, self._softmax, self._heads, pools[0])
        places = np.array([pool.data_ptr() for pool in pools], np.int64)
        scratch = [hidden.new_empty(rows, width) for width in self._scratch_widths]
        model = torch.get_num_threads(), len(self._layers), self._table.ctypes.data, self._epsilon
        attention = ctypes.addressof(problem), places.ctypes.data, turned, address(cos), address(sin)
        recording = None if tape is None else tape.ctypes.data, first_row
        library().run_stack(ctypes.byref(_Pass(*model, *attention, *recording, *map(address, (hidden, *scratch)))))
        return hidden


def _fields(layer: Layer) -> list[Any]:
    assert all(gain is None or gain.is_contiguous() for gain in layer.gains)
    gains = [0 if gain is None else address(gain) for gain in layer.gains]
    return [*(linear.address for linear in layer.linears), *gains, layer.window or 0, layer.rotates]
