"""Matrix products of a few rows with a large weight, which is what decoding on a CPU spends its time on."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]
"""[rows, in] -> [rows, out], without a gradient."""
HeadProduct = Callable[[Tensor, Tensor | None], Tensor]
"""The same, and it may use the second tensor [rows, out] for its result."""
_FEW_ROWS, _FEW_HEAD_ROWS, _USUAL_ROWS = 384, 64, 16


class Linear(Protocol):
    """Linear layers that read the same input, as one."""

    def adapt(self, downs: Sequence[Tensor], ups: Sequence[Tensor]) -> None:
        """Set each member's LoRA factors, [rank, in] and [out, rank], or give none."""

    def __call__(self, inputs: Tensor) -> Tensor:
        """[rows, in] -> the members' outputs side by side, without a gradient."""


class PackedLinear:
    """`weights` are its members', each [out, in]."""

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor] | None, frozen: bool) -> None:
        weight, bias = torch.cat(list(weights)).contiguous(), torch.cat(list(biases)) if biases else None
        self._product = (pack_halved(weight, bias) if frozen else None) or pack(weight, bias)
        self._widths = [len(each) for each in weights]
        self._ups: list[Tensor] = []

    def adapt(self, downs: Sequence[Tensor], ups: Sequence[Tensor]) -> None:
        self._ups = [up.T.contiguous() for up in ups]
        if downs:
            self._down = torch.cat([down.T for down in downs], 1)

    def __call__(self, inputs: Tensor) -> Tensor:
        output = self._product(inputs)
        if self._ups:
            lows = torch.mm(inputs, self._down).split_with_sizes([len(up) for up in self._ups], 1)
            for part, low, up in zip(output.split_with_sizes(self._widths, 1), lows, self._ups, strict=True):
                part.addmm_(low, up)
        return output


def pack_head(weight: Tensor, bias: Tensor | None) -> HeadProduct:
    halved = None if weight.requires_grad else pack_halved(weight, bias)

    def product(hidden: Tensor, out: Tensor | None) -> Tensor:
        if out is None or len(hidden) <= _FEW_HEAD_ROWS:
            return halved(hidden) if halved else multiply(hidden, weight, bias)
        torch.mm(hidden, weight.T, out=out)
        return out if bias is None else out.add_(bias)

    return product


def matmul(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """The product, added to `onto` if that is given."""
    return left @ right if onto is None else onto.addmm_(left, right)


def multiply(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """inputs: [rows, in], weight: [out, in] -> [rows, out]."""
    rows = inputs.shape[0]
    if rows > _FEW_ROWS or not inputs.is_cpu:
        return torch.nn.functional.linear(inputs, weight, bias)
    # With the weight on the left, BLAS streams it as it lies and packs the few rows: up to twice as fast. Its kernels
    # take 4 or 8 rows at once, and each remainder costs another pass over the weight, so 16 rows are faster than 13.
    if spare := -rows % (4 if rows <= 4 else 8):
        inputs = torch.nn.functional.pad(inputs, (0, 0, 0, spare))
    product = weight @ inputs.T if bias is None else torch.addmm(bias[:, None], weight, inputs.T)
    return product.T[:rows].contiguous()


def pack(weight: Tensor, bias: Tensor | None) -> Product:
    """The product with a float32 weight, laid out as oneDNN reads it where that can be had."""
    return _by_onednn(weight, bias) if _works(_by_onednn) else lambda inputs: multiply(inputs, weight, bias)


def pack_halved(weight: Tensor, bias: Tensor | None) -> Product | None:
    """The same float32 arithmetic from a weight stored in 16 bits, or None if storing it so would change it.

    A checkpoint that came in 16 bits fits. With half as much to read, a few rows take half the time.
    """
    if not _works(_by_fbgemm):
        return None
    # float16 holds every bfloat16 weight but those under 1e-5, whose errors must stay below float32's own rounding.
    fits = torch.dist(weight.half().float(), weight) <= torch.finfo(torch.float32).eps * weight.norm()
    return _by_fbgemm(weight, bias) if fits else None


def _by_onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")


def _by_fbgemm(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    return lambda inputs: torch.ops.quantized.linear_dynamic_fp16(inputs, packed)


@functools.cache
def _works(packer: Callable[[Tensor, Tensor], Product]) -> bool:
    """Both interfaces are private to torch and missing from some builds, so each is tried before it is trusted."""
    weight, inputs = torch.arange(96.0).view(8, 12).sin().half().float(), torch.arange(36.0).view(3, 12).cos()
    try:
        return torch.allclose(packer(weight, torch.ones(8))(inputs), inputs @ weight.T + 1, atol=1e-5)
    except (AttributeError, RuntimeError, TypeError):
        return False
