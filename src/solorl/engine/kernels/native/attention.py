"""Attention over a token tree, by `attention.c`."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from solorl.engine.kernels.native.library import address, library
from solorl.engine.tree import TokenTree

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


class TreeIndex:
    """Who sees whom: each query's node, and each node's parent and position.

    Those in `order` are answered. It should bring together queries that share ancestors.
    """

    def __init__(self, order: np.ndarray, nodes: np.ndarray, parents: np.ndarray, positions: np.ndarray) -> None:
        self._arrays = [np.ascontiguousarray(each, np.int64) for each in (order, nodes, parents, positions)]
        self.queries, self.addresses = len(order), [each.ctypes.data for each in self._arrays]


class Softmax(NamedTuple):
    scale: float
    window: int | None
    cap: float | None


class Attended(NamedTuple):
    """What a tape has of a layer's attention: [nodes, heads x size] and [nodes, heads], but for the `missing` nodes."""

    out: Tensor
    log_totals: Tensor
    missing: np.ndarray


class Pooled(Protocol):
    """Attention whose keys and values are stored by node."""

    index: TreeIndex

    def pools(self, layers: int, groups: int, size: int) -> Sequence[Tensor]:
        """For each layer, [kv heads, nodes, 2, size]."""


def _problem(index: TreeIndex, softmax: Softmax, query: Tensor, key: Tensor, value: Tensor) -> Any:
    _, heads, queries, size = query.shape
    assert queries >= index.queries and not size % SIZE_MULTIPLE and key.shape == value.shape
    assert key.shape[3] == size and not heads % key.shape[1]
    numbers = index.queries, heads, key.shape[1], size, softmax.window or 0, softmax.scale, softmax.cap or 0.0
    return _Problem(*numbers, *index.addresses, _heads(query), _heads(key), _heads(value))


def problem_in_pool(index: TreeIndex, softmax: Softmax, heads: int, pool: Tensor) -> Any:
    """Without its queries, which the caller fills in."""
    queries = pool.new_empty(pool.shape[3]).expand(1, heads, index.queries, -1)
    return _problem(index, softmax, queries, *pool[None].unbind(3))


def attend_in_pool(
    index: TreeIndex, softmax: Softmax, query: Tensor, key: Tensor, value: Tensor, pool: Tensor
) -> Tensor:
    """Store the queries' own keys and values in those of all nodes, and attend to these. Shapes are as in `Attend`."""
    _, heads, queries, size = query.shape
    assert key.shape == value.shape == (1, len(pool), queries, size) and queries == index.queries
    out, problem = query.new_empty(1, queries, heads, size), _problem(index, softmax, query, *pool[None].unbind(3))
    given = map(ctypes.byref, (problem, _heads(key), _heads(value)))
    library().attend(torch.get_num_threads(), *given, address(out), None)
    return out


class TreeAttention:
    """Every node of a tree attends to its ancestors, with a gradient. `recall` gives what is known of a layer's."""

    def __init__(self, tree: TokenTree, recall: Callable[[int], Attended | None] | None = None) -> None:
        self.tree, self.recall = tree, recall
        self.index = self.among(np.arange(len(tree)))

    def among(self, queries: np.ndarray) -> TreeIndex:
        return TreeIndex(queries, np.arange(len(self.tree)), self.tree.parents, self.tree.positions)

    def pools(self, layers: int, groups: int, size: int) -> Sequence[Tensor]:
        """No layer's keys are read after it, so one pool serves all."""
        return [torch.empty(groups, len(self.tree), 2, size)] * layers

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        known = self.recall(layer) if self.recall else None
        return _Attention.apply(self, Softmax(scale, window, cap), known, query, key, value)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tree: TreeAttention,
        softmax: Softmax,
        known: Attended | None,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        _, heads, nodes, size = query.shape
        assert key.shape[2] == nodes == tree.index.queries
        # Rows a whole layer apart would fall on the same few lines of the caches.
        key, value = torch.stack([key, value], 3).unbind(3)
        if known:
            out, log_totals, index = (
                known.out.view(1, nodes, heads, size),
                known.log_totals,
                tree.among(known.missing),
            )
        else:
            out, log_totals, index = (
                query.new_empty(1, nodes, heads, size),
                query.new_empty(nodes, heads),
                tree.index,
            )
        problem = ctypes.byref(_problem(index, softmax, query, key, value))
        library().attend(torch.get_num_threads(), problem, None, None, address(out), address(log_totals))
        ctx.index, ctx.softmax = tree.index, softmax
        ctx.save_for_backward(query, key, value, out, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        query, key, value, out, log_totals = ctx.saved_tensors
        (_, groups, nodes, size), threads = key.shape, torch.get_num_threads()
        parts = min(_MOST_PARTS, threads // math.gcd(threads, groups))
        tensors = out, log_totals, gradient.contiguous(), torch.empty_like(out)
        to_states = key.new_zeros(parts, groups, nodes, 2, size)
        problem = ctypes.byref(_problem(ctx.index, ctx.softmax, query, key, value))
        library().attend_backward(threads, problem, *map(address, tensors), address(to_states), parts)
        total = to_states.sum(0, keepdim=True) if parts > 1 else to_states
        return None, None, None, tensors[3].transpose(1, 2), *total.unbind(3)
