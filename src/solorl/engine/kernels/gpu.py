"""Layers in fewer kernel launches, which is what a GPU's decoding spends its time on."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn.functional import linear, rms_norm


def stand_ins(layer: Any) -> Iterator[tuple[Any, Callable]]:
    """The norms of a known architecture's layer. Gemma's add 1 to their weight, which 16 bits would round."""
    for module in layer.modules():
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
            weight, epsilon = module.weight, module.variance_epsilon
            yield module, partial(rms_norm, normalized_shape=weight.shape, weight=weight, eps=epsilon)


class Adapted:
    """A linear layer with LoRA, multiplied in the base's type. PEFT would make a float32 copy of every input."""

    def __init__(self, module: Any) -> None:
        self.module, self.base, self.scale = module, module.get_base_layer(), module.scaling["default"]
        self.factors = module.lora_A["default"].weight, module.lora_B["default"].weight

    @staticmethod
    def suits(module: Any) -> bool:
        plain = isinstance(module, lora.Linear) and not module.lora_variant and not module.lora_bias["default"]
        return plain and type(module.get_base_layer()) is torch.nn.Linear

    def _cast(self) -> list[Tensor]:
        return [factor.to(self.base.weight.dtype).T for factor in self.factors]

    @torch.no_grad()
    def refresh(self) -> None:
        """Take in the current weights."""
        self._kept, self._off = self._cast(), self.module.disable_adapters

    def __call__(self, inputs: Tensor) -> Tensor:
        flat = inputs.reshape(-1, inputs.shape[-1])
        output = linear(flat, self.base.weight, self.base.bias)
        if not self._off:
            down, up = self._cast() if torch.is_grad_enabled() else self._kept
            output.addmm_(flat @ down, up, alpha=self.scale)
        return output.view(*inputs.shape[:-1], -1)
