"""What the tuned and the batched path have in common: the budget, and log-probabilities from hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import psutil
import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from solorl import progress
from solorl.backends.local.head import Head
from solorl.backends.local.kernels import Kernels
from solorl.backends.local.projections import Projection
from solorl.backends.local.settings import LocalSettings
from solorl.backends.local.tape import Tape
from solorl.records import Datum, Tokens

BURST, GRAPH_BURST = 8, 64
"""A rollout that ends wastes the rest of its burst, and a graph is recorded anew for each."""


@dataclass
class Budget:
    memory: float
    """Bytes for cached keys and values, and again for kept activations."""
    tokens: int
    rows: int
    """Rollouts that are decoded at once."""

    @classmethod
    def of(cls, settings: LocalSettings, device: torch.device) -> "Budget":
        # From the total and not from what is free, so that a replayed update is split as the live one was.
        memory = settings.memory_gb * 1e9 if settings.memory_gb else total_memory(device) / 3
        tokens, rows = (1024, 128) if device.type == "cpu" else (8192, 512)
        return cls(memory, settings.token_budget or tokens, rows)

    def halve(self) -> None:
        self.memory, self.tokens, self.rows = self.memory / 2, max(1, self.tokens // 2), max(1, self.rows // 2)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.is_file() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else 1 << 62)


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

    def __init__(self, model: Any, settings: LocalSettings, kernels: Kernels) -> None:
        self.model, self.settings, self.kernels = model, settings, kernels
        self.device: torch.device = model.device
        self.budget = Budget.of(settings, self.device)
        self.layers = torch.nn.ModuleList(m for m in model.modules() if isinstance(m, GradientCheckpointingLayer))
        self.projections: list[Projection] = []
        self._stale = True

    @property
    def can_pack(self) -> bool:
        """Packing may hold the weights twice, and its kernels are for float32 on a CPU."""
        roomy = sum(weight.nbytes for weight in self.layers.parameters()) < total_memory(self.device) / 4
        return roomy and self.device.type == "cpu" and self.model.dtype == torch.float32

    def packed_forwards(self) -> list[tuple[Any, Callable]]:
        """The linear layers that `projections` stand in for, each with a `forward` by the current weights."""
        if self._stale:
            for projection in self.projections:
                projection.refresh()
            self._stale = False
        return [pair for projection in self.projections for pair in projection.forwards()]

    @abstractmethod
    def decoder(
        self, prompts: list[Tokens], rollouts: int, max_tokens: int, tape: Tape | None
    ) -> AbstractContextManager[Decoder]:
        """A decoder for `rollouts` continuations of the sorted, distinct `prompts`."""

    @abstractmethod
    def forwards(self, sequences: Sequence[Tokens], tape: Tape | None) -> Iterator[Forward]:
        """Forward passes that cover `sequences`. Run a pass's backward pass before asking for the next."""

    def new_tape(self, prompts: Sequence[Tokens], max_tokens: int) -> Tape | None:
        """A tape for sampling one rollout of each prompt, if this engine can use one of that size."""
        return None

    def compact(self) -> None:  # noqa: B027
        """Hold the model's frozen weights in less memory, with the same values. No other engine may share them."""

    def weights_changed(self) -> None:
        """Call this after any change to the model's weights."""
        self._stale = True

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
        total = 0.0
        with torch.set_grad_enabled(loss is not None):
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
