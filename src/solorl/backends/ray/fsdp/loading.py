"""Loads a policy so that each worker reads, and keeps, only its own rows of every weight."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.core_model_loading import Concatenate, MergeModulelist
from transformers.modeling_layers import GradientCheckpointingLayer

from solorl.backends.local.policy import base_dtype, load_policy
from solorl.backends.settings import Blueprint
from solorl.errors import InputError
from solorl.models import pretrained
from solorl.models.settings import ModelSettings


class Root(nn.Module):
    """FSDP's outermost unit: the weights outside the layers, which are whole from a call until `reshard`.

    The engine reads the embeddings and the head outside the model's own `forward`, so the model cannot be that unit.
    """

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def layers_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def own_rows(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    """As FSDP cuts a tensor. The last workers may get fewer rows, or none."""
    rows = -(-len(whole) // mesh.size())
    return whole[rows * mesh.get_rank() :][:rows]


def as_sharded(rows: Tensor, like: Tensor, mesh: DeviceMesh) -> DTensor:
    stride = torch.empty(like.shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=like.shape, stride=stride)


def load_sharded(blueprint: Blueprint, mesh: DeviceMesh) -> Any:
    """Gives a `Root`. Whatever trains is kept in float32, also where it is gathered in bfloat16."""
    device, rows = torch.device(mesh.device_type), dict[Tensor, Tensor]()
    dtype = base_dtype(blueprint.model, device)

    def hollow(weight: Any) -> Tensor:
        """Takes no memory. Unlike on the meta device, PEFT gives real values to an adapter for it."""
        shell = nn.Parameter(torch.zeros((), dtype=weight.dtype).expand(weight.shape), weight.requires_grad)
        rows[shell] = weight.to_local().detach()
        return shell

    def load_hollow(settings: ModelSettings, *_: Any) -> Any:
        return _replace_weights(_read_own_rows(settings, dtype, mesh), hollow)

    def on_meta(weight: Tensor) -> Tensor:
        kind = torch.float32 if weight.requires_grad else weight.dtype
        return nn.Parameter(torch.empty(weight.shape, dtype=kind, device="meta"), weight.requires_grad)

    policy = load_policy(blueprint, device, load=load_hollow)
    waiting = [rows.pop(w) if w in rows else own_rows(w.detach(), mesh).clone() for w in policy.parameters()][::-1]
    root = Root(_replace_weights(policy, on_meta))
    cast = None if hasattr(policy, "get_base_model") else dtype
    precision = MixedPrecisionPolicy(cast, torch.float32, cast_forward_inputs=False)
    units: list[Any] = [*reversed(layers_of(policy)), root]
    for unit in units:
        fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=unit is not root)
        # Losses are sums, where FSDP would average. Gloo has no scaled sum.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)

    def filled(weight: Tensor) -> Tensor:
        held = waiting.pop().to(device, weight.dtype).contiguous()
        return nn.Parameter(as_sharded(held, weight, mesh), weight.requires_grad)

    return _replace_weights(root, filled)


def _read_own_rows(settings: ModelSettings, dtype: torch.dtype, mesh: DeviceMesh) -> Any:
    """Of a weight that it finds sharded in the empty model, transformers reads only this worker's part."""
    in_memory = DeviceMesh.from_group(mesh.get_group(), "cpu")

    def sharded(module: nn.Module, name: str, weight: Any) -> Any:
        if weight is None or not weight.is_meta or isinstance(weight, DTensor):
            return None
        return nn.Parameter(as_sharded(own_rows(weight.detach(), mesh), weight, in_memory), weight.requires_grad)

    # Some models work out starting values from a weight and plain tensors, even where they then keep the loaded ones.
    with register_module_parameter_registration_hook(sharded), implicit_replication():
        model = pretrained.load_model(settings, dtype).eval()
    for operation in (each for used in model._weight_conversions for each in getattr(used, "operations", ())):
        # Experts are stacked, and joined along another dimension. Any other change would move values between rows.
        if not isinstance(operation, MergeModulelist) and not (isinstance(operation, Concatenate) and operation.dim):
            raise InputError(
                f"backend.shard: transformers rearranges the weights of {settings.name} as it loads them. Load it "
                "once, save it with save_pretrained(folder, save_original_format=False), and name that folder."
            )
    return model


def _replace_weights(model: Any, make: Callable[[Any], Tensor]) -> Any:
    """In the order of `parameters()`, and once for each, so that tied weights stay tied."""
    once = cache(make)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, once(weight))
    return model
