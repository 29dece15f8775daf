"""From hidden states to tokens and log-probabilities. Logits exist only a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

from solorl.engine.kernels.native.weights import PackedWeight
from solorl.engine.kernels.products import multiply
from solorl.engine.kernels.sets import NATIVE, TORCH, Kernels
from solorl.errors import Diverged

_CHUNK_BYTES = {"cpu": 32 << 20, "cuda": 128 << 20}
"""At least this many. On a CPU that is too large for glibc's heap, which chunk after chunk would fragment by GBs."""
_BLOCK = 256


class Head:
    """`transform` maps hidden states to logits, for a model that does more than multiply by its output layer."""

    def __init__(
        self, layer: Any, transform: Callable[[Tensor], Tensor] | None = None, kernels: Kernels = TORCH
    ) -> None:
        weight = layer.weight
        self.layer, self.transform = layer, transform
        self.kernels = NATIVE if isinstance(weight, PackedWeight) and not kernels.native else kernels
        self.chunk_rows = -(-_CHUNK_BYTES[weight.device.type] // (len(weight) * weight.dtype.itemsize))
        plain = not transform and weight.is_cpu and weight.dtype == torch.float32
        self._product = self.kernels.pack_head(weight, layer.bias) if plain else None
        # A new tensor of this size would cost a page fault for every 4 KB.
        self._workspace = torch.empty(self.chunk_rows if plain else 0, len(weight))

    def logits(self, hidden: Tensor) -> Tensor:
        """hidden: [rows, width] -> [rows, vocabulary] in float32."""
        if self.transform:
            return self.transform(hidden).float()
        if self._product and not torch.is_grad_enabled():
            return self._product(hidden, None)
        return multiply(hidden.to(self.layer.weight.dtype), self.layer.weight, self.layer.bias).float()

    def _tempered(self, hidden: Tensor, temperature: float) -> Tensor:
        """hidden: [rows, width] -> logits over the temperature [rows, vocabulary], until the next call."""
        if not self._product or torch.is_grad_enabled():
            logits = self.logits(hidden)
            return logits if temperature in (0, 1) else logits / temperature
        logits = self._product(hidden, self._workspace[: len(hidden)])
        return logits if temperature in (0, 1) else logits.div_(temperature)

    def table(self, hidden: Tensor, temperature: float) -> Tensor:
        """hidden: [rows, width] -> log-probabilities [rows, vocabulary]. The next call may write over them."""
        logits = self._tempered(hidden, temperature)
        return logits.log_softmax(-1) if logits.requires_grad else torch.log_softmax(logits, -1, out=logits)

    def chunks(self, hidden: Tensor, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield distinct rows of `hidden`, the entries of `rows` that name them, and each entry's row in the chunk."""
        distinct, inverse = np.unique(rows, return_inverse=True)
        chosen = hidden.index_select(0, torch.as_tensor(distinct, device=hidden.device))
        for number, chunk in enumerate(chosen.split(self.chunk_rows)):
            entries = np.flatnonzero(inverse // self.chunk_rows == number)
            places = inverse[entries] - number * self.chunk_rows
            yield chunk, torch.as_tensor(entries, device=hidden.device), torch.as_tensor(places, device=hidden.device)

    def logprobs(self, hidden: Tensor, rows: np.ndarray, targets: Any, temperature: float) -> Tensor:
        """The log-probability of `targets[i]` after `hidden[rows[i]]`, with a gradient if one is being recorded."""
        if not len(rows):
            return hidden.new_zeros(0, dtype=torch.float32)
        targets = torch.as_tensor(targets, device=hidden.device)
        frozen = not self.transform and not self.layer.weight.requires_grad and hidden.dtype == torch.float32
        values, order = [], []
        for chunk, entries, places in self.chunks(hidden, rows):
            arguments = chunk, places, targets[entries], temperature
            if not torch.is_grad_enabled():
                values.append(self._logprobs(*arguments))
            elif frozen:
                values.append(_FrozenLogprobs.apply(self, *arguments))
            else:
                values.append(checkpoint(self._logprobs, *arguments, use_reentrant=False, preserve_rng_state=False))
            order.append(entries)
        return torch.cat(values)[torch.cat(order).argsort()]

    def _logprobs(self, hidden: Tensor, places: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return self.table(hidden, temperature)[places, targets]

    def draw(
        self, hidden: Tensor, rows: np.ndarray, uniforms: np.ndarray, temperature: float
    ) -> tuple[list[int], list[float]]:
        """Draw a token after `hidden[rows[i]]` with the two numbers `uniforms[i]`. Gives ids and log-probabilities."""
        tokens = torch.empty(len(rows), dtype=torch.long, device=hidden.device)
        logprobs = torch.empty(len(rows), device=hidden.device)
        numbers = torch.as_tensor(uniforms, device=hidden.device)
        for chunk, entries, places in self.chunks(hidden, rows):
            tokens[entries], logprobs[entries] = self._draw(chunk, places, numbers[entries], temperature)
        require_finite(logprobs)
        return tokens.tolist(), logprobs.tolist()

    def draw_each(self, hidden: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """As `draw`, with one token for each row, and with nothing sent to the host or from it."""
        pairs = zip(hidden.split(self.chunk_rows), uniforms.split(self.chunk_rows), strict=True)
        drawn = [self._draw(h, torch.arange(len(h), device=h.device), numbers, temperature) for h, numbers in pairs]
        return torch.cat([tokens for tokens, _ in drawn]), torch.cat([logprobs for _, logprobs in drawn])

    def _draw(self, hidden: Tensor, places: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        logits = self._tempered(hidden, temperature)
        likeliest = None if temperature else logits.argmax(-1)[places]
        table = torch.softmax(logits, -1, out=logits)
        drawn = _invert(table, places, uniforms) if likeliest is None else likeliest
        return drawn, table[places, drawn.clamp_(max=table.shape[1] - 1)].log()


def require_finite(logprobs: Tensor) -> None:
    if not logprobs.isfinite().all():
        raise Diverged("The model's logits are not finite. Check its weights, or lower optimizer.lr.")


def _invert(probabilities: Tensor, places: Tensor, uniforms: Tensor) -> Tensor:
    """Invert the distribution in two stages: a block of the vocabulary, then a token in it.

    One long running sum would be slower, and rounding in it would move draws between the tail's tiny intervals, so
    that the same seed gave other tokens in another batch.
    """
    if spare := -probabilities.shape[1] % _BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, spare))
    blocks = probabilities.view(len(probabilities), -1, _BLOCK)
    block = _quantile(blocks.sum(-1)[places], uniforms[:, :1])
    return block * _BLOCK + _quantile(blocks[places, block], uniforms[:, 1:])


def _quantile(weights: Tensor, uniform: Tensor) -> Tensor:
    totals = weights.double().cumsum(-1)
    return (totals <= uniform * totals[:, -1:]).sum(-1).clamp_(max=weights.shape[1] - 1)


class _FrozenLogprobs(torch.autograd.Function):
    """Under a frozen head, d log p / d hidden is the target's row less the expected row, so no logits are kept."""

    @staticmethod
    def forward(ctx: Any, head: Head, hidden: Tensor, places: Tensor, targets: Tensor, temperature: float) -> Tensor:
        table = head.table(hidden, temperature)
        logprobs = table[places, targets]
        expected = head.kernels.matmul(table.exp_(), head.layer.weight)
        ctx.rows = len(hidden)
        ctx.save_for_backward(places, (embedding(targets, head.layer.weight) - expected[places]) / (temperature or 1))
        return logprobs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        places, slopes = ctx.saved_tensors
        total = slopes.new_zeros(ctx.rows, slopes.shape[1]).index_add_(0, places, slopes * gradient[:, None])
        return None, total, None, None, None
