"""Stand-ins for a decoder layer's norms, gated activation and rotary positions, by `rowwise.c`."""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from solorl.engine.kernels.native.library import address, library

_ROTARY = "apply_rotary_pos_emb"
_ROOT = math.sqrt(8 / math.pi)
Curve = tuple[float, float]
"""Of an activation x * sigmoid(a * x + b * x^3): its a and b."""
SILU, GELU_TANH = (1.0, 0.0), (_ROOT, 0.044715 * _ROOT)
_CURVES = {type(ACT2FN["silu"]): SILU, type(ACT2FN["gelu_pytorch_tanh"]): GELU_TANH}


def _curve_of(module: Any) -> Curve | None:
    """None unless the module is a gated MLP with an activation that the kernel has."""
    gated = hasattr(module, "gate_proj") or hasattr(module, "gate_up_proj")
    return next((_CURVES[type(child)] for child in module.children() if gated and type(child) in _CURVES), None)


def rounds_rows_alike(layer: Any) -> bool:
    """Whether a token's bits are the same in any batch. Torch rounds most activations differently at a tensor's end."""
    return bool(_curve_of(layer.mlp)) or any(type(each) is type(ACT2FN["gelu_new"]) for each in layer.mlp.children())


def stand_ins(layer: Any) -> Iterator[tuple[Any, Callable]]:
    """The modules of a layer that have a faster `forward`, each with it."""
    for module in layer.modules():
        name, own = type(module).__name__, inspect.unwrap(type(module).forward)
        if name.endswith("RMSNorm"):
            epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
            yield module, partial(_normalized, module.weight, name.startswith("Gemma"), epsilon)
        elif curve := _curve_of(module):
            yield module, partial(_gated, module, curve)
        elif _ROTARY in own.__code__.co_names:
            # The model's own code, with one name bound anew. Patching its module would change every other model too.
            rebound = FunctionType(
                own.__code__, own.__globals__ | {_ROTARY: rotate}, None, own.__defaults__, own.__closure__
            )
            yield module, MethodType(rebound, module)


def _run(function: Any, *arguments: Any) -> Tensor:
    """In decoding, autograd's bookkeeping would cost more than the kernel."""
    return function.apply(*arguments) if torch.is_grad_enabled() else function.compute(*arguments)


def normalize(gain: Tensor, epsilon: float, inputs: Tensor) -> Tensor:
    return _run(_Normalize, gain, epsilon, inputs.contiguous())


def _normalized(weight: Tensor, plus_one: bool, epsilon: float, inputs: Tensor) -> Tensor:
    return normalize(weight + 1 if plus_one else weight.contiguous(), epsilon, inputs)


def gate(gates: Tensor, ups: Tensor, curve: Curve = SILU, alone: bool = False) -> Tensor:
    """Both [1, rows, width] -> activation(gates) * ups. If its gradient is for this `alone`, it is written over."""
    if gates.stride()[1:] != ups.stride()[1:] or gates.stride(2) != 1:
        gates, ups = gates.contiguous(), ups.contiguous()
    return _run(_Gate, gates, ups, curve, alone)


def _gated(mlp: Any, curve: Curve, inputs: Tensor) -> Tensor:
    joined = hasattr(mlp, "gate_up_proj")
    gates, ups = mlp.gate_up_proj(inputs).chunk(2, -1) if joined else (mlp.gate_proj(inputs), mlp.up_proj(inputs))
    return mlp.down_proj(gate(gates, ups, curve, alone=True))


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """query and key: [1, heads, rows, size], cos and sin: [1, rows, at most size]."""
    cos, sin = cos.contiguous(), sin.contiguous()
    return _run(_Rotate, query, cos, sin), _run(_Rotate, key, cos, sin)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def arguments(gain: Tensor, epsilon: float, inputs: Tensor) -> tuple[Any, ...]:
        width = inputs.shape[-1]
        assert gain.shape == (width,)
        return torch.get_num_threads(), inputs.numel() // width, width, address(inputs), address(gain), epsilon

    @staticmethod
    def compute(gain: Tensor, epsilon: float, inputs: Tensor) -> Tensor:
        out = torch.empty_like(inputs)
        library().normalize(*_Normalize.arguments(gain, epsilon, inputs), None, address(out))
        return out

    @staticmethod
    def forward(ctx: Any, gain: Tensor, epsilon: float, inputs: Tensor) -> Tensor:
        ctx.epsilon = epsilon
        ctx.save_for_backward(gain, inputs)
        return _Normalize.compute(gain, epsilon, inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (gain, inputs), gradient = ctx.saved_tensors, gradient.contiguous()
        out = torch.empty_like(inputs)
        library().normalize(*_Normalize.arguments(gain, ctx.epsilon, inputs), address(gradient), address(out))
        if not ctx.needs_input_grad[0]:
            return None, None, out
        unscaled = _Normalize.compute(torch.ones_like(gain), ctx.epsilon, inputs)
        return unscaled.mul_(gradient).flatten(0, -2).sum(0), None, out


class _Gate(torch.autograd.Function):
    @staticmethod
    def arguments(gates: Tensor, ups: Tensor, curve: Curve) -> tuple[float, ...]:
        _, rows, width = gates.shape
        assert ups.shape == (1, rows, width)
        return torch.get_num_threads(), rows, width, address(gates), address(ups), gates.stride(1), *curve

    @staticmethod
    def compute(gates: Tensor, ups: Tensor, curve: Curve, alone: bool = False) -> Tensor:
        out = gates.new_empty(gates.shape)
        library().gate(*_Gate.arguments(gates, ups, curve), None, address(out), None)
        return out

    @staticmethod
    def forward(ctx: Any, gates: Tensor, ups: Tensor, curve: Curve, alone: bool) -> Tensor:
        ctx.curve, ctx.alone = curve, alone
        ctx.save_for_backward(gates, ups)
        return _Gate.compute(gates, ups, curve)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        gradient = gradient.contiguous()
        tensors = gradient, gradient if ctx.alone else torch.empty_like(gradient), torch.empty_like(gradient)
        gates, ups = ctx.saved_tensors
        library().gate(*_Gate.arguments(gates, ups, ctx.curve), *map(address, tensors))
        return *tensors[1:], None, None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def compute(states: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
        states = states if states.stride(3) == 1 else states.contiguous()
        (_, heads, rows, size), (_, head_step, row_step, _), turned = states.shape, states.stride(), cos.shape[2]
        assert cos.shape == sin.shape == (1, rows, turned) and turned <= size
        out = states.new_empty_strided(states.shape, (rows * heads * size, size, heads * size, 1))
        inputs = address(states), row_step, head_step, turned, address(cos), address(sin)
        library().rotate(torch.get_num_threads(), rows, heads, size, *inputs, direction, address(out))
        return out

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _Rotate.compute(states, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return _Rotate.compute(gradient, cos, sin, -1), None, None
