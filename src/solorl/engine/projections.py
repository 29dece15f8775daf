"""Linear layers as products with packed weights, with the layers that read the same input fused."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from solorl.engine.kernels.products import Linear
from solorl.engine.kernels.sets import Kernels
from solorl.engine.tape import Tape

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_FINAL = ("down_proj", "fc2", "c_proj")
_ROWS_AT_ONCE = 512
"""Of those that a tape lacks, so that a wide output is not in memory twice."""


@dataclass
class Pass:
    """What the current forward pass does with activations: nothing, record them, or (given `rows`) play them."""

    tape: Tape | None = None
    rows: Tensor | None = None


class LinearView:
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
    def frozen(self) -> bool:
        return not any(value.requires_grad for value in self.base.parameters())

    @property
    def weight(self) -> Tensor:
        return self.base.weight.T if self.transposed else self.base.weight

    def gradients(self, inputs: Tensor, gradient: Tensor, matmul: Callable[..., Tensor]) -> list[Tensor]:
        """Of a layer without LoRA. inputs: [rows, in], gradient: [rows, out] -> one for each of `parameters`."""
        if not self.parameters:
            return []
        weight = matmul(inputs.T, gradient) if self.transposed else matmul(gradient.T, inputs)
        return [weight] if self.base.bias is None else [weight, gradient.sum(0)]


class Projection:
    """Stands in for the `forward` of its members, which all have LoRA or all have none.

    The first one called computes the outputs of all. LoRA is added at low rank and not merged, so that frozen weights
    are packed once, and can stay in the 16 bits that they came in.
    """

    linear: Linear

    def __init__(self, modules: list[Any], current: Pass, kernels: Kernels, final: bool = False) -> None:
        self.members, self.current, self.kernels = [LinearView(module) for module in modules], current, kernels
        self.widths = [member.weight.shape[0] for member in self.members]
        self.parameters = [parameter for member in self.members for parameter in member.parameters]
        self._packed_for_good = False
        self._adapted = False
        """False where LoRA is absent or switched off."""
        self.final = final
        """Whether no tape keeps its output, as where that is only added to its layer's and no gradient needs it."""
        self._inputs: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    @torch.no_grad()
    def refresh(self) -> None:
        """Take in the members' current weights."""
        members = self.members
        if not self._packed_for_good:
            biases = None if members[0].base.bias is None else [member.base.bias for member in members]
            frozen = all(member.frozen for member in members)
            self.linear = self.kernels.pack_linear([member.weight for member in members], biases, frozen)
            self._packed_for_good = frozen
        self._adapted = members[0].adapted and not members[0].module.disable_adapters
        adapted = members if self._adapted else []
        self.linear.adapt([m.parameters[0] for m in adapted], [m.parameters[1] * m.scale for m in adapted])

    def forwards(self) -> Iterator[tuple[Any, Callable[[Tensor], Tensor]]]:
        if len(self.members) == 1:
            yield self.members[0].module, lambda inputs: self._project(inputs)[0]
            return
        for index, member in enumerate(self.members):
            yield member.module, partial(self._output, index)

    def _project(self, inputs: Tensor) -> list[Tensor]:
        """inputs: [..., in] -> [..., out] for each member."""
        *leading, width = inputs.shape
        flat = inputs.reshape(-1, width)
        outputs = _Project.apply(self, flat, *self.parameters) if torch.is_grad_enabled() else self.compute(flat)
        return [output.view(*leading, width) for output, width in zip(outputs, self.widths, strict=True)]

    def _output(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs:
            self._inputs, self._outputs = inputs, dict(enumerate(self._project(inputs)))
        output = self._outputs.pop(index)
        if not self._outputs:
            self._inputs = None
        return output

    def compute(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Each member's view of their outputs side by side."""
        tape, rows = self.current.tape, self.current.rows
        output = self._played(tape, rows, inputs) if tape and rows is not None else self.linear(inputs)
        if tape and rows is None and not self.final:
            tape.record(self, output)
        return output.split_with_sizes(self.widths, 1) if len(self.widths) > 1 else (output,)

    def _played(self, tape: Tape, rows: Tensor, inputs: Tensor) -> Tensor:
        if self.final:
            return inputs.new_zeros(len(inputs), sum(self.widths))
        if not tape.kept(self):
            return self.linear(inputs)
        output, missing = tape.take(self, rows)
        for part in missing.split(_ROWS_AT_ONCE) if len(missing) else ():
            output.index_copy_(0, part, self.linear(inputs.index_select(0, part)))
        return output

    def backward(self, inputs: Tensor, gradients: Sequence[Tensor], to_inputs: bool) -> tuple[Tensor | None, ...]:
        """From each member's gradient [rows, out], that of the inputs if it is wanted, and those of `parameters`."""
        pairs, matmul = list(zip(self.members, gradients, strict=True)), self.kernels.matmul
        total = None
        for member, gradient in pairs if to_inputs else ():
            total = matmul(gradient, member.weight, total)
        if not self._adapted:
            return total, *(each for member, gradient in pairs for each in member.gradients(inputs, gradient, matmul))
        down = torch.cat([member.parameters[0] for member in self.members])
        ranks = [len(member.parameters[0]) for member in self.members]
        to_lows = torch.cat([matmul(gradient, m.parameters[1]).mul_(m.scale) for m, gradient in pairs], 1)
        if total is not None:
            matmul(to_lows, down, total)
        lows = matmul(inputs, down.T.contiguous()).split(ranks, 1)
        to_ups = [matmul(low.mul_(m.scale).T, gradient).T for (m, gradient), low in zip(pairs, lows, strict=True)]
        return total, *chain.from_iterable(zip(matmul(to_lows.T, inputs).split(ranks), to_ups, strict=True))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, inputs: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.projection = projection
        ctx.save_for_backward(inputs)
        return projection.compute(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, *ctx.projection.backward(ctx.saved_tensors[0], gradients, ctx.needs_input_grad[1])


def fused_projections(layer: Any, current: Pass, kernels: Kernels) -> list[Projection]:
    """For a decoder layer of a known architecture."""
    projections = []
    for parent, linear in _linear_children(layer):
        for names in _SIBLINGS:
            if all(name in linear for name in names) and len({_kind(linear[name]) for name in names}) == 1:
                projections.append(Projection([linear.pop(name) for name in names], current, kernels))
        for name, module in linear.items():
            final = parent is layer.mlp and name in _FINAL and not hasattr(layer, "post_feedforward_layernorm")
            projections.append(Projection([module], current, kernels, final))
    return projections


def single_projections(layers: Any, kernels: Kernels) -> list[Projection]:
    """For any modules, since nothing is assumed of how they use their linear layers."""
    modules = dict.fromkeys(module for _, linear in _linear_children(layers) for module in linear.values())
    return [Projection([module], Pass(), kernels) for module in modules]


def _linear_children(root: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each module, with its plain and LoRA linear layers by name. Other adapters are left to PEFT."""
    for parent in root.modules():
        if not isinstance(parent, lora.LoraLayer | torch.nn.ModuleDict):
            yield parent, {name: module for name, module in parent.named_children() if _packable(module)}


def _kind(module: Any) -> tuple[bool, bool]:
    return isinstance(module, lora.Linear), module.bias is None


def _packable(module: Any) -> bool:
    if isinstance(module, lora.Linear):
        return not module.lora_variant and not module.lora_bias["default"] and _packable(module.get_base_layer())
    return type(module) in (torch.nn.Linear, Conv1D)
