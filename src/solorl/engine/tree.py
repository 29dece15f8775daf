"""Token sequences as a tree, in which each distinct prefix is one node."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from solorl.records import Tokens


def common_length(first: Tokens, second: Tokens) -> int:
    """The length of the longest common prefix."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def _in_order(sequences: Sequence[Tokens]) -> Iterator[tuple[int, int]]:
    """Each sequence's index in sorted order, with the number of tokens that it shares with the one before."""
    previous: Tokens = ()
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        yield index, common_length(previous, sequences[index])
        previous = sequences[index]


def continued(earlier: Sequence[Tokens], sequences: Sequence[Tokens]) -> list[int]:
    """For each sequence, the index of the longest of `earlier` that it begins with, or -1."""
    order, found = sorted(range(len(sequences)), key=sequences.__getitem__), [-1] * len(sequences)
    for index in sorted(range(len(earlier)), key=lambda index: len(earlier[index])):
        start = earlier[index]
        place = bisect_left(order, start, key=sequences.__getitem__)
        while place < len(order) and sequences[order[place]][: len(start)] == start:
            found[order[place]], place = index, place + 1
    return found


def count_nodes(sequences: Sequence[Tokens]) -> int:
    return sum(len(sequences[index]) - shared for index, shared in _in_order(sequences))


def partition(sequences: Sequence[Tokens], budget: int) -> list[list[int]]:
    """Split into parts that keep shared prefixes together, each with about `budget` nodes past its common prefix.

    Every part computes its common prefix again, so a part may add as many nodes as that prefix has.
    """
    parts: list[list[int]] = []
    nodes = prefix = 0
    for index, shared in _in_order(sequences):
        length = len(sequences[index])
        nodes, prefix = nodes + length - shared, min(prefix, shared)
        if not parts or nodes - prefix > max(budget, prefix):
            parts.append([])
            nodes = prefix = length
        parts[-1].append(index)
    return parts


class TokenTree:
    """Nodes are numbered depth first, so node `k` is an ancestor of `q`, or `q` itself, when `k <= q < ends[k]`."""

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        size = count_nodes(sequences)
        self.tokens, self.positions, self.parents, self.ends, self._owners = np.empty((5, size), np.int64)
        self.paths = [np.empty(0, np.int64)] * len(sequences)
        """For each sequence, the node of each of its tokens."""
        path, start = np.empty(0, np.int64), 0
        for index, shared in _in_order(sequences):
            sequence = sequences[index]
            stop = start + len(sequence) - shared
            path = self.paths[index] = np.concatenate([path[:shared], np.arange(start, stop)])
            self.tokens[start:stop] = sequence[shared:]
            self.positions[start:stop] = np.arange(shared, len(sequence))
            self.parents[start:stop] = np.concatenate([[-1], path])[shared:-1]
            self._owners[start:stop] = index
            self.ends[path] = start = stop

    def __len__(self) -> int:
        return len(self.tokens)

    def ancestors(self, node: int) -> np.ndarray:
        return self.paths[self._owners[node]][: self.positions[node]]
