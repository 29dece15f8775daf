"""The trainable model: pretrained weights on a device, with or without a LoRA adapter."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from solorl.backends.local.options import LocalOptions
from solorl.backends.settings import Blueprint
from solorl.engine.kernels.native import library
from solorl.engine.kernels.native.weights import pack_frozen, packed_weight
from solorl.errors import InputError
from solorl.models import pretrained
from solorl.models.settings import ModelSettings

# Their fused kernels read this layer's weight directly and would pass an adapter by, so PEFT refuses it.
_UNADAPTABLE = {"mamba": "out_proj", "mamba2": "out_proj", "falcon_mamba": "out_proj", "falcon_h1": "out_proj"}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"backend.device: torch sees {torch.cuda.device_count()} GPUs, so no '{name}'. Use 'auto'.")
    return device


def packs(model: ModelSettings, settings: LocalOptions, device: torch.device) -> bool:
    """Whether the base is frozen and held as the native kernels read it. Its arithmetic is then float32."""
    return device.type == "cpu" and model.lora_rank > 0 and settings.native_kernels and library.available()


def base_dtype(settings: ModelSettings, device: torch.device) -> torch.dtype:
    """Of a base that is not packed."""
    halve = settings.lora_rank > 0 and device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = {"auto": torch.bfloat16 if halve else torch.float32, "bfloat16": torch.bfloat16, "float32": torch.float32}
    return dtype[settings.dtype]


def dtype_name(settings: ModelSettings, model: Any) -> str:
    return str(model.dtype).removeprefix("torch.") if settings.dtype == "auto" else settings.dtype


def load_base(settings: ModelSettings, device: torch.device, packed: bool = False) -> Any:
    """Always in evaluation mode: with dropout, the learner's log-probabilities would not be the sampler's."""
    if packed:
        return _load_packed(settings).eval()
    return pretrained.load_model(settings, base_dtype(settings, device)).to(device).eval()


def _load_packed(settings: ModelSettings) -> Any:
    """Each matrix is packed as it is read, so the weights are never in memory twice."""
    rounded = settings.dtype == "bfloat16"

    def hold(stored: torch.Tensor) -> torch.Tensor:
        if stored.dim() != 2 or not stored.is_floating_point() or not stored.numel():
            return stored.clone()
        return packed_weight(stored, rounded)

    model = pretrained.load_model(settings, torch.float32, hold).requires_grad_(False)
    pack_frozen(model, rounded)
    return model


def load_policy(blueprint: Blueprint, device: torch.device, packed: bool = False, load: Callable = load_base) -> Any:
    """A PEFT model, or a plain one where all weights train."""
    settings, weights = blueprint.model, blueprint.weights
    if weights and not (Path(weights) / "adapter_config.json").is_file():
        return load(settings.model_copy(update={"name": weights}), device, packed)
    adapter = weights or settings.adapter
    model = load(settings, device, packed and not (adapter and pretrained.replaces_weights(adapter)))
    if weights:
        return _load_adapter(model, weights, settings.name)
    if settings.adapter:
        adapted = _load_adapter(model, settings.adapter, settings.name)
        return adapted if settings.lora_rank else adapted.merge_and_unload().requires_grad_()
    if not settings.lora_rank:
        return model
    return add_lora(model, settings.lora_rank, settings.lora_alpha, blueprint.seed, settings.lora_targets)


def _load_adapter(model: Any, folder: str, base: str) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*(missing|unexpected) adapter keys.*")
            # A multimodal checkpoint's adapter also has the names of its other class.
            warnings.filterwarnings("ignore", message=r".*unexpected adapter keys: \['[\w.]*\.language_model\.")
            return peft.PeftModel.from_pretrained(model, folder, is_trainable=True).eval()
    except (OSError, RuntimeError, TypeError, UserWarning, ValueError) as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise InputError(f"{folder} is not an adapter for {base} ({reason}) Check model.name.") from error


def add_lora(model: Any, rank: int, alpha: float, seed: int, chosen: list[str] | None = None) -> Any:
    """Adapt the `chosen` linear layers, or all but the head. On any device, the seed alone decides their start."""
    head = model.get_output_embeddings()
    linear = {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head}
    targets = {name.rpartition(".")[2] for name in linear} - {_UNADAPTABLE.get(model.config.model_type)}
    for target in chosen or ():
        if target.rpartition(".")[2] not in targets or not any(f".{name}".endswith(f".{target}") for name in linear):
            raise InputError(
                f"model.lora_targets: the model has no layer {target!r:.100} that can be adapted. "
                f"Choose from: {', '.join(sorted(targets))}."
            )
    targets = set(chosen or targets)
    transposed = any(isinstance(module, Conv1D) for module in linear.values())
    config = peft.LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=sorted(targets), fan_in_fan_out=transposed, task_type="CAUSAL_LM"
    )
    with torch.random.fork_rng(devices=[]):
        adapted = peft.get_peft_model(model, config).eval()
    start_adapter(adapted, seed)
    return adapted


@torch.no_grad()
def start_adapter(policy: Any, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for name, weight in policy.named_parameters():
        if ".lora_A." in name:
            bound = weight.shape[1] ** -0.5  # PEFT's own distribution, from a generator that no thread shares
            weight.copy_(torch.empty(weight.shape).uniform_(-bound, bound, generator=generator))
        elif ".lora_B." in name:
            weight.zero_()


def export_policy(policy: Any, folder: Path, state_dict: dict[str, Any] | None = None) -> None:
    if isinstance(policy, peft.PeftModel):
        config = policy.peft_config["default"]
        config.target_modules = sorted(config.target_modules)  # a set would be written in a new order each time
        policy.save_pretrained(folder, save_embedding_layers=False, state_dict=state_dict)
        (folder / "README.md").unlink(missing_ok=True)
        return
    try:
        policy.generation_config.validate(strict=True)
    except ValueError:
        # transformers loads sampling settings that contradict each other, but refuses to save them.
        policy.generation_config.do_sample = True
    policy.save_pretrained(folder, state_dict=state_dict)
