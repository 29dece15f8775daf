"""Keys and values that outlast a sampling call, for sequences that a later call continues."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from solorl.engine.tape import ROOT, Tape
from solorl.engine.tree import TokenTree
from solorl.records import Tokens

MISSING = -2


class KeptKeys:
    """Has an entry for each distinct prefix, up to `limit`. It is a cache: whatever it lacks is computed again."""

    def __init__(self, limit: int, tape: Tape | None) -> None:
        self.limit, self.tape = limit, tape
        self.ended: list[Tokens] = []
        """The last call's prompts, each with its reply."""
        self.earlier = 0
        """The entries from before this call."""
        self._children: dict[tuple[int, int], int] = {}
        self._pools: list[Tensor] = []
        self._room = 0

    def begin(self, prompts: Sequence[Tokens], sampled: int) -> None:
        """Make room for a call, if need be by dropping what leads to none of its prompts."""
        tree, self.ended, self.earlier = TokenTree(prompts), [], len(self._children)
        entries = self.locate(tree)
        live, most = np.flatnonzero(entries >= 0), len(tree) + sampled
        if self.earlier - len(live) + most <= self._room or (self._room == self.limit and self.earlier == len(live)):
            return
        self._room, self.earlier = min(self.limit, most + most // 2), len(live)
        parents = np.where(tree.parents[live] < 0, ROOT, live.searchsorted(tree.parents[live]))
        pairs = zip(parents.tolist(), tree.tokens[live].tolist(), strict=True)
        self._children = {pair: entry for entry, pair in enumerate(pairs)}
        for layer, states in enumerate(self.read(entries[live])):
            self._pools[layer] = self._new_pool(states)
            self._pools[layer][:, : len(live)] = states

    def _new_pool(self, like: Tensor) -> Tensor:
        return like.new_empty(len(like), self._room, *like.shape[2:])

    def locate(self, tree: TokenTree) -> np.ndarray:
        """Each node's entry from an earlier call, or `MISSING`."""
        entries: list[int] = []
        for parent, token in zip(tree.parents.tolist(), tree.tokens.tolist(), strict=True):
            entry = self._children.get((entries[parent] if parent >= 0 else ROOT, token), MISSING)
            entries.append(entry if entry < self.earlier else MISSING)
        return np.array(entries)

    def read(self, entries: np.ndarray) -> Iterator[Tensor]:
        """For each layer, [kv heads, entries, 2, size]."""
        index = torch.as_tensor(entries, device=self._pools[0].device if self._pools else None)
        return (pool.index_select(1, index) for pool in self._pools)

    def add(self, sequence: Tokens) -> list[int]:
        """Give the next entries to the prefixes that have none, and return their last tokens' positions."""
        children, entry, positions = self._children, ROOT, []
        for position, token in enumerate(sequence):
            if (entry, token) not in children:
                if len(children) == self._room:
                    break
                children[entry, token] = len(children)
                positions.append(position)
            entry = children[entry, token]
        return positions

    def fill(self, layers: Iterable[Tensor]) -> None:
        """The keys and values of the last entries, shaped as `read` gives them."""
        for layer, states in enumerate(layers):
            if layer == len(self._pools):
                self._pools.append(self._new_pool(states))
            self._pools[layer][:, len(self._children) - states.shape[1] : len(self._children)] = states
