"""Muon for a model's inner matrices and AdamW for its other weights, as one optimizer.

`torch.optim.Muon` does not serve: it scales the rate by each matrix's shape, and iterates in bfloat16.
"""

from typing import Any

import torch
from torch import Tensor

from solorl.backends.settings import OptimizerSettings

MOMENTUM = 0.95
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 3
_STATE_SPACE = {"A_log", "D", "dt_bias"}


def route(model: Any) -> list[dict[str, Any]]:
    """The trainable weights as parameter groups. LoRA's factors count as inner matrices."""
    ends = [model.get_output_embeddings(), *(m for m in model.modules() if isinstance(m, torch.nn.Embedding))]
    outer = {id(weight) for module in ends if module is not None for weight in module.parameters()}
    matrices, state_space, others = [], [], []
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        if name.rpartition(".")[2] in _STATE_SPACE:
            state_space.append(weight)
        elif weight.ndim == 2 and id(weight) not in outer:
            matrices.append(weight)
        else:
            others.append(weight)
    return [
        {"params": matrices, "muon": True, "weight_decay": 0.0},
        {"params": state_space, "lr_scale": 0.1, "weight_decay": 0.0},
        {"params": others},
    ]


def orthogonalize(matrix: Any) -> Tensor:
    """Push every singular value toward 1, keeping the singular vectors. A zero matrix stays zero."""
    if hasattr(matrix, "full_tensor"):  # each worker that holds some of its rows works on the whole
        from torch.distributed.tensor import distribute_tensor

        whole = orthogonalize(matrix.full_tensor())
        return distribute_tensor(whole, matrix.device_mesh, matrix.placements, src_data_rank=None)
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T.float() if tall else matrix.float()
    wide = wide / wide.norm().clamp(min=1e-20)
    for linear, cubic, quintic in _NEWTON_SCHULZ:
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if tall else wide


class Muon(torch.optim.AdamW):
    """Groups marked `muon` step along their orthogonalised momentum. The rest are left to AdamW."""

    def __init__(self, groups: list[dict[str, Any]], settings: OptimizerSettings) -> None:
        scaled = [group | {"lr": settings.nominal_lr * group.get("lr_scale", 1.0)} for group in groups]
        super().__init__(scaled, settings.nominal_lr, settings.betas, settings.eps, settings.weight_decay, fused=True)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            for weight in group["params"] if group.get("muon") else []:
                if weight.grad is not None:
                    weight.sub_(orthogonalize(self._momentum(weight)), alpha=group["lr"])

    def _momentum(self, weight: Any) -> Tensor:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return state["momentum"].mul_(MOMENTUM).add_(weight.grad)
