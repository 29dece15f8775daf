"""Matrix products of a few rows with a large weight, which is what decoding on a CPU spends its time on."""

import functools

import torch
from torch import Tensor

_FEW_ROWS, _USUAL_ROWS = 384, 16


def multiply(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """inputs: [rows, in], weight: [out, in], plain or packed -> [rows, out]."""
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    rows = inputs.shape[0]
    if rows > _FEW_ROWS or not inputs.is_cpu:
        return torch.nn.functional.linear(inputs, weight, bias)
    # With the weight on the left, BLAS streams it as it lies and packs the few rows: up to twice as fast. Its kernels
    # take 4 or 8 rows at once, and each remainder costs another pass over the weight, so 16 rows are faster than 13.
    if spare := -rows % (4 if rows <= 4 else 8):
        inputs = torch.nn.functional.pad(inputs, (0, 0, 0, spare))
    product = weight @ inputs.T if bias is None else torch.addmm(bias[:, None], weight, inputs.T)
    return product.T[:rows].contiguous()


def pack(weight: Tensor) -> Tensor:
    """The weight in the order in which oneDNN reads it, or as it is where that cannot be had."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS) if _packing_works() else weight


@functools.cache
def _packing_works() -> bool:
    """The interface is private to torch, so it is tried before it is trusted."""
    weight, inputs, bias = torch.arange(96.0).view(8, 12).sin(), torch.arange(36.0).view(3, 12).cos(), torch.ones(8)
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        return torch.allclose(multiply(inputs, packed, bias), inputs @ weight.T + bias, atol=1e-5)
    except (AttributeError, RuntimeError, TypeError):
        return False
