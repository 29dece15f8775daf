"""Attention over a token tree, by `attention.c`."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from solorl.backends.local.native.library import address, library
from solorl.backends.tree import TokenTree

SIZE_MULTIPLE = 8
"""Of a head's size."""
_MOST_PARTS = 8


class _Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("row_step", ctypes.c_int64), ("head_step", ctypes.c_int64))


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("queries", "heads", "groups", "size", "window")),
        *((name, ctypes.c_double) for name in ("scale", "cap")),
        *((name, ctypes.c_void_p) for name in ("order", "nodes", "parents", "positions")),
        *((name, _Heads) for name in ("query", "key", "value")),
    )


def _heads(states: Tensor) -> _Heads:
    """states: [1, heads, rows, size]."""
    _, head_step, row_step, step = states.stride()
    assert step == 1
    return _Heads(address(states), row_step, head_step)


class Lineage:
    """Who sees whom: each query's node, and each node's parent and position.

    Queries are taken in `order`, which should bring together those that share ancestors.
    """

    def __init__(self, order: np.ndarray, nodes: np.ndarray, parents: np.ndarray, positions: np.ndarray) -> None:
        self._arrays = [np.ascontiguousarray(each, np.int64) for each in (order, nodes, parents, positions)]
        self.queries, self.addresses = len(nodes), [each.ctypes.data for each in self._arrays]


class Softmax(NamedTuple):
    scale: float
    window: int | None
    cap: float | None


def _problem(lineage: Lineage, softmax: Softmax, query: Tensor, key: Tensor, value: Tensor) -> Any:
    _, heads, queries, size = query.shape
    assert queries == lineage.queries and not size % SIZE_MULTIPLE and key.shape == value.shape
    assert key.shape[3] == size and not heads % key.shape[1]
    numbers = queries, heads, key.shape[1], size, softmax.window or 0, softmax.scale, softmax.cap or 0.0
    return ctypes.byref(_Problem(*numbers, *lineage.addresses, _heads(query), _heads(key), _heads(value)))


def attend_in_pool(
    lineage: Lineage, softmax: Softmax, query: Tensor, key: Tensor, value: Tensor, pool: tuple[Tensor, Tensor]
) -> Tensor:
    """Store the queries' own keys and values in those of all nodes, and attend to these. Shapes are as in `Attend`."""
    _, heads, queries, size = query.shape
    assert key.shape == value.shape == (1, pool[0].shape[1], queries, size)
    out, own = query.new_empty(1, queries, heads, size), [ctypes.byref(_heads(states)) for states in (key, value)]
    library().attend(torch.get_num_threads(), _problem(lineage, softmax, query, *pool), *own, address(out), None)
    return out


class TreeAttention:
    """Every node of a tree attends to its ancestors, with a gradient."""

    def __init__(self, tree: TokenTree) -> None:
        nodes = np.arange(len(tree))
        self.lineage = Lineage(nodes, nodes, tree.parents, tree.positions)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        return _Attention.apply(self.lineage, Softmax(scale, window, cap), query, key, value)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lineage: Lineage, softmax: Softmax, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        _, heads, nodes, size = query.shape
        assert key.shape[2] == nodes
        out, log_totals = query.new_empty(1, nodes, heads, size), query.new_empty(nodes, heads)
        problem = _problem(lineage, softmax, query, key, value)
        library().attend(torch.get_num_threads(), problem, None, None, address(out), address(log_totals))
        ctx.lineage, ctx.softmax = lineage, softmax
        ctx.save_for_backward(query, key, value, out, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        query, key, value, out, log_totals = ctx.saved_tensors
        (_, groups, nodes, size), threads = key.shape, torch.get_num_threads()
        parts = min(_MOST_PARTS, threads // math.gcd(threads, groups))
        tensors = out, log_totals, gradient.contiguous(), torch.empty_like(out)
        to_states = key.new_zeros(parts, 2, 1, nodes, groups, size)
        problem = _problem(ctx.lineage, ctx.softmax, query, key, value)
        library().attend_backward(threads, problem, *map(address, tensors), address(to_states), parts)
        return None, None, *(each.transpose(1, 2) for each in (tensors[3], *to_states.sum(0)))
