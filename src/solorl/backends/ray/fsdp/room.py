"""Refuses, before any weight is read, a model that cannot be sharded or whose share does not fit."""

import math
import socket
import zlib
from typing import Any

import torch
import torch.distributed as dist

from solorl.backends.local.footprint import footprint
from solorl.backends.local.options import LocalOptions
from solorl.backends.ray.fsdp.loading import layers_of
from solorl.backends.settings import Blueprint
from solorl.engine.memory import LIBRARIES, free_memory
from solorl.errors import InputError
from solorl.models import pretrained

_COPIES_OF_A_UNIT = 2
"""A gathered unit, and the buffer that it arrives in. As many again for its gradient, where it has one."""


def require_shardable(blueprint: Blueprint, settings: LocalOptions, device: torch.device) -> None:
    skeleton, name = pretrained.load_skeleton(blueprint.model), blueprint.model.name
    quantized = getattr(skeleton, "quantized", False) or getattr(skeleton.config, "quantization_config", None)
    if quantized or not layers_of(skeleton) or not all(weight.dim() for weight in skeleton.parameters()):
        raise InputError(
            f"backend.shard: {name} is quantised, or is not made of transformers' usual layers. "
            "Use another model, or set backend.shard = false."
        )
    if blueprint.weights and pretrained.replaces_weights(blueprint.weights):
        raise InputError(f"backend.shard: {blueprint.weights} also holds embeddings. Merge it into its base first.")

    workers, room = dist.get_world_size(), free_memory(device) / (_on_this_machine() if device.type == "cpu" else 1)
    divided, fixed = _needs(skeleton, blueprint, settings, device)
    if divided / workers + fixed > room:
        enough = (
            f"give as much to {math.ceil(divided / (room - fixed))} backend.workers"
            if room > fixed
            else "lower sampling.max_tokens"
        )
        raise InputError(
            f"model.name: each of {workers} workers needs at least {(divided / workers + fixed) / 1e9:,.1f} GB of "
            f"memory for {name}, and has {room / 1e9:,.1f} GB free. Only {divided / 1e9:,.1f} GB in all are divided "
            f"among them. To go on, {enough}, or use a smaller model."
        )


def _on_this_machine() -> int:
    own = torch.tensor([zlib.crc32(socket.gethostname().encode())])
    dist.all_gather(hosts := [own.clone() for _ in range(dist.get_world_size())], own)
    return hosts.count(own)


def _needs(skeleton: Any, blueprint: Blueprint, settings: LocalOptions, device: torch.device) -> tuple[float, float]:
    """The bytes that the workers divide, and those that each needs beside its share."""
    needs, count = footprint(skeleton, blueprint, settings, device), skeleton.num_parameters()
    layers = [sum(weight.numel() for weight in layer.parameters()) for layer in layers_of(skeleton)]
    gathered = _COPIES_OF_A_UNIT * (count - sum(layers) + max(layers)) * needs.weights / count
    if blueprint.model.lora_rank:
        return needs.weights + needs.training, gathered + needs.sequence + LIBRARIES
    return 4 * count * (1 + 3 * blueprint.trains), gathered * (1 + blueprint.trains) + needs.sequence + LIBRARIES
