"""Keys and values for decoding, in three tiers, so that a shared prefix is stored and read once."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from solorl.backends.local.attention import additive

_FIRST_ROOM = 16
Seating = tuple[Tensor, Tensor]
"""The lane in each seat, and the seat of each lane. A lane is one row's queries for one kv head."""


class DecodeCache:
    """Each row attends to the prefix of all prompts, to the rest of its own prompt, and to what it has sampled.

    Per layer, with keys before values: `shared` is [2, kv heads, tokens, size], `prompts` is
    [2, prompts, kv heads, tokens, size] and `own` is [2, slots, kv heads, tokens, size]. Row i lives in slot i.
    """

    def __init__(self, shared_length: int, slots: int, max_tokens: int, device: torch.device) -> None:
        self.shared_length, self.slots, self.max_tokens, self.device = shared_length, slots, max_tokens, device
        self.shared: dict[int, Tensor] = {}
        self.prompts: dict[int, Tensor] = {}
        self.own: dict[int, Tensor] = {}
        self.prompt_lengths = np.zeros(0, np.int64)
        self.row_prompts = np.zeros(0, np.int64)
        self.row_lengths = np.zeros(0, np.int64)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def add_prompts(self, pool: dict[int, Tensor], paths: list[np.ndarray]) -> None:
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
        """Make row i a copy of the row `parents[i]`. Only the rows that change their slot are copied."""
        self.row_prompts, self.row_lengths = self.row_prompts[parents], self.row_lengths[parents]
        moved = np.flatnonzero(parents != np.arange(len(parents)))
        if length := self.row_lengths[moved].max(initial=0):
            sources, targets = self._tensor(parents[moved]), self._tensor(moved)
            for states in self.own.values():
                states[:, targets, :, :length] = states[:, sources, :, :length]
        if len(np.unique(self.row_prompts)) <= 0.75 * len(self.prompt_lengths):
            self._drop_unused_prompts()

    def extend(self) -> np.ndarray:
        """Lay out one more token for every row, and return its position."""
        rows = len(self.row_prompts)
        self.row_lengths = self.row_lengths + 1
        self._length = int(self.row_lengths.max())
        for layer, states in self.own.items():
            if (room := states.shape[3]) < self._length:
                self.own[layer] = pad(states, (0, 0, 0, min(room, self.max_tokens - room)))
        _, slots, groups, room, _ = next(iter(self.own.values())).shape
        lanes = (np.arange(2)[:, None, None] * slots + np.arange(rows)) * groups + np.arange(groups)[:, None]
        self._written = self._tensor((lanes * room + self.row_lengths - 1).ravel())
        self._seatings = [self._seat(np.zeros(rows, np.int64), 1, groups), None, None]
        if not np.array_equal(self.row_prompts, np.arange(len(self.prompt_lengths))):
            self._seatings[1] = self._seat(self.row_prompts, len(self.prompt_lengths), groups)
        self._masks: dict[int | None, Tensor] = {}
        return self.shared_length + self.prompt_lengths[self.row_prompts] + self.row_lengths - 1

    def _seat(self, owners: np.ndarray, count: int, groups: int) -> Seating:
        """Put side by side the lanes that read the same keys. Row i reads those of `owners[i]`, one of `count`."""
        ranks = np.tril(owners[:, None] == owners, -1).sum(1)
        seats = ((owners[:, None] * groups + np.arange(groups)) * (ranks.max() + 1) + ranks[:, None]).ravel()
        seated = np.zeros(count * groups * (ranks.max() + 1), np.int64)
        seated[seats] = np.arange(len(seats))
        return self._tensor(seated), self._tensor(seats)

    def _mask(self, window: int | None, width: int, groups: int, dtype: torch.dtype) -> Tensor:
        """[lanes, 1, keys of the three tiers], from how far behind the query each key stands."""
        rest, own = self.prompt_lengths[self.row_prompts, None], self.row_lengths[:, None]
        behind = [
            own - 1 + rest + self.shared_length - np.arange(self.shared_length),
            np.where(np.arange(width) < rest, own - 1 + rest - np.arange(width), -1),
            own - 1 - np.arange(self._length),
        ]
        distance = np.concatenate(behind, 1).repeat(groups, 0)
        return additive(self._tensor((distance >= 0) & (distance < (window or np.inf))), dtype)[:, None]

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        _, groups, rows, size = key.shape
        own = self.own[layer]
        own.view(-1, size).index_copy_(0, self._written, torch.cat([key, value]).reshape(-1, size))
        tiers = self.shared[layer], self.prompts[layer].flatten(1, 2), own[:, :rows, :, : self._length].flatten(1, 2)
        widths = [tier.shape[2] for tier in tiers]
        if window not in self._masks:
            self._masks[window] = self._mask(window, widths[1], groups, query.dtype)

        query = (query.transpose(1, 2) * scale).reshape(rows * groups, -1, size)
        seated = list(zip(tiers, self._seatings, strict=True))
        scores = torch.cat([_product(query, tier[0].mT, seating) for tier, seating in seated], -1)
        if cap:
            scores = torch.tanh(scores / cap) * cap
        weights = scores.add_(self._masks[window]).softmax(-1, dtype=torch.float32).to(query.dtype)
        parts = zip(weights.split_with_sizes(widths, -1), seated, strict=True)
        first, second, third = (_product(part, tier[1], seating) for part, (tier, seating) in parts)
        return third.add_(second).add_(first).view(1, rows, -1, size)


def _product(left: Tensor, right: Tensor, seating: Seating | None) -> Tensor:
    """left: [lanes, queries, n], right: [sets of keys, n, m] -> [lanes, queries, m]. Without seating, a set a lane."""
    if seating is None:
        return torch.bmm(left, right)
    (seated, seats), (sets, inner, outer), queries = seating, right.shape, left.shape[1]
    places = seated.shape[0]
    product = torch.bmm(left.index_select(0, seated).view(sets, places // sets * queries, inner), right)
    return product.view(places, queries, outer).index_select(0, seats)
