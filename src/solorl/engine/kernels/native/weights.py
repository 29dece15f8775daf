"""A model's frozen matrices, held once: packed for the kernels, and in 16 bits where those are exact."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from solorl.engine.kernels.native.panels import Panels, multiply, narrowed

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class PackedWeight(Tensor):
    """Stands in a model for a float32 weight [out, in], so that the model's own code still runs and is still exact.

    Linear layers and embeddings read the panels. Any other operation gets a float32 copy for its own length.
    """

    panels: Panels

    def __new__(cls, panels: Panels) -> "PackedWeight":
        weight = Tensor._make_wrapper_subclass(cls, panels.shape, dtype=torch.float32)
        weight.panels = panels
        return weight

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, {self.panels.data.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        """PEFT copies a layer in order to train it, so the copy is a plain weight."""
        return memo.setdefault(id(self), nn.Parameter(self.panels.dense(), self.requires_grad))

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        if function is nn.functional.linear and not kwargs:
            product = _Product.apply(args[0], args[1].panels)
            return product if len(args) < 3 or args[2] is None else product + args[2]
        if function is nn.functional.embedding and not (kwargs or {}).get("max_norm"):
            return args[1].panels.rows(args[0])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation in _ALIASES:
            return cls(args[0].panels)
        if operation._schema.is_mutable and isinstance(args[0], cls):
            raise TypeError(f"{operation} cannot change a packed weight")
        args, kwargs = tree_map_only(cls, lambda weight: weight.panels.dense(), (args, kwargs or {}))
        return operation(*args, **kwargs)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, panels: Panels) -> Tensor:
        ctx.panels = panels
        out = inputs.new_empty(*inputs.shape[:-1], panels.shape[0]).zero_()
        multiply(inputs.reshape(-1, inputs.shape[-1]), panels.transposed, out.view(-1, panels.shape[0]))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        total = multiply(gradient.reshape(-1, gradient.shape[-1]), ctx.panels.upright)
        return total.view(*gradient.shape[:-1], -1), None


def held_bytes(weight: Tensor) -> int:
    return (weight.panels.data if isinstance(weight, PackedWeight) else weight).nbytes


def packed_weight(weight: Tensor, rounded: bool) -> PackedWeight:
    """With `rounded`, it is held in bfloat16 also where that is not exact."""
    narrow = rounded or weight.dtype is torch.bfloat16
    return PackedWeight(Panels(weight.bfloat16() if narrow else narrowed(weight.float())))


def pack_frozen(model: nn.Module, rounded: bool = False) -> None:
    """Pack the frozen weights of plain linear layers and embeddings, and unpack all others. Tied weights stay tied."""
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            owners.setdefault(id(weight), []).append((module, name))
    for places in owners.values():
        weight = getattr(*places[0])
        suits = not weight.requires_grad and weight.dtype == torch.float32 and all(_reads_panels(*p) for p in places)
        if suits == isinstance(weight, PackedWeight):
            continue
        held = packed_weight(weight, rounded) if suits else weight.clone()
        parameter = nn.Parameter(held, weight.requires_grad)
        for module, name in places:
            setattr(module, name, parameter)


def _reads_panels(module: nn.Module, name: str) -> bool:
    return name == "weight" and (type(module) is nn.Linear or isinstance(module, nn.Embedding))
