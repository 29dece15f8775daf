"""What a run needs of memory, and a refusal of what cannot fit, worked out before any weight is read."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from solorl.backends.local.options import LocalOptions
from solorl.backends.local.policy import base_dtype, packs
from solorl.backends.settings import Blueprint
from solorl.engine.memory import LIBRARIES, free_memory, total_memory, trained_bytes
from solorl.errors import InputError
from solorl.models import pretrained


class Footprint(NamedTuple):
    """The fewest bytes that will do. With more, several sequences go through the model at once."""

    weights: float
    training: float
    sequence: float

    @property
    def total(self) -> float:
        return sum(self) + LIBRARIES


def footprint(skeleton: Any, blueprint: Blueprint, settings: LocalOptions, device: torch.device) -> Footprint:
    """skeleton: the model without its values."""
    model, config, head = blueprint.model, skeleton.config.get_text_config(), skeleton.get_output_embeddings()
    packed, count = packs(model, settings, device), skeleton.num_parameters()
    size = 4 if packed else base_dtype(model, device).itemsize
    narrow = packed and (model.dtype == "bfloat16" or torch.bfloat16 in (skeleton.config.dtype, config.dtype))
    linear = [m for m in skeleton.modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head]
    sides = sum(sum(module.weight.shape) for module in linear)
    # An adapter is float32, and whatever trains has a gradient and two moments.
    adapter = 4 * model.lora_rank * sides
    training = (3 * adapter or count * (trained_bytes(base_dtype(model, device)) - size)) * blueprint.trains

    layers, width = getattr(config, "num_hidden_layers", 1), head.weight.shape[1]
    kinds = getattr(config, "layer_types", None) or ["attention"] * layers
    heads = getattr(config, "num_attention_heads", 0)
    keys = heads and (getattr(config, "num_key_value_heads", None) or heads) * width // heads
    cached = 2 * keys * sum("attention" in kind and "linear" not in kind for kind in kinds)
    by_layer = settings.gradient_checkpointing or device.type == "cpu"
    activations = (layers * width + 2 * sides / layers if by_layer else sides) * blueprint.trains
    return Footprint(
        count * (2 if narrow else size) + adapter, training, blueprint.longest * size * max(cached, activations)
    )


def require_room(blueprint: Blueprint, settings: LocalOptions, device: torch.device) -> None:
    skeleton, room = pretrained.load_skeleton(blueprint.model), free_memory(device)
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


def _alternatives(blueprint: Blueprint, settings: LocalOptions) -> Iterator[tuple[str, Blueprint, LocalOptions]]:
    def with_model(**keys: Any) -> Blueprint:
        return replace(blueprint, model=blueprint.model.model_copy(update=keys))

    if blueprint.model.lora_rank:
        yield 'set model.dtype = "bfloat16"', with_model(dtype="bfloat16"), settings
    yield "set model.lora_rank = 8", with_model(lora_rank=8), settings
    for key in ("native_kernels", "gradient_checkpointing"):
        yield f"set backend.{key} = true", blueprint, settings.model_copy(update={key: True})


def _gb(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"
