"""Stand-ins for a decoder layer's norms, gated activation and rotary positions, by `rowwise.c`."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from solorl.engine.kernels.native.library import address, library

_ROTARY = "apply_rotary_pos_emb"


def stand_ins(layer: Any) -> Iterator[tuple[Any, Callable]]:
    """The modules of a layer that have a faster `forward`, each with it."""
    for module in layer.modules():
        name, own = type(module).__name__, inspect.unwrap(type(module).forward)
        if name.endswith("RMSNorm") and not module.weight.requires_grad:
            gain = (module.weight + 1 if name.startswith("Gemma") else module.weight).contiguous()
            yield module, partial(normalize, gain, module.eps if hasattr(module, "eps") else module.variance_epsilon)
        elif hasattr(module, "gate_proj") and type(getattr(module, "act_fn", None)) is type(ACT2FN["silu"]):
            yield module, partial(_gated, module.gate_proj, module.up_proj, module.down_proj)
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


def gate(gates: Tensor, ups: Tensor) -> Tensor:
    """Both [1, rows, width] -> silu(gates) * ups."""
    if gates.stride()[1:] != ups.stride()[1:] or gates.stride(2) != 1:
        gates, ups = gates.contiguous(), ups.contiguous()
    return _run(_Gate, gates, ups)


def _gated(gate_layer: Any, up_layer: Any, down_layer: Any, inputs: Tensor) -> Tensor:
    return down_layer(gate(gate_layer(inputs), up_layer(inputs)))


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
        return None, None, out


class _Gate(torch.autograd.Function):
    @staticmethod
    def arguments(gates: Tensor, ups: Tensor) -> tuple[int, ...]:
        _, rows, width = gates.shape
        assert ups.shape == (1, rows, width)
        return torch.get_num_threads(), rows, width, address(gates), address(ups), gates.stride(1)

    @staticmethod
    def compute(gates: Tensor, ups: Tensor) -> Tensor:
        out = gates.new_empty(gates.shape)
        library().gate(*_Gate.arguments(gates, ups), None, address(out), None)
        return out

    @staticmethod
    def forward(ctx: Any, gates: Tensor, ups: Tensor) -> Tensor:
        ctx.save_for_backward(gates, ups)
        return _Gate.compute(gates, ups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        tensors = gradient.contiguous(), gradient.new_empty(gradient.shape), gradient.new_empty(gradient.shape)
        library().gate(*_Gate.arguments(*ctx.saved_tensors), *map(address, tensors))
        return tensors[1:]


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
