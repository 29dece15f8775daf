"""Adapters for a multimodal checkpoint, of which training loads only the language model."""

from pathlib import Path
from typing import Any

from solorl.models import pretrained
from solorl.models.settings import ModelSettings

_PEFT = "base_model.model."


def name_for_both_classes(folder: Path, model: Any, settings: ModelSettings) -> None:
    """Store each tensor of the adapter in `folder` under its name in the checkpoint's own class as well.

    Servers load that class, and an adapter whose names it lacks does nothing there, without an error. PEFT passes over
    the names that the class at hand does not have.
    """
    if (whole := pretrained.load_wrapper_skeleton(settings, model.config)) is None:
        return
    from safetensors.torch import load_file, save_file

    own, theirs = (f"{_PEFT}{_decoder_path(each)}." for each in (model, whole))
    file = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    renamed = {theirs + name.removeprefix(own): each.clone() for name, each in tensors.items() if name.startswith(own)}
    save_file(tensors | renamed, file, {"format": "pt"})


def _decoder_path(model: Any) -> str:
    embeddings = model.get_input_embeddings()
    return next(name for name, module in model.named_modules() if module is embeddings).rpartition(".")[0]
