"""What the tuned and the batched path have in common: the budget, and log-probabilities from hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from solorl import progress
from solorl.engine.head import Head
from solorl.engine.kept import KeptKeys
from solorl.engine.kernels.gpu import Adapted
from solorl.engine.kernels.native.weights import PackedWeight, held_bytes
from solorl.engine.kernels.sets import Kernels
from solorl.engine.memory import LIBRARIES, total_memory, trained_bytes
from solorl.engine.options import EngineOptions
from solorl.engine.projections import Projection
from solorl.engine.tape import Tape
from solorl.records import Datum, Tokens

BURST, GRAPH_BURST = 8, 64
"""A rollout that ends wastes the rest of its burst, and a graph is recorded anew for each."""
_SHARE_OF_WHAT_IS_LEFT = 0.4
"""Beside the weights and their optimizer: for cached keys, and again for activations. The rest is for one pass."""


@dataclass
class Budget:
    memory: float
    """Bytes for cached keys and values, and again for kept activations."""
    tokens: int
    """Of a pass. This alone decides how an update is split, and so how its sums are rounded."""
    rows: int
    """Rollouts that are decoded at once."""
    prefill: int
    """Tokens of a pass over prompts, in sampling."""
    taped: float = 1.0
    """The share of `memory` that activations may take."""

    @classmethod
    def of(cls, settings: EngineOptions, model: Any) -> "Budget":
        # From the total and not from what is free, so that one machine always samples in the same batches.
        total = total_memory(model.device)
        held = sum(w.numel() * trained_bytes(w.dtype) if w.requires_grad else held_bytes(w) for w in model.parameters())
        left = max(total - held / shards(model) - LIBRARIES, total / 20)
        memory = min(settings.memory_gb * 1e9 if settings.memory_gb else total / 3, _SHARE_OF_WHAT_IS_LEFT * left)
        tokens, rows = (1024, 128) if model.device.type == "cpu" else (8192, 512)
        tokens = settings.token_budget or tokens
        return cls(memory, tokens, rows, tokens)

    def halve(self, sampling: bool) -> None:
        """Only the part that ran out of memory."""
        if sampling:
            self.memory, self.rows, self.prefill = self.memory / 2, max(1, self.rows // 2), max(1, self.prefill // 2)
        else:
            self.tokens, self.taped = max(1, self.tokens // 2), self.taped / 2


def shards(model: Any) -> int:
    """The workers that share its weights. Among several, a layer's are there only while it runs, and cannot be kept."""
    return next((weight.device_mesh.size() for weight in model.parameters() if hasattr(weight, "device_mesh")), 1)


def can_pack(layers: Any, model: Any, kernels: Kernels) -> bool:
    """Packing copies the weights that the model does not hold packed, and its kernels are for float32 on a CPU."""
    if shards(model) > 1:
        return False
    held = PackedWeight if kernels.native else ()
    copied = sum(weight.nbytes for weight in layers.parameters() if not isinstance(weight, held))
    return copied < total_memory(model.device) / 4 and model.device.type == "cpu" and model.dtype == torch.float32


@contextmanager
def replaced_forwards(forwards: Sequence[tuple[Any, Callable]]) -> Iterator[None]:
    """Give modules another `forward` for the length of the block."""
    for module, forward in forwards:
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, _ in forwards:
            del vars(module)["forward"]


@contextmanager
def _fixed_order() -> Iterator[None]:
    """A GPU otherwise adds in whatever order its threads arrive, and a replayed update would have other bits."""
    options: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error")
    options.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        options.fill_uninitialized_memory = fills


class Scored(NamedTuple):
    """A sequence to score. `targets[i]` is predicted at the i-th of the last `len(targets)` inputs."""

    inputs: Tokens
    targets: Tokens

    @classmethod
    def of(cls, datum: Datum) -> "Scored":
        return cls(datum.prompt_ids + datum.sampled_ids[:-1], datum.sampled_ids)


class Forward(NamedTuple):
    """Final hidden states [n, width] of some sequences, and the row in them of each sequence's every token."""

    indices: list[int]
    hidden: Tensor
    paths: Sequence[np.ndarray]


