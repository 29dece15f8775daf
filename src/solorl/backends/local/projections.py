"""Linear layers as single matrix products: LoRA merged in, and layers that read the same input fused."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from solorl.backends.local.products import multiply, pack
from solorl.backends.local.tape import Tape

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_FINAL = ("down_proj", "fc2", "c_proj")


@dataclass
class Pass:
    """What the current forward pass does with activations: nothing, record them, or (given `rows`) play them."""

    tape: Tape | None = None
    rows: Tensor | None = None


class _Widened(torch.nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


class Member:
    """One linear layer, seen as [out, in] whatever its layout."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.adapted = isinstance(module, lora.Linear)
        self.base = module.get_base_layer() if self.adapted else module
        self.transposed = isinstance(self.base, Conv1D)
        if self.adapted:
            self.scale = module.scaling["default"]
            self.parameters = [module.lora_A["default"].weight, module.lora_B["default"].weight]
        else:
            self.parameters = [value for value in self.base.parameters() if value.requires_grad]

    @property
    def weight(self) -> Tensor:
        return self.base.weight.T if self.transposed else self.base.weight

    def compact(self) -> None:
        """Most checkpoints are bfloat16. Beside its merged copy, such a frozen weight need not be held in float32."""
        weight = self.base.weight
        if weight.requires_grad or parametrize.is_parametrized(self.base):
            return
        if torch.equal(narrow := weight.bfloat16(), weight):
            self.base.weight = torch.nn.Parameter(narrow, requires_grad=False)
            parametrize.register_parametrization(self.base, "weight", _Widened(), unsafe=True)

    def merge_into(self, merged: Tensor) -> None:
        merged.copy_(self.weight)
        if self.adapted and not self.module.disable_adapters:
            down, up = self.parameters
            merged.addmm_(up, down, alpha=self.scale)

    def gradients(self, inputs: Tensor, gradient: Tensor) -> list[Tensor]:
        """inputs: [rows, in], gradient: [rows, out] -> one gradient for each of `parameters`."""
        if self.adapted:
            down, up = self.parameters
            return [(gradient @ up).mul_(self.scale).T @ inputs, gradient.T @ (inputs @ down.T).mul_(self.scale)]
        if not self.parameters:
            return []
        weight = inputs.T @ gradient if self.transposed else gradient.T @ inputs
        return [weight] if self.base.bias is None else [weight, gradient.sum(0)]


class Projection:
    """Stands in for the `forward` of its members. The first one called computes the outputs of all."""

    def __init__(self, modules: list[Any], current: Pass) -> None:
        self.members, self.current = [Member(module) for module in modules], current
        self.widths = [member.weight.shape[0] for member in self.members]
        self.parameters = [parameter for member in self.members for parameter in member.parameters]
        self.weight = torch.empty(0)
        self.bias: Tensor | None = None
        self.final = False
        """Whether its output is only added to its layer's, so that no gradient depends on its value."""
        self._inputs: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    @torch.no_grad()
    def refresh(self, packed: bool) -> None:
        """Merge the members' current weights. A packed weight decodes faster, but has no backward pass."""
        if not self.weight.numel() or self.weight.is_mkldnn:
            self.weight = torch.empty(sum(self.widths), self.members[0].weight.shape[1])
        for member, part in zip(self.members, self.weight.split(self.widths), strict=True):
            member.merge_into(part)
        if packed:
            self.weight = pack(self.weight)
        if self.members[0].base.bias is not None:
            self.bias = torch.cat([member.base.bias for member in self.members])

    def forwards(self) -> Iterator[tuple[Any, Callable[[Tensor], Tensor]]]:
        for index, member in enumerate(self.members):
            yield member.module, lambda inputs, index=index: self._output(index, inputs)  # type: ignore[misc]

    def _output(self, index: int, inputs: Tensor) -> Tensor:
        """inputs: [1, rows, in] -> [1, rows, out]."""
        if inputs is not self._inputs:
            flat = inputs[0]
            outputs = _Project.apply(self, flat, *self.parameters) if torch.is_grad_enabled() else self.compute(flat)
            self._inputs, self._outputs = inputs, dict(enumerate(outputs))
        output = self._outputs.pop(index)
        if not self._outputs:
            self._inputs = None
        return output[None]

    def compute(self, inputs: Tensor) -> tuple[Tensor, ...]:
        tape, rows = self.current.tape, self.current.rows
        if tape and rows is not None:
            return self._play(tape, rows, inputs)
        output = multiply(inputs, self.weight, self.bias)
        if tape and not self.final:
            tape.record(self, output)
        return output.split_with_sizes(self.widths, 1) if len(self.widths) > 1 else (output,)

    def _play(self, tape: Tape, rows: Tensor, inputs: Tensor) -> tuple[Tensor, ...]:
        if self.final:
            return tuple(inputs.new_zeros(len(inputs), width) for width in self.widths)
        outputs, missing = tape.take(self, rows, self.widths)
        if len(missing):
            computed = multiply(inputs.index_select(0, missing), self.weight, self.bias)
            for output, part in zip(outputs, computed.split(self.widths, 1), strict=True):
                output.index_copy_(0, missing, part)
        return tuple(outputs)


class _Project(torch.autograd.Function):
    """The input's gradient goes through the merged weight; LoRA's factors get theirs at low rank."""

    @staticmethod
    def forward(ctx: Any, projection: Projection, inputs: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.projection = projection
        ctx.save_for_backward(inputs)
        return projection.compute(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        projection, (inputs,) = ctx.projection, ctx.saved_tensors
        weights = projection.weight.split(projection.widths)
        total, rest = None, []
        for member, weight, gradient in zip(projection.members, weights, gradients, strict=True):
            if ctx.needs_input_grad[1]:
                total = gradient @ weight if total is None else total.addmm_(gradient, weight)
            rest += member.gradients(inputs, gradient)
        return None, total, *rest


def find_projections(layer: Any, current: Pass) -> list[Projection]:
    """A projection for every plain or LoRA linear module of a decoder layer. Other adapters are left to PEFT."""
    projections = []
    for parent in layer.modules():
        if isinstance(parent, lora.LoraLayer | torch.nn.ModuleDict):
            continue
        linear = {name: module for name, module in parent.named_children() if _mergeable(module)}
        for names in _SIBLINGS:
            if all(name in linear for name in names) and len({linear[name].bias is None for name in names}) == 1:
                projections.append(Projection([linear.pop(name) for name in names], current))
        for name, module in linear.items():
            projections.append(Projection([module], current))
            last = parent is layer.mlp and name in _FINAL
            projections[-1].final = last and not hasattr(layer, "post_feedforward_layernorm")
    return projections


def _mergeable(module: Any) -> bool:
    if isinstance(module, lora.Linear):
        return not module.lora_variant and not module.lora_bias["default"] and _mergeable(module.get_base_layer())
    return parametrize.type_before_parametrizations(module) in (torch.nn.Linear, Conv1D)
