"""The sets of arithmetic that the tuned path can run on. Each part has the same contract in all."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from solorl.engine.kernels import attention, cache, gpu, products
from solorl.engine.kernels.native import attention as native_attention
from solorl.engine.kernels.native import cache as native_cache
from solorl.engine.kernels.native import products as native_products
from solorl.engine.kernels.native import rowwise
from solorl.engine.tree import TokenTree


@dataclass(frozen=True)
class Kernels:
    name: str
    pack_linear: Callable[[Sequence[Tensor], Sequence[Tensor] | None, bool], products.Linear]
    pack_head: Callable[[Tensor, Tensor | None], products.HeadProduct]
    matmul: Callable[..., Tensor]
    attention: Callable[[TokenTree], attention.Attend]
    cache: Callable[[cache.CacheShape], cache.Cache]
    stand_ins: Callable[[Any], Iterable[tuple[Any, Callable]]]
    native: bool = False
    rounds: bool = False
    """Whether matrix products round their factors to bfloat16. All else is in the model's own type."""
    gpu: bool = False
    """Whether adapters are multiplied in the model's own type too."""


TORCH = Kernels(
    name="torch",
    pack_linear=products.PackedLinear,
    pack_head=products.pack_head,
    matmul=products.matmul,
    attention=lambda tree: attention.TreeAttention(tree, 0, len(tree)),
    cache=cache.DecodeCache,
    stand_ins=lambda layer: (),
)
GPU = replace(TORCH, name="gpu", stand_ins=gpu.stand_ins, gpu=True)
NATIVE = Kernels(
    name="native",
    pack_linear=native_products.PackedLinear,
    pack_head=native_products.pack_head,
    matmul=native_products.matmul,
    attention=native_attention.TreeAttention,
    cache=native_cache.NodeCache,
    stand_ins=rowwise.stand_ins,
    native=True,
)
NATIVE_BFLOAT16 = replace(
    NATIVE,
    name="native bfloat16",
    pack_linear=partial(native_products.PackedLinear, rounds=True),
    pack_head=partial(native_products.pack_head, rounds=True),
    matmul=partial(native_products.matmul, rounds=True),
    rounds=True,
)