class Decoder(Protocol):
    """A batch of sequences that grow a token at a time."""

    capacity: int
    continuous: bool
    """Whether prompts can join while other rows are running."""

    def admit(self, prompts: list[Tokens]) -> tuple[Tensor, Sequence[np.ndarray]]:
        """Add a row for each prompt. Returns hidden states, and the row in them of each prompt's every token."""

    def advance(self, parents: np.ndarray, tokens: list[int]) -> Tensor | None:
        """Make row i the row `parents[i]` followed by `tokens[i]`. Returns [rows, width], or None for no rows."""


class BurstDecoder(Decoder, Protocol):
    """One that can take its tokens from the device."""

    def reserve(self, parents: np.ndarray, count: int) -> None:
        """Make row i a copy of the row `parents[i]`, to be followed by exactly `count` steps."""

    def step(self, tokens: Tensor) -> Tensor:
        """tokens: [rows] -> [rows, width]."""


class Engine(ABC):
    """Runs a transformers causal model, whose linear layers may carry LoRA."""

    path: str
    head: Head
    burst = 0
    """Tokens to draw before the host looks at them, which needs a `BurstDecoder`. With 0, it looks at each."""
    graphs = False
    """Whether a burst's steps are replayed as a CUDA graph."""
    kept: KeptKeys | None = None
    """Of the last sampling call, if the next may continue it."""

    def __init__(self, model: Any, settings: EngineOptions, kernels: Kernels) -> None:
        self.model, self.settings, self.kernels = model, settings, kernels
        self.device: torch.device = model.device
        self.budget = Budget.of(settings, model)
        layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
        self.layers: Any = torch.nn.ModuleList(layers)
        self.projections: list[Projection] = []
        self.adapted = [Adapted(module) for module in self.layers.modules() if kernels.gpu and Adapted.suits(module)]
        self.ordered = not kernels.native
        """Whether torch must sum a gradient in a fixed order. The native kernels always do."""
        self._stale = True
        # cuDNN would build a plan for every new shape, and nearly every pass brings some.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def packed_forwards(self) -> list[tuple[Any, Callable]]:
        """The linear layers that have a stand-in, each with a `forward` by the current weights."""
        if self._stale:
            for projection in self.projections:
                projection.refresh()
            for layer in self.adapted:
                layer.refresh()
            self._stale = False
        forwards = [pair for projection in self.projections for pair in projection.forwards()]
        return forwards + [(layer.module, layer) for layer in self.adapted]

    @abstractmethod
    def decoder(
        self, prompts: list[Tokens], rollouts: int, max_tokens: int, tape: Tape | None
    ) -> AbstractContextManager[Decoder]:
        """A decoder for `rollouts` continuations of the sorted, distinct `prompts`."""

    @abstractmethod
    def forwards(self, sequences: Sequence[Tokens], tape: Tape | None) -> Iterator[Forward]:
        """Forward passes that cover `sequences`. Run a pass's backward pass before asking for the next."""

    def new_tape(self, prompts: Sequence[Tokens], max_tokens: int, grows: bool = False) -> Tape | None:
        """A tape for one rollout of each prompt, if this engine can use one. One that `grows` serves later turns."""
        return None

    def weights_changed(self) -> None:
        """Call this after any change to the model's weights."""
        self._stale, self.kept = True, None

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def logprobs(
        self,
        items: Sequence[Scored],
        temperature: float,
        loss: Callable[[int, Tensor], Tensor] | None = None,
        tape: Tape | None = None,
    ) -> tuple[list[list[float]], float]:
        """Each item's log-probabilities, and the sum of `loss(index, logprobs)`, whose gradient is accumulated."""
        results: list[list[float]] = [[] for _ in items]
        progress.follow(results, "sequences", done=bool)
        total, self.kept = 0.0, None  # its memory is needed
        with torch.set_grad_enabled(loss is not None), _fixed_order() if loss and self.ordered else nullcontext():
            for indices, hidden, paths in self.forwards([item.inputs for item in items], tape):
                counts = [len(items[index].targets) for index in indices]
                rows = np.concatenate([path[len(path) - count :] for path, count in zip(paths, counts, strict=True)])
                targets = [token for index in indices for token in items[index].targets]
                values = self.head.logprobs(hidden, rows, targets, temperature).split(counts)
                if loss:
                    part = torch.stack([loss(*pair) for pair in zip(indices, values, strict=True)]).double().sum()
                    part.backward()
                    total += part.item()
                for index, value in zip(indices, values, strict=True):
                    results[index] = value.tolist()
        return results, total
