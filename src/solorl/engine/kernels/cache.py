"""Keys and values for decoding, in three tiers, so that a shared prefix is stored and read once."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from solorl.engine.kernels.attention import Attend, TreeAttention, additive, attend_in_part
from solorl.engine.kernels.branches import BranchAttention
from solorl.engine.tree import TokenTree

_FIRST_ROOM = 16
SlotMapping = tuple[Tensor, Tensor]
"""The row in each seat, and the seat of each row."""


class CacheShape(NamedTuple):
    """The most rows at once, and the most tokens: shared by all prompts, in the rest of one, and sampled after it."""

    rows: int
    shared: int
    rest: int
    sampled: int
    device: torch.device


class Cache(Attend, Protocol):
    """Keys and values of rows that grow. Called as attention, it serves the tokens that `extend` laid out."""

    def prefill(self, tree: TokenTree, pieces: list[slice]) -> Iterator[Attend]:
        """Add a row for each of the tree's sequences, and yield the attention for each piece of its nodes.

        The pieces start after the shared prefix, if that is known.
        """

    def resume(
        self, tree: TokenTree, first: int, known: np.ndarray, layers: Iterable[Tensor], pieces: list[np.ndarray]
    ) -> Iterator[Attend]:
        """As `prefill`, from the node `first`. Each is in a piece, or `known` and in `layers`, as `read` gives."""

    def read(self, rows: np.ndarray, positions: np.ndarray) -> Iterator[Tensor]:
        """For each layer, the keys and values of those tokens: [kv heads, tokens, 2, size]."""

    def branch(self, parents: np.ndarray) -> None:
        """Make row i a copy of the row `parents[i]`."""

    def extend(self) -> np.ndarray | Tensor:
        """Lay out one more token for every row, and return its position."""


class DecodeCache:
    """Each row attends to the prefix of all prompts, to the rest of its own prompt, and to what it has sampled.

    Per layer, with keys before values: `shared` is [2, kv heads, tokens, size], `prompts` is
    [2, prompts, kv heads, tokens, size] and `own` is [2, slots, kv heads, tokens, size]. Row i lives in slot i.
    """

    def __init__(self, room: CacheShape) -> None:
        self.slots, self.shared_length, _, self.max_tokens, self.device = room
        self.shared: dict[int, Tensor] = {}
        self.prompts: dict[int, Tensor] = {}
        self.own: dict[int, Tensor] = {}
        self.prompt_lengths = np.zeros(0, np.int64)
        self.row_prompts = np.zeros(0, np.int64)
        self.row_lengths = np.zeros(0, np.int64)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def prefill(self, tree: TokenTree, pieces: list[slice]) -> Iterator[Attend]:
        pool = {layer: pad(states, (0, 0, 0, len(tree) - self.shared_length)) for layer, states in self.shared.items()}
        for piece in pieces:
            yield TreeAttention(tree, piece.start, piece.stop, pool)
        self._add_prompts(pool, tree.paths)

    def resume(
        self, tree: TokenTree, first: int, known: np.ndarray, layers: Iterable[Tensor], pieces: list[np.ndarray]
    ) -> Iterator[Attend]:
        pool, nodes = {}, self._tensor(known)
        for layer, states in enumerate(layers):
            pool[layer] = states.new_empty(2, len(states), len(tree), states.shape[3])
            pool[layer].index_copy_(2, nodes, states.permute(2, 0, 1, 3))
            if first:
                pool[layer][:, :, :first] = self.shared[layer]
        for piece in pieces:
            yield BranchAttention(tree, piece, pool)
        self._add_prompts(pool, tree.paths)

    def read(self, rows: np.ndarray, positions: np.ndarray) -> Iterator[Tensor]:
        prompts = self.row_prompts[rows]
        in_prompt = positions - self.shared_length
        in_own = in_prompt - self.prompt_lengths[prompts]
        tiers = (in_prompt >= 0).astype(int) + (in_own >= 0)
        places = np.stack([(0 * rows, positions), (prompts, in_prompt), (rows, in_own)])
        wanted = {tier: self._tensor(places[tier][:, tiers == tier]) for tier in np.unique(tiers)}
        order = self._tensor(tiers.argsort(kind="stable").argsort())
        for layer, shared in self.shared.items():
            states = shared[:, None], self.prompts[layer], self.own[layer]
            parts = [states[tier][:, sets, :, tokens] for tier, (sets, tokens) in wanted.items()]
            yield (torch.cat(parts)[order] if len(parts) > 1 else parts[0]).permute(2, 0, 1, 3)

    def _add_prompts(self, pool: dict[int, Tensor], paths: list[np.ndarray]) -> None:
        """Add a row for each prompt, whose nodes are `paths[i]` in a prefill's pool. Empties the pool."""
        self._drop_unused_prompts()
        rests = [path[self.shared_length :] for path in paths]
        self.row_prompts = np.concatenate([self.row_prompts, len(self.prompt_lengths) + np.arange(len(paths))])
        self.row_lengths = np.concatenate([self.row_lengths, np.zeros(len(paths), np.int64)])
        self.prompt_lengths = np.concatenate([self.prompt_lengths, [len(rest) for rest in rests]])
        width = int(self.prompt_lengths.max())
        nodes = self._tensor(np.stack([np.pad(rest, (0, width - len(rest))) for rest in rests]))
        for layer in list(pool):
            states = pool.pop(layer)
            added = states[:, :, nodes].transpose(1, 2)
            if layer not in self.shared:
                self.shared[layer] = states[:, :, : self.shared_length].clone()
                self.prompts[layer] = added.contiguous()
                room = min(_FIRST_ROOM, self.max_tokens)
                self.own[layer] = states.new_zeros(2, self.slots, states.shape[1], room, states.shape[3])
            else:
                kept = self.prompts[layer]
                self.prompts[layer] = torch.cat([pad(kept, (0, 0, 0, width - kept.shape[3])), added], 1)

    def _drop_unused_prompts(self) -> None:
        used, self.row_prompts = np.unique(self.row_prompts, return_inverse=True)
        self.prompt_lengths = self.prompt_lengths[used]
        width = self.prompt_lengths.max(initial=0)
        for layer, states in self.prompts.items():
            self.prompts[layer] = states[:, :, :, :width].index_select(1, self._tensor(used))

    def branch(self, parents: np.ndarray) -> None:
        """Only the rows that change their slot are copied."""
        self.row_prompts, self.row_lengths = self.row_prompts[parents], self.row_lengths[parents]
        moved = np.flatnonzero(parents != np.arange(len(parents)))
        if length := self.row_lengths[moved].max(initial=0):
            sources, targets = self._tensor(parents[moved]), self._tensor(moved)
            for states in self.own.values():
                states[:, targets, :, :length] = states[:, sources, :, :length]
        if len(np.unique(self.row_prompts)) <= 0.75 * len(self.prompt_lengths):
            self._drop_unused_prompts()

    def extend(self) -> Tensor:
        self.reserve(1)
        return self.step()

    def reserve(self, count: int) -> None:
        """Lay out `count` more tokens for every row. The steps through them all have the same shapes."""
        rows = len(self.row_prompts)
        self._own_lengths, self._rests = self._tensor(
            np.stack([self.row_lengths, self.prompt_lengths[self.row_prompts]])
        )
        self.row_lengths = self.row_lengths + count
        self._length = int(self.row_lengths.max())
        for layer, states in self.own.items():
            if (room := states.shape[3]) < self._length:
                self.own[layer] = pad(states, (0, 0, 0, max(self._length, min(2 * room, self.max_tokens)) - room))
        _, slots, groups, room, _ = next(iter(self.own.values())).shape
        lanes = (np.arange(2)[:, None, None] * slots + np.arange(rows)) * groups + np.arange(groups)[:, None]
        self._starts = self._tensor(lanes * room)
        in_order = np.array_equal(self.row_prompts, np.arange(len(self.prompt_lengths)))
        self._seating = None if in_order else self._seat()

    def step(self) -> Tensor:
        """Move on to the next reserved token and return its positions, by the device's work alone."""
        self._written = (self._starts + self._own_lengths).flatten()
        self._own_lengths.add_(1)
        self._masks: dict[int | None, list[Tensor]] = {}
        return self._rests + self._own_lengths + (self.shared_length - 1)

    def _seat(self) -> SlotMapping:
        """Put side by side the rows of each prompt. Every prompt gets as many seats as the one with the most rows."""
        owners = self.row_prompts
        ranks = np.tril(owners[:, None] == owners, -1).sum(1)
        seats = owners * (ranks.max() + 1) + ranks
        seated = np.zeros(len(self.prompt_lengths) * (ranks.max() + 1), np.int64)
        seated[seats] = np.arange(len(seats))
        return self._tensor(seated), self._tensor(seats)

    def _tier_masks(self, window: int | None, width: int, dtype: torch.dtype) -> list[Tensor]:
        """For each tier, [sets of keys, 1, seats, keys], from how far behind its query each key stands."""
        rest, own = self._rests[:, None], self._own_lengths[:, None]
        shared, prompt, sampled = (
            torch.arange(n, device=self.device) for n in (self.shared_length, width, self._length)
        )
        behind = [
            own - 1 + rest + self.shared_length - shared,
            (own - 1 + rest - prompt).masked_fill(prompt >= rest, -1),
            own - 1 - sampled,
        ]
        masks = [additive((each >= 0) & (each < window) if window else each >= 0, dtype) for each in behind]
        if self._seating:
            masks[1] = masks[1][self._seating[0]]
        sets = 1, len(self.prompt_lengths), len(own)
        return [mask.unflatten(0, (count, 1, -1)) for mask, count in zip(masks, sets, strict=True)]

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        _, _, rows, size = key.shape
        shared, prompts, own = self.shared[layer], self.prompts[layer], self.own[layer]
        own.view(-1, size).index_copy_(0, self._written, torch.cat([key, value]).reshape(-1, size))
        if window not in self._masks:
            self._masks[window] = self._tier_masks(window, prompts.shape[3], query.dtype)
        query = query[0].transpose(0, 1)
        tiers = (shared[:, None], None), (prompts, self._seating), (own[:, :rows, :, : self._length], None)
        parts = [
            _read(query, states, seating, mask, scale, cap)
            for (states, seating), mask in zip(tiers, self._masks[window], strict=True)
            if states.shape[3]
        ]
        outputs, totals = (torch.stack(each) for each in zip(*parts, strict=True))
        return outputs.mul_(totals.softmax(0)[..., None]).sum(0, keepdim=True)


def _read(
    query: Tensor, states: Tensor, seating: SlotMapping | None, mask: Tensor, scale: float, cap: float | None
) -> tuple[Tensor, Tensor]:
    """query: [rows, heads, size], states: [2, sets, kv heads, keys, size] -> as `attend_in_part`, by row and head."""
    (_, heads, size), (_, sets, groups, _, _) = query.shape, states.shape
    seated = query.index_select(0, seating[0]) if seating else query
    key, value = states.unbind()
    if seated.shape[0] == sets:
        # With one row to a set, the heads that read the same keys are multiplied together in the place of rows.
        output, total = attend_in_part(seated.view(sets, groups, -1, size), key, value, mask, scale, cap)
    else:
        seated = seated.view(sets, -1, heads, size).transpose(1, 2)
        output, total = (each.transpose(1, 2) for each in attend_in_part(seated, key, value, mask, scale, cap))
    output, total = output.reshape(-1, heads, size), total.reshape(-1, heads)
    return (output.index_select(0, seating[1]), total.index_select(0, seating[1])) if seating else (output, total)
