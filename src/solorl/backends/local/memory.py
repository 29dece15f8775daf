"""The memory that a device has, and a refusal of what cannot fit in it, worked out before any weight is read."""

import resource
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from transformers.pytorch_utils import Conv1D

from solorl.backends.local.policy import base_dtype, packs
from solorl.backends.local.settings import LocalSettings
from solorl.backends.settings import Blueprint
from solorl.errors import InputError
from solorl.models import pretrained

LIBRARIES = 5e8
"""Bytes that Python, torch and transformers take before any model."""
_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    own = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in (psutil.virtual_memory().total, *own, *_group_limits()) if limit > 0)


def _group_limits() -> Iterator[int]:
    """A container, Slurm or systemd limits the process's control group or one above it, which psutil does not see."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.is_file() else ():
        _, controllers, path = line.split(":", 2)
        root, name = (_GROUPS / controllers, "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
        for group in (Path(path), *Path(path).parents):
            file = root / group.relative_to("/") / name
            if file.is_file() and (limit := file.read_text().strip()).isdigit():
                yield int(limit)


def _room(device: torch.device) -> float:
    """What other programs leave. This process's own memory counts as free, since it keeps what it has freed."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(total_memory(device), psutil.virtual_memory().available + psutil.Process().memory_info().rss)


class Footprint(NamedTuple):
    """The fewest bytes that will do. With more, several sequences go through the model at once."""

    weights: float
    training: float
    sequence: float

    @property
    def total(self) -> float:
        return sum(self) + LIBRARIES


def footprint(skeleton: Any, blueprint: Blueprint, settings: LocalSettings, device: torch.device) -> Footprint:
    """skeleton: the model without its values."""
    model, config, head = blueprint.model, skeleton.config.get_text_config(), skeleton.get_output_embeddings()
    packed, count = packs(model, settings, device), skeleton.num_parameters()
    size = 4 if packed else base_dtype(model, device).itemsize
    narrow = packed and (model.dtype == "bfloat16" or torch.bfloat16 in (skeleton.config.dtype, config.dtype))
    linear = [m for m in skeleton.modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head]
    sides = sum(sum(module.weight.shape) for module in linear)
    # An adapter is float32, and whatever trains has a gradient and two moments.
    adapter = 4 * model.lora_rank * sides
    training = 3 * (adapter or count * size) * blueprint.trains

    layers, width = getattr(config, "num_hidden_layers", 1), head.weight.shape[1]
    kinds = getattr(config, "layer_types", None) or ["attention"] * layers
    heads = getattr(config, "num_attention_heads", 0)
    keys = heads and (getattr(config, "num_key_value_heads", None) or heads) * width // heads
    cached = 2 * keys * sum("attention" in kind and "linear" not in kind for kind in kinds)
    by_layer = settings.gradient_checkpointing or (device.type == "cpu" and settings.reuse_activations)
    activations = (layers * width + 2 * sides / layers if by_layer else sides) * blueprint.trains
    return Footprint(
        count * (2 if narrow else size) + adapter, training, blueprint.longest * size * max(cached, activations)
    )


def require_room(blueprint: Blueprint, settings: LocalSettings, device: torch.device) -> None:
    skeleton, room = pretrained.load_skeleton(blueprint.model), _room(device)
    needs = footprint(skeleton, blueprint, settings, device)
    if needs.total <= room:
        return
    others = _alternatives(blueprint, settings)
    ways = [way for way, changed, backend in others if footprint(skeleton, changed, backend, device).total <= room]
    if needs.total - needs.sequence < room:
        fitting = int((room - needs.total + needs.sequence) / needs.sequence * blueprint.longest)
        ways.append(f"lower sampling.max_tokens, so that a prompt and its reply have at most {fitting:,} tokens")
    if needs.total <= total_memory(device):
        ways.append("end other programs")
    parts = [f"{_gb(needs.weights)} for {skeleton.num_parameters() / 1e9:,.2f} billion weights"]
    parts += [f"{_gb(needs.training)} for gradients and optimizer state"] * blueprint.trains
    parts += [f"{_gb(needs.sequence)} for one sequence of {blueprint.longest:,} tokens"] * bool(blueprint.longest)
    raise InputError(
        f"model.name: {blueprint.model.name} needs at least {_gb(needs.total)} of memory: {', '.join(parts)}, and "
        f"{_gb(LIBRARIES)} for libraries. The {'GPU' if device.type == 'cuda' else 'machine'} has {_gb(room)} free, of "
        f"{_gb(total_memory(device))}. To go on, {''.join(f'{way}; or ' for way in ways)}use a smaller model or a "
        "larger machine."
    )


def _alternatives(blueprint: Blueprint, settings: LocalSettings) -> Iterator[tuple[str, Blueprint, LocalSettings]]:
    def with_model(**keys: Any) -> Blueprint:
        return replace(blueprint, model=blueprint.model.model_copy(update=keys))

    if blueprint.model.lora_rank:
        yield 'set model.dtype = "bfloat16"', with_model(dtype="bfloat16"), settings
    yield "set model.lora_rank = 8", with_model(lora_rank=8), settings
    for key in ("native_kernels", "gradient_checkpointing"):
        yield f"set backend.{key} = true", blueprint, settings.model_copy(update={key: True})


def _gb(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
