"""The batched path, for any causal model: padded batches through its own forward pass and its own cache."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from solorl.engine.base import BURST, Decoder, Engine, Forward, can_pack, replaced_forwards
from solorl.engine.head import Head
from solorl.engine.kernels.sets import TORCH, Kernels
from solorl.engine.options import EngineOptions
from solorl.engine.projections import single_projections
from solorl.engine.tape import Tape
from solorl.records import Tokens

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class BatchedEngine(Engine):
    """With `cached`, decoding keeps the model's state and pads prompts on the left. Without, each token is a whole
    forward pass padded on the right, which is slow but right for every causal model.
    """

    def __init__(self, model: Any, settings: EngineOptions, cached: bool, kernels: Kernels = TORCH) -> None:
        super().__init__(model, settings, kernels)
        if kernels.native and can_pack(self.layers, model, kernels):
            self.projections = single_projections(self.layers, kernels)
        self.cached, self.path = cached, "batched" if cached else "batched, without a cache"
        self.burst = BURST if cached and self.device.type == "cuda" else 0
        self._any_token = self.tensor([[0]])
        self.arguments = inspect.signature(model.forward).parameters
        self._output_layer = model.get_output_embeddings()
        transform: Callable[[Tensor], Tensor] | None = None
        with torch.no_grad():
            width = self._output_layer.weight.shape[1]
            hidden = torch.linspace(-30, 30, width, device=self.device, dtype=model.dtype)[None]
            if not torch.equal(self._own_logits(hidden).float(), self._output_layer(hidden).float()):
                transform = self._own_logits
            elif type(self._output_layer) is not torch.nn.Linear:
                transform = self._output_layer
        self.head = Head(self._output_layer, transform, kernels)

    def _own_logits(self, hidden: Tensor) -> Tensor:
        """Whatever the model does after its output layer (a scale, a cap), by handing that layer `hidden`."""
        with self._output_layer.register_forward_pre_hook(lambda _, inputs: (hidden[None],)):
            return self.model(input_ids=self._any_token, use_cache=False).logits[0]

    def run(self, input_ids: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """input_ids: [rows, tokens] -> what the output layer would get, [rows, tokens, width], and the output."""
        seen = []

        def intercept(module: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
            seen.append(arguments[0])
            return (arguments[0][:1, :1],)

        with self._output_layer.register_forward_pre_hook(intercept):
            output = self.model(input_ids=input_ids, **inputs)
        return seen[0], output

    def whole(self, sequences: Sequence[Tokens]) -> tuple[Tensor, list[np.ndarray]]:
        """Padding on the right needs no mask: in a causal model, no real token can see it."""
        width = max(map(len, sequences))
        ids = self.tensor([[*sequence, *[0] * (width - len(sequence))] for sequence in sequences])
        hidden, _ = self.run(ids, attention_mask=torch.ones_like(ids), use_cache=False)
        return hidden.flatten(0, 1), [row * width + np.arange(len(each)) for row, each in enumerate(sequences)]

    def forwards(self, sequences: Sequence[Tokens], tape: Tape | None) -> Iterator[Forward]:
        waiting = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        # transformers' own switch works only in training mode, which would turn dropout on.
        recompute = self.settings.gradient_checkpointing and torch.is_grad_enabled()
        recomputed = [(m, partial(checkpoint, m.forward, use_reentrant=False)) for m in self.layers if recompute]
        with replaced_forwards([*recomputed, *self.packed_forwards()]):
            while waiting:
                count = max(1, self.budget.tokens // len(sequences[waiting[0]]))
                part, waiting = waiting[:count], waiting[count:]
                yield Forward(part, *self.whole([sequences[index] for index in part]))

    @contextmanager
    def decoder(self, prompts: list[Tokens], rollouts: int, max_tokens: int, tape: Tape | None) -> Iterator[Decoder]:
        longest = max(map(len, prompts))
        if not self.cached:
            yield _RepeatingDecoder(self, max(1, 4 * self.budget.prefill // (longest + max_tokens)))
            return
        first, second = self._cache_bytes
        row_bytes = max(1, first + (second - first) * (longest + max_tokens))
        # A prefill holds a few activations of every prompt token at once, which the token budget bounds loosely.
        rows = min(self.budget.memory / row_bytes, 16 * self.budget.prefill / longest)
        with replaced_forwards(self.packed_forwards()):
            yield _CachedDecoder(self, max(1, min(int(rows), self.budget.rows)))

    @cached_property
    def _cache_bytes(self) -> list[int]:
        """One rollout's cache after one token and after two. Keys grow, and a recurrent state does not."""
        decoder, sizes = _CachedDecoder(self, 1), []
        for prompt in (0,), (0, 0):
            decoder.admit([prompt])
            sizes.append(_tensor_bytes(decoder.cache))
        return sizes


def _tensor_bytes(holder: Any, depth: int = 5) -> int:
    if isinstance(holder, Tensor):
        return holder.nbytes
    if not isinstance(holder, list | tuple):
        holder = (holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})).values()
    return sum(_tensor_bytes(part, depth - 1) for part in holder) if depth else 0


class _CachedDecoder:
    """Prefills each distinct prompt once, and copies its cached state to the rollouts that continue it."""

    continuous = False

    def __init__(self, engine: BatchedEngine, capacity: int) -> None:
        self.engine, self.capacity = engine, capacity
        self.cache: Any = None
        self._name = next(name for name in _CACHE_NAMES if name in engine.arguments)

    def admit(self, prompts: list[Tokens]) -> tuple[Tensor, Sequence[np.ndarray]]:
        width = max(map(len, prompts))
        self.cache = None
        self._mask = self.engine.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        hidden = self._run(self.engine.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts]))
        return hidden.flatten(0, 1), [(row + 1) * width + np.arange(-len(p), 0) for row, p in enumerate(prompts)]

    def advance(self, parents: np.ndarray, tokens: list[int]) -> Tensor | None:
        if not tokens:
            return None
        self.reserve(parents, 1)
        return self.step(self.engine.tensor(tokens))

    def reserve(self, parents: np.ndarray, count: int) -> None:
        if not np.array_equal(parents, np.arange(len(self._mask))):
            self.cache.reorder_cache(self.engine.tensor(parents))
            self._mask = self._mask[self.engine.tensor(parents)]

    def step(self, tokens: Tensor) -> Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._run(tokens[:, None])[:, 0]

    def _run(self, ids: Tensor) -> Tensor:
        inputs: dict[str, Any] = {self._name: self.cache, "use_cache": True}
        # A purely recurrent model needs the mask only while there is padding among its inputs.
        if self.cache is None or hasattr(self.engine.model.config.get_text_config(), "num_attention_heads"):
            inputs["attention_mask"] = self._mask
        if "position_ids" in self.engine.arguments:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp_(min=0)[:, -ids.shape[1] :]
        hidden, output = self.engine.run(ids, **inputs)
        self.cache = output[self._name]
        return hidden


class _RepeatingDecoder:
    continuous = False

    def __init__(self, engine: BatchedEngine, capacity: int) -> None:
        self.engine, self.capacity = engine, capacity
        self._rows: list[Tokens] = []

    def admit(self, prompts: list[Tokens]) -> tuple[Tensor, Sequence[np.ndarray]]:
        self._rows = prompts
        return self.engine.whole(prompts)

    def advance(self, parents: np.ndarray, tokens: list[int]) -> Tensor | None:
        self._rows = [(*self._rows[parent], token) for parent, token in zip(parents, tokens, strict=True)]
        if not tokens:
            return None
        hidden, paths = self.engine.whole(self._rows)
        return hidden[[path[-1] for path in paths]]
