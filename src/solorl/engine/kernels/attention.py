"""Attention over a token tree, through transformers' attention interface."""

from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from solorl.engine.tree import TokenTree

IMPLEMENTATION = "solorl"
_FUSED = getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)
"""The kernel behind torch's own attention, which also gives the softmax's total. It is private, so it may go."""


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
    scores = (query.reshape(*grouped, query.shape[3]) @ key.mT).view(*query.shape[:3], -1).float() * scale
    scores = (torch.tanh(scores / cap) * cap if cap else scores) + mask
    weights = scores.softmax(-1).to(value.dtype).view(*grouped, key.shape[2])
    return (weights @ value).view(query.shape), scores.logsumexp(-1)


class TreeAttention:
    """The nodes from `start` to `stop` attend to their ancestors, a block of consecutive nodes at a time.

    In depth-first order, a block's ancestors are the block itself and the path to its first node. So a mask is as wide
    as the tree is deep, however many sequences it holds. With a `pool`, which gets a [2, kv heads, nodes, size] tensor
    for each layer, keys and values are stored there, and the nodes before `start` are read from it.
    """

    def __init__(self, tree: TokenTree, start: int, stop: int, pool: dict[int, Tensor] | None = None) -> None:
        self.tree, self.start, self.stop, self.pool = tree, start, stop, pool
        size = int(np.clip(tree.positions[start:stop].max() // 4, 64, 256))
        self.sizes = [min(size, stop - first) for first in range(start, stop, size)]
        self._plans: dict[int | None, tuple[Tensor, list[Tensor]]] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        if self.pool is not None:
            if layer not in self.pool:
                self.pool[layer] = key.new_empty(2, key.shape[1], len(self.tree), key.shape[3])
            self.pool[layer][:, :, self.start : self.stop] = torch.cat([key, value])
            key, value = self.pool[layer].split(1)
        if window not in self._plans:
            self._plans[window] = self._plan(window, query)
        nodes, masks = self._plans[window]
        widths = [mask.shape[1] for mask in masks]
        # One gather and then splits: the backward pass of a gather per block would fill a whole tensor for each.
        keys, values = (_gather(states, nodes).split(widths, 2) for states in (key, value))
        blocks = zip(query.split(self.sizes, 2), keys, values, masks, strict=True)
        return torch.cat([_attend(*block, scale, cap).transpose(1, 2) for block in blocks], 1)

    def _plan(self, window: int | None, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        tree, gathered, masks = self.tree, [], []
        for first, size in zip(accumulate(self.sizes, initial=self.start), self.sizes, strict=False):
            queries = np.arange(first, first + size)[:, None]
            keys = np.concatenate([tree.ancestors(first), queries[:, 0]])
            visible = (keys <= queries) & (queries < tree.ends[keys])
            if window:
                visible &= tree.positions[queries] - tree.positions[keys] < window
                keys, visible = keys[visible.any(0)], np.ascontiguousarray(visible[:, visible.any(0)])
            gathered.append(keys)
            masks.append(additive(torch.as_tensor(visible, device=like.device), like.dtype))
        return torch.as_tensor(np.concatenate(gathered), device=like.device), masks


def _gather(states: Tensor, nodes: Tensor) -> Tensor:
    """Select along the first dimension, where both the copy and its gradient move whole rows."""
    return states.squeeze(0).transpose(0, 1).index_select(0, nodes).transpose(0, 1)[None]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, cap: float | None) -> Tensor:
    if cap is None:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.tanh(query @ key.mT * (scale / cap)) * cap + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
