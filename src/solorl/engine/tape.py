"""The activations of a sampling pass, kept so that the update needs no forward pass."""

import weakref
from collections.abc import Hashable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from solorl.engine.tree import TokenTree

ROOT = -1


class Tape:
    """Has a row for each token computed, and for each module a block [rows, width] that keeps the first rows' outputs.

    It is a cache: whatever it lacks, such as the rows past `capacity`, is computed again.
    """

    def __init__(self, capacity: int, blocks: dict[Hashable, Tensor]) -> None:
        self.capacity, self.rows, self.written = capacity, 0, 0
        self._children: dict[tuple[int, int], int] = {}
        self._blocks = blocks

    @property
    def overflowed(self) -> bool:
        return self.rows > self.capacity

    def note(self, parent: int, token: int) -> int:
        """Announce that the next row is `token` after the row `parent`. Returns the row that stands for that prefix."""
        self.rows += 1
        return ROOT if self.overflowed else self._children.setdefault((parent, token), self.rows - 1)

    def find(self, parent: int, token: int) -> int:
        """What `note` returned for a row that is not computed again."""
        return self._children.get((parent, token), ROOT)

    def record(self, module: Hashable, output: Tensor) -> None:
        """output: [rows, width], which follow those `written`. The engine counts them after the last module."""
        room = self._blocks[module][self.written : self.written + len(output)]
        room.copy_(output[: len(room)])

    @cached_property
    def places(self) -> np.ndarray:
        """[modules, 2]: each block's address and rows, for a kernel that records on its own."""
        return np.array([(block.data_ptr(), len(block)) for block in self._blocks.values()], np.int64)

    def locate(self, tree: TokenTree) -> Tensor | None:
        """The row of each node, or None if the tape lacks any."""
        rows: list[int] = []
        for parent, token in zip(tree.parents.tolist(), tree.tokens.tolist(), strict=True):
            if (row := self._children.get((rows[parent] if parent >= 0 else ROOT, token))) is None:
                return None
            rows.append(row)
        return torch.tensor(rows)

    def kept(self, module: Hashable) -> int:
        """The rows that it has of a module's output."""
        return min(self.written, len(self._blocks[module]))

    def take(self, module: Hashable, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Those rows of a module's output, and the places in them that were not kept."""
        count = self.kept(module)
        return self._blocks[module].index_select(0, rows.clamp(max=count - 1)), (rows >= count).nonzero()[:, 0]

    def outputs(self, layer: Hashable, rows: Tensor) -> Tensor:
        """Those rows of a module that kept them all, as [1, rows, width]."""
        return self._blocks[layer].index_select(0, rows)[None]


class ActivationPool:
    """Lends the same memory to one tape after another. New memory costs page faults, and would fragment the heap."""

    def __init__(self, widths: dict[Hashable, int]) -> None:
        self.widths = widths
        self._blocks = {module: torch.empty(0, width) for module, width in widths.items()}
        self._borrower: weakref.ref[Tape] | None = None

    def tape(self, capacity: int, rows: dict[Hashable, int]) -> Tape:
        """A tape that keeps so many rows of each module."""
        lent = self._borrower and self._borrower()
        if lent or any(len(self._blocks[module]) < count for module, count in rows.items()):
            # Pages take no memory until they are written, and the next tape may be a little longer.
            sizes = {m: max(n + n // 4, len(self._blocks[m])) * self.widths[m] for m, n in rows.items()}
            # With one version counter for all blocks, autograd would take a write to one for a change of the others.
            self._blocks.clear()
            parts = torch.empty(sum(sizes.values())).unsafe_split_with_sizes(list(sizes.values()))
            self._blocks = {m: part.view(-1, self.widths[m]) for m, part in zip(sizes, parts, strict=True)}
        tape = Tape(capacity, {module: self._blocks[module][: rows[module]] for module in self.widths})
        self._borrower = weakref.ref(tape)
        return tape
