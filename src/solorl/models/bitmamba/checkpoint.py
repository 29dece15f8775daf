"""Reads a `.pt` checkpoint. It holds no configuration, so the model's shape is worked out from its tensors."""

import pickle
import re
import zipfile
from typing import Any

import torch
from torch import Tensor

from solorl.errors import InputError
from solorl.models.bitmamba.configuration_bitmamba import BitMambaConfig
from solorl.models.bitmamba.modeling_bitmamba import BitMambaForCausalLM

_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+")  # added by torch.compile and DistributedDataParallel
_ATTENTION_HEAD_DIM, _KEY_VALUE_HEADS = 64, 4


def read_config(path: str) -> BitMambaConfig:
    return _empty_model(path, _read_tensors(path)).config


def read_model(path: str, dtype: torch.dtype) -> BitMambaForCausalLM:
    tensors = _read_tensors(path)
    model = _empty_model(path, tensors)
    copies = {
        name: tensor.to(dtype, copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    model.load_state_dict(copies, assign=True)
    return model.eval()


def _read_tensors(path: str) -> dict[str, Tensor]:
    """The file is mapped where its format allows, so that shapes cost no reading."""
    try:
        saved: Any = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"model.name: {path} is not a checkpoint of plain tensors, and solorl unpickles nothing else. "
            'Save it with torch.save({"model_state_dict": model.state_dict()}, path).'
        ) from None
    # A damaged file fails in many ways.
    except Exception as error:
        raise InputError(
            f"model.name: cannot read {path} as a .pt checkpoint ({type(error).__name__}). "
            "Give a whole BitMamba checkpoint, or a model's folder."
        ) from error
    state = saved.get("model_state_dict", saved) if isinstance(saved, dict) else None
    if not isinstance(state, dict):
        raise _unfit(path, "it has no model_state_dict")
    return {_WRAPPERS.sub("", str(name)): value for name, value in state.items() if isinstance(value, Tensor)}


def _empty_model(path: str, tensors: dict[str, Tensor]) -> BitMambaForCausalLM:
    """A model on the meta device that takes exactly these tensors."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    try:
        with torch.device("meta"):
            model = BitMambaForCausalLM(BitMambaConfig(**_infer_shape(shapes), name_or_path=path))
    except KeyError as error:
        raise _unfit(path, f"it lacks {error.args[0]}") from None
    except (ArithmeticError, RuntimeError, ValueError) as error:
        raise _unfit(path, f"its tensors' shapes do not fit together ({str(error).rstrip('.')})") from None
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    for name in sorted(wanted | shapes):
        if name not in shapes or name not in wanted:
            raise _unfit(path, f"it lacks {name}" if name in wanted else f"it has the unknown tensor {name}")
        if shapes[name] != wanted[name]:
            raise _unfit(path, f"{name} has the shape {shapes[name]}, where the others call for {wanted[name]}")
    return model


def _infer_shape(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    vocabulary, width = shapes["tok_embeddings.weight"]
    count = len({name.split(".")[1] for name in shapes if name.startswith("layers.")})
    attention = [layer for layer in range(count) if f"layers.{layer}.q_proj.weight" in shapes]
    found = dict(vocab_size=vocabulary, hidden_size=width, num_hidden_layers=count, attention_layers=attention)
    if attention:
        key_width, _ = shapes[f"layers.{attention[0]}.k_proj.weight"]
        # Shapes do not show the heads. They have the published size where that fits, else the published number.
        size = key_width // _KEY_VALUE_HEADS if key_width % _ATTENTION_HEAD_DIM else _ATTENTION_HEAD_DIM
        found |= dict(num_attention_heads=width // size, num_key_value_heads=key_width // size)
    first = next((layer for layer in range(count) if layer not in attention), 0)
    (heads,), (inner,) = shapes[f"layers.{first}.A_log"], shapes[f"layers.{first}.out_norm.weight"]
    channels, _, kernel = shapes[f"layers.{first}.conv1d.weight"]
    scan: dict[str, Any] = dict(expand=inner / width, head_dim=inner // heads, state_size=(channels - inner) // 2)
    return found | scan | dict(conv_kernel=kernel)


def _unfit(path: str, reason: str) -> InputError:
    return InputError(
        f"model.name: {path} is not a whole BitMamba checkpoint: {reason}. For any other model, give its folder."
    )
