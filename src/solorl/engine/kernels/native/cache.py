"""Keys and values for decoding, with one entry for each distinct prefix. Nothing is copied when rows branch or end."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from solorl.engine.kernels.attention import Attend
from solorl.engine.kernels.cache import CacheShape
from solorl.engine.kernels.native.attention import Softmax, TreeIndex, attend_in_pool
from solorl.engine.tree import TokenTree


class NodeCache:
    """A row is the node of its last token. A node is free again when no row and no other node follows from it."""

    def __init__(self, room: CacheShape) -> None:
        self.room, self.capacity = room, room.shared + room.rows * (room.rest + room.sampled)
        self._parents, self._positions = np.empty((2, self.capacity), np.int64)
        self._pools: list[Tensor] = []
        self._users: list[int] = []
        self._free: list[int] = []
        self._rows = self._row_prompts = np.zeros(0, np.int64)
        self._admitted = 0

    def _add(self, parent: int) -> int:
        if not self._free:
            self._free.append(len(self._users))
            self._users.append(0)
        node = self._free.pop()
        self._parents[node], self._positions[node] = parent, self._positions[parent] + 1 if parent >= 0 else 0
        if parent >= 0:
            self._users[parent] += 1
        return node

    def _release(self, node: int) -> None:
        """The shared prefix is the first nodes, and stays for the prompts to come."""
        while node >= self.room.shared:
            self._users[node] -= 1
            if self._users[node]:
                return
            self._free.append(node)
            node = int(self._parents[node])

    def _seat(self, rows: np.ndarray) -> None:
        for node in rows.tolist():
            self._users[node] += 1
        for node in self._rows.tolist():
            self._release(node)
        self._rows = rows

    def prefill(self, tree: TokenTree, pieces: list[slice]) -> Iterator[Attend]:
        return self._attending(self._join(tree, pieces[0].start), pieces)

    def resume(
        self, tree: TokenTree, first: int, known: np.ndarray, layers: Iterable[Tensor], pieces: list[np.ndarray]
    ) -> Iterator[Attend]:
        nodes = self._join(tree, first)
        for layer, states in enumerate(layers):
            pool = self.pools(layer + 1, len(states), states.shape[3])[layer]
            pool.index_copy_(1, torch.as_tensor(nodes[known]), states)
        return self._attending(nodes, pieces)

    def read(self, rows: np.ndarray, positions: np.ndarray) -> Iterator[Tensor]:
        distinct, which = np.unique(rows, return_inverse=True)
        ancestors = [self._rows[distinct]]
        distances = self._positions[ancestors[0]][which] - positions
        for _ in range(distances.max()):
            ancestors.append(self._parents[ancestors[-1].clip(0)])
        nodes = torch.as_tensor(np.stack(ancestors)[distances, which])
        return (pool.index_select(1, nodes) for pool in self._pools)

    def _join(self, tree: TokenTree, first: int) -> np.ndarray:
        """Add a row for each of the tree's sequences. Returns where its nodes are."""
        nodes = list(range(first))
        for parent in tree.parents[len(nodes) :].tolist():
            nodes.append(self._add(nodes[parent] if parent >= 0 else -1))
        self._seat(np.concatenate([self._rows, [nodes[path[-1]] for path in tree.paths]]))
        self._row_prompts = np.concatenate([self._row_prompts, self._admitted + np.arange(len(tree.paths))])
        self._admitted += len(tree.paths)
        return np.array(nodes)

    def _attending(self, nodes: np.ndarray, pieces: Sequence[slice | np.ndarray]) -> Iterator[Attend]:
        for piece in pieces:
            queries = nodes[piece]
            self.index = TreeIndex(np.arange(len(queries)), queries, self._parents, self._positions)
            yield self

    def branch(self, parents: np.ndarray) -> None:
        self._row_prompts = self._row_prompts[parents]
        self._seat(self._rows[parents])

    def extend(self) -> np.ndarray:
        self._seat(np.array([self._add(node) for node in self._rows.tolist()]))
        self.index = TreeIndex(self._row_prompts.argsort(kind="stable"), self._rows, self._parents, self._positions)
        return self._positions[self._rows]

    def pools(self, layers: int, groups: int, size: int) -> Sequence[Tensor]:
        # Pages take no memory until they are written.
        self._pools += [torch.empty(groups, self.capacity, 2, size) for _ in range(layers - len(self._pools))]
        return self._pools

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        pool = self.pools(layer + 1, key.shape[1], key.shape[3])[layer]
        return attend_in_pool(self.index, Softmax(scale, window, cap), query, key, value, pool)
