"""A client's LoRA weights: those in training, and those that a sampler keeps."""

import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from solorl.backends.local import optimizers

WEIGHTS_FILE, OPTIMIZER_FILE = "adapter_model.safetensors", "optimizer.safetensors"


@dataclass(frozen=True)
class Snapshot:
    """Weights that never change: those in `file`, or the base model's. Equal versions are equal weights."""

    version: str = "base"
    rank: int | None = None
    file: Path | None = None

    def tensors(self) -> Mapping[str, Tensor]:
        return load_file(self.file) if self.file else {}


class Adapter:
    """One client's weights, gradients and optimizer."""

    def __init__(self, config: Any, tensors: Mapping[str, Tensor]) -> None:
        self.config, self.rank, self.version = config, config.r, uuid.uuid4().hex
        self.weights = {name: torch.nn.Parameter(tensor.detach().clone()) for name, tensor in tensors.items()}
        self.optimizer = torch.optim.AdamW(self.weights.values(), fused=True)
        self.loss = 0.0

    def tensors(self) -> Mapping[str, Tensor]:
        return self.weights

    def step(self, max_norm: float, **adam: Any) -> float | None:
        """Apply and clear the gradients. Returns their norm, or None if anything was not finite and nothing changed."""
        norm = torch.nn.utils.get_total_norm([w.grad for w in self.weights.values() if w.grad is not None])
        finite = math.isfinite(self.loss) and bool(norm.isfinite())
        if finite:
            if max_norm:
                torch.nn.utils.clip_grads_with_norm_(self.weights.values(), max_norm, norm)
            self.optimizer.param_groups[0].update(adam)
            self.version = uuid.uuid4().hex
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss = 0.0
        return norm.item() if finite else None

    def snapshot(self, file: Path) -> Snapshot:
        save_file({name: weight.detach() for name, weight in self.weights.items()}, file)
        return Snapshot(self.version, self.rank, file)

    def save(self, folder: Path, with_optimizer: bool) -> None:
        """Write a PEFT adapter."""
        self.snapshot(folder / WEIGHTS_FILE)
        self.config.save_pretrained(folder)
        if with_optimizer:
            save_file(optimizers.state_tensors(self.optimizer, self.weights), folder / OPTIMIZER_FILE)
