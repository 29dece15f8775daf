"""Attention over a token tree, through transformers' attention interface."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from solorl.engine.tree import TokenTree

IMPLEMENTATION = "solorl"
_FUSED = getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)
"""The kernel behind torch's own attention, which also gives the softmax's total. It is private, so it may go."""
_STACKING = {"cuda"}
"""Devices on which a call costs more than padding, so that all of a tree's blocks attend in one."""
_ALIGNMENT = 16
"""A GPU's fused kernel reads masks whose rows begin at multiples of this."""


class Attend(Protocol):
    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """query: [1, heads, tokens, size], key and value: [1, kv heads, tokens, size] -> [1, tokens, heads, size]."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window, cap = options.get("sliding_window"), options.get("softcap")
    return attend(module.layer_idx, query, key, value, scale, window, cap), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite, so that a query which sees none of some keys gives them no weight, and not NaN."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min / 2)


def attend_in_part(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, cap: float | None
) -> tuple[Tensor, Tensor]:
    """Attention to some of the keys, and the log of its softmax's total, by which such parts are put together.

    query: [sets, heads, n, size], key and value: [sets, kv heads, keys, size]
    -> [sets, heads, n, size] and [sets, heads, n].
    """
    if _FUSED and query.is_cpu and cap is None:
        return _FUSED(query, key, value, attn_mask=mask, scale=scale)
    grouped = (*key.shape[:2], -1)
    folded = query.reshape(*grouped, query.shape[3])
    if query.is_cuda and cap is None and not query.shape[3] % 8:
        mask = _repeated(mask, query.shape[1] // key.shape[1], query.shape[2]).expand(*grouped, -1)
        output, total, *_ = torch._scaled_dot_product_efficient_attention(folded, key, value, mask, True, scale=scale)
        return output.reshape(query.shape), total[..., : folded.shape[2]].reshape(query.shape[:3])
    # Some models' keys share a large part, beside which 16 bits would keep little of a score.
    scores = (folded.float() @ key.float().mT).view(*query.shape[:3], -1) * scale
    scores = (torch.tanh(scores / cap) * cap if cap else scores) + mask
    weights = scores.softmax(-1).to(value.dtype).view(*grouped, key.shape[2])
    return (weights @ value).view(query.shape), scores.logsumexp(-1)


def _repeated(mask: Tensor, times: int, queries: int) -> Tensor:
    """[sets, 1, queries or 1, keys] -> [sets, 1, times * queries, keys], for heads that stand in the place of rows."""
    sets, keys = len(mask), mask.shape[3]
    aligned = mask.new_empty(sets, times, queries, keys + -keys % _ALIGNMENT)
    aligned[..., :keys].copy_(mask)
    return aligned.view(sets, 1, times * queries, -1)[..., :keys]


class TreeAttention:
    """The nodes from `start` to `stop` attend to their ancestors, a block of consecutive nodes at a time.

    In depth-first order, a block's ancestors are the block itself and the path to its first node. So a mask is as wide
    as the tree is deep, however many sequences it holds. With a `pool`, which gets a [2, kv heads, nodes, size] tensor
    for each layer, keys and values are stored there, and the nodes before `start` are read from it.
    """

    def __init__(self, tree: TokenTree, start: int, stop: int, pool: dict[int, Tensor] | None = None) -> None:
        self.tree, self.start, self.stop, self.pool = tree, start, stop, pool
        self.depth = int(tree.positions[start:stop].max())
        self._plans: dict[int | None, tuple[Tensor, list[Tensor]]] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        if self.pool is not None:
            if layer not in self.pool:
                self.pool[layer] = key.new_empty(2, key.shape[1], len(self.tree), key.shape[3])
            self.pool[layer][:, :, self.start : self.stop] = torch.cat([key, value])
            key, value = self.pool[layer].split(1)
        if query.device.type in _STACKING and cap is None:
            return self._stacked(query, key, value, scale, window)
        if window not in self._plans:
            keys, visible = zip(*self.blocks(min(max(self.depth // 4, 64), 256), window), strict=True)
            masks = [additive(torch.as_tensor(each, device=query.device), query.dtype) for each in visible]
            self._plans[window] = torch.as_tensor(np.concatenate(keys), device=query.device), masks
        nodes, masks = self._plans[window]
        sizes, widths = zip(*(mask.shape for mask in masks), strict=True)
        # One gather and then splits: the backward pass of a gather per block would fill a whole tensor for each.
        keys, values = (_gather(states, nodes).split(widths, 2) for states in (key, value))
        blocks = zip(query.split(sizes, 2), keys, values, masks, strict=True)
        return torch.cat([_attend(*block, scale, cap).transpose(1, 2) for block in blocks], 1)

    def blocks(self, size: int, window: int | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each block's keys, and which of them its queries see."""
        tree = self.tree
        for first in range(self.start, self.stop, size):
            queries = np.arange(first, min(first + size, self.stop))[:, None]
            keys = np.concatenate([tree.ancestors(first), queries[:, 0]])
            visible = (keys <= queries) & (queries < tree.ends[keys])
            if window:
                visible &= tree.positions[queries] - tree.positions[keys] < window
                keys, visible = keys[visible.any(0)], np.ascontiguousarray(visible[:, visible.any(0)])
            yield keys, visible

    def _stacked(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Blocks are padded to one shape, and the heads that read the same keys stand in the place of rows."""
        (_, heads, count, width), groups = query.shape, key.shape[1]
        size = min(max(self.depth // 2, 128), 2048, count)
        if window not in self._plans:
            nodes, visible = _padded(list(self.blocks(size, window)), self.stop)
            mask = additive(torch.as_tensor(visible, device=query.device), query.dtype).repeat(1, heads // groups, 1)
            self._plans[window] = torch.as_tensor(nodes.ravel(), device=query.device), [mask[:, None]]
        index, (mask,) = self._plans[window]
        keys, values = (_gather(each, index)[0].unflatten(1, (len(mask), -1)).transpose(0, 1) for each in (key, value))
        queries = pad(query[0], (0, 0, 0, -count % size)).unflatten(1, (-1, size)).transpose(0, 1)
        output = scaled_dot_product_attention(
            queries.reshape(len(mask), groups, -1, width), keys, values, mask, scale=scale
        )
        return output.unflatten(2, (-1, size)).permute(0, 3, 1, 2, 4).reshape(1, -1, heads, width)[:, :count]


def _padded(blocks: list[tuple[np.ndarray, np.ndarray]], known: int) -> tuple[np.ndarray, np.ndarray]:
    """Padding is spread over the `known` nodes, since a gradient that is summed in order waits on each repeat."""
    width = max(len(keys) for keys, _ in blocks)
    width += -width % _ALIGNMENT
    nodes = np.arange(len(blocks) * width).reshape(-1, width) % known
    visible = np.zeros((len(blocks), len(blocks[0][1]), width), bool)
    for index, (keys, seen) in enumerate(blocks):
        nodes[index, : len(keys)], visible[index, : len(seen), : len(keys)] = keys, seen
        visible[index, len(seen) :, 0] = True
    return nodes, visible


def _gather(states: Tensor, nodes: Tensor) -> Tensor:
    """Select along the first dimension, where both the copy and its gradient move whole rows."""
    return states.squeeze(0).transpose(0, 1).index_select(0, nodes).transpose(0, 1)[None]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, cap: float | None) -> Tensor:
    if cap is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.tanh(query @ key.mT * (scale / cap)) * cap + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
