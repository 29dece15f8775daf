"""Matrix products of a few rows with a large weight, which is what decoding on a CPU spends its time on."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]
"""[rows, in] -> [rows, out], without a gradient."""
_FEW_ROWS, _USUAL_ROWS = 384, 16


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
