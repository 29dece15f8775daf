"""Attention for a tree's nodes that lie in many short runs, as the new tokens of many episodes do."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solorl.engine.kernels.attention import TreeAttention, additive, attend_in_part
from solorl.engine.tree import TokenTree

_LONGEST_BLOCK = 256
_MOST_KEYS, _MOST_SCORES = 1 << 15, 1 << 21
"""In one call, for each head."""


class _Block(NamedTuple):
    queries: np.ndarray
    keys: np.ndarray
    visible: np.ndarray


class BranchAttention:
    """The ascending `nodes` store their keys and values in `pool`, and attend to their ancestors there.

    Runs of about one length are padded to one shape, and attend in one call.
    """

    def __init__(self, tree: TokenTree, nodes: np.ndarray, pool: dict[int, Tensor]) -> None:
        self.tree, self.nodes, self.pool = tree, nodes, pool
        self._places = torch.as_tensor(nodes, device=pool[0].device)
        self._plans: dict[int | None, list[list[Tensor]]] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        pool = self.pool[layer].index_copy_(2, self._places, torch.cat([key, value]))
        if window not in self._plans:
            self._plans[window] = [_padded(blocks, query) for blocks in _alike(list(self._blocks(window)))]
        output = query.new_empty(query.shape[2], query.shape[1], query.shape[3])
        for queries, keys, mask, real in self._plans[window]:
            key, value = pool[:, :, keys].transpose(1, 2)
            attended, _ = attend_in_part(query[0][:, queries].transpose(0, 1), key, value, mask, scale, cap)
            output[queries.flatten()[real]] = attended.transpose(1, 2).flatten(0, 1)[real]
        return output[None]

    def _blocks(self, window: int | None) -> Iterator[_Block]:
        start = 0
        for run in np.split(self.nodes, np.flatnonzero(np.diff(self.nodes) > 1) + 1):
            for keys, visible in TreeAttention(self.tree, run[0], run[-1] + 1).blocks(_LONGEST_BLOCK, window):
                yield _Block(np.arange(start, start := start + len(visible)), keys, visible)


def _alike(blocks: list[_Block]) -> Iterator[list[_Block]]:
    batch: list[_Block] = []
    width = 0
    for block in sorted(blocks, key=lambda block: block.visible.shape, reverse=True):
        if batch:
            keys, height = (len(batch) + 1) * max(width, len(block.keys)), len(batch[0].queries)
            if keys > _MOST_KEYS or keys * height > _MOST_SCORES or 2 * len(block.queries) < height:
                yield batch
                batch, width = [], 0
        batch.append(block)
        width = max(width, len(block.keys))
    yield batch


def _padded(blocks: list[_Block], like: Tensor) -> list[Tensor]:
    """Queries [blocks, n], keys [blocks, width], their mask, and the flat places of the queries that are no padding.

    Keys are padded with one of the block's own, since other nodes may hold anything yet.
    """
    height, width = np.max([block.visible.shape for block in blocks], 0)
    queries = np.stack([np.pad(block.queries, (0, height - len(block.queries)), "edge") for block in blocks])
    keys = np.stack([np.pad(block.keys, (0, width - len(block.keys)), "edge") for block in blocks])
    visible = np.zeros((len(blocks), 1, height, width), bool)
    for seen, block in zip(visible[:, 0], blocks, strict=True):
        seen[: len(block.queries), : len(block.keys)] = block.visible
    tensors = [torch.as_tensor(each, device=like.device) for each in (queries, keys, visible)]
    real = torch.as_tensor(np.flatnonzero(visible.any(3)), device=like.device)
    return [*tensors[:2], additive(tensors[2], like.dtype), real]
