"""Builds the optimizer, and moves its state to and from plain tensors."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solorl import plugins
from solorl.backends.local.muon import Muon, route
from solorl.backends.settings import OptimizerSettings
from solorl.errors import InputError

_NUMBER = "number:"


def build_optimizer(model: Any, settings: OptimizerSettings) -> torch.optim.Optimizer:
    """An optimizer over the trainable weights. A group's rate is the step's rate times its `lr_scale`, if any."""
    if settings.type == "muon":
        return Muon(route(model), settings)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if plugins.is_reference(settings.type):
        return _own_optimizer(settings, weights)
    return torch.optim.AdamW(
        weights, settings.nominal_lr, settings.betas, settings.eps, settings.weight_decay, fused=True
    )


def _own_optimizer(settings: OptimizerSettings, weights: list[Tensor]) -> torch.optim.Optimizer:
    make = plugins.load(settings.type)
    try:
        inspect.signature(make).bind(weights, lr=settings.nominal_lr)
    except TypeError:
        optimizer = None
    else:
        optimizer = make(weights, lr=settings.nominal_lr)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer.type: {settings.type} must take (weights, lr) and give a torch.optim.Optimizer.")
    return optimizer


def state_tensors(optimizer: torch.optim.Optimizer, weights: dict[str, Any]) -> dict[str, Tensor]:
    """The optimizer's state, named `weight name/key`. Python's numbers are marked, so as to come back exactly."""
    tensors = {}
    for name, weight in weights.items():
        for key, value in optimizer.state.get(weight, {}).items():
            if isinstance(value, Tensor):
                tensors[f"{name}/{key}"] = value.contiguous()
            elif isinstance(value, int | float):
                tensors[f"{name}/{_NUMBER}{key}"] = torch.from_numpy(np.array(value))
            elif value is not None:
                raise InputError(f"optimizer.type: its state '{key}' cannot be saved. Keep only tensors and numbers.")
    return tensors


def load_state(optimizer: torch.optim.Optimizer, weights: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    optimizer.state.clear()
    for label, tensor in tensors.items():
        name, key = label.split("/")
        value = tensor.item() if key.startswith(_NUMBER) else tensor.to(weights[name].device, copy=True)
        if isinstance(value, Tensor) and value.dtype == torch.bfloat16 == weights[name].dtype:
            value = value.float()  # from before such weights had float32 copies
        optimizer.state[weights[name]][key.removeprefix(_NUMBER)] = value


def move_state(optimizer: torch.optim.Optimizer, device: torch.device | str) -> None:
    for state in optimizer.state.values():
        state.update({key: value.to(device) for key, value in state.items() if isinstance(value, Tensor)})
