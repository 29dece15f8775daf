"""One worker's part of a sharded learner. Every method is called on all workers at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from solorl import process
from solorl.backends.local import optimizers
from solorl.backends.local.learner import LocalLearner
from solorl.backends.local.losses import datum_loss
from solorl.backends.local.options import LocalOptions
from solorl.backends.local.policy import export_policy
from solorl.backends.local.wide import WideWeights
from solorl.backends.protocol import Decoding, Request, Sample, Update
from solorl.backends.ray.fsdp.loading import layers_of, load_sharded
from solorl.backends.ray.fsdp.lockstep import Lockstep
from solorl.backends.ray.fsdp.room import require_shardable
from solorl.backends.ray.fsdp.transfer import Part, Transfer, read_header
from solorl.backends.settings import Blueprint
from solorl.backends.stop_strings import StopStrings
from solorl.engine.base import Scored
from solorl.errors import BackendError
from solorl.models.multimodal import name_for_both_classes
from solorl.records import Datum

_WEIGHTS, _OPTIMIZER = "weights.safetensors", "optimizer.safetensors"


class ShardedLearner(LocalLearner):
    """Its files have the local learner's format, but go to and from the driver in parts."""

    def __init__(self, blueprint: Blueprint, settings: LocalOptions) -> None:
        # The native kernels keep copies of whole layers. A pass cannot be tried again with less, so it must be lean.
        self.settings = settings.model_copy(update={"native_kernels": False, "gradient_checkpointing": True})
        self.blueprint, self.device = blueprint, torch.device(settings.device)
        require_shardable(blueprint, self.settings, self.device)
        assert dist.group.WORLD
        self.mesh = DeviceMesh.from_group(dist.group.WORLD, self.device.type)
        self.transfer, self.lockstep = Transfer(self.mesh), self._open()
        self.policy, self.engine = self.lockstep.root.policy, self.lockstep.engine
        self.adapted = hasattr(self.policy, "get_base_model")
        self.weights = {name: weight for name, weight in self.policy.named_parameters() if weight.requires_grad}
        self._wide = WideWeights(())  # shards are float32 as it is
        continues = self.adapted and blueprint.trains and (blueprint.model.adapter or blueprint.weights)
        self._start = {name: weight.detach().clone() for name, weight in self.weights.items() if continues}

    def _open(self) -> Lockstep:
        with process.off_the_heap():
            return Lockstep(load_sharded(self.blueprint, self.mesh), self.settings, self.device)

    @cached_property
    def _untrained(self) -> Lockstep:
        return self._open()

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Sample]:
        should_stop = StopStrings(self._tokenizer, decoding.stop_texts) if decoding.stop_texts else None
        return self.lockstep.sample(requests, decoding, should_stop)

    def logprobs(self, datums: Sequence[Datum], temperature: float, initial: bool = False) -> list[list[float]]:
        lockstep = self._untrained if initial and not self.adapted else self.lockstep
        with self._at_start() if initial and self.adapted else nullcontext():
            return lockstep.logprobs([Scored.of(datum) for datum in datums], temperature)[0]

    @contextmanager
    def _at_start(self) -> Iterator[None]:
        """FSDP gathers from a weight's own memory, so the values change places, and not the tensors."""

        @torch.no_grad()
        def swap() -> None:
            for name, start in self._start.items():
                self._start[name] = self.weights[name].clone()
                self.weights[name].copy_(start)

        swap()
        with nullcontext() if self._start else self.policy.disable_adapter():
            yield
        swap()

    def backward(self, update: Update) -> tuple[float, list[list[float] | None], int]:
        active = [index for index, datum in enumerate(update.datums) if any(datum.advantages)]
        own = self.engine.budget
        self.engine.budget = budget = replace(own, tokens=next(iter(update.token_budgets), own.tokens))
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight)
        values, loss = self.lockstep.logprobs(
            [Scored.of(update.datums[index]) for index in active],
            update.temperature,
            lambda number, logprobs: datum_loss(update.loss, update.datums[active[number]], logprobs),
        )
        self.engine.budget, by_index = own, dict(zip(active, values, strict=True))
        return loss, [by_index.get(index) for index in range(len(update.datums))], budget.tokens

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        norm: Any = torch.nn.utils.get_total_norm(gradients)
        return norm.full_tensor()

    def saved(self) -> Iterator[Part]:
        state = optimizers.state_tensors(self.optimizer, self.weights)
        for file, tensors in (_WEIGHTS, self.weights), (_OPTIMIZER, state):
            yield from self.transfer.outgoing(file, tensors, ((n, t.detach()) for n, t in sorted(tensors.items())))

    def restored(self, origin: str, headers: Mapping[str, bytes]) -> Iterator[Part | None]:
        stored = read_header(_WEIGHTS, headers[_WEIGHTS])
        if {name: each.like.shape for name, each in stored.items()} != {n: w.shape for n, w in self.weights.items()}:
            raise BackendError(f"{origin} holds the weights of another model or adapter than the recipe's.")
        self.optimizer.state.clear()
        for name, weight in self.weights.items():
            if stored[name].like.dtype == weight.dtype:
                yield from self.transfer.incoming(stored[name], weight.detach())
            else:
                yield from self.transfer.incoming(stored[name], value := self.transfer.empty(stored[name].like))
                yield None
                weight.detach().copy_(value)
        state: dict[str, Tensor] = {}
        for label, each in read_header(_OPTIMIZER, headers[_OPTIMIZER]).items():
            state[label] = self.transfer.empty(each.like) if each.like.dim() else torch.empty((), dtype=each.like.dtype)
            yield from self.transfer.incoming(each, state[label])
        yield None
        optimizers.load_state(self.optimizer, self.weights, {label: t for label, t in state.items() if not t.dim()})
        for label, tensor in state.items():
            if tensor.dim():  # `load_state` would hold these twice
                name, key = label.split("/")
                self.optimizer.state[self.weights[name]][key] = (
                    tensor.float() if tensor.dtype is torch.bfloat16 else tensor
                )

    def exported(self, folder: Path) -> Iterator[Part]:
        """The first worker writes an adapter, or a model's settings, into `folder`. A model's weights are the parts."""
        first = self.mesh.get_rank() == 0
        if self.adapted:
            whole = {name: _whole(weight).cpu() for name, weight in self.weights.items()}
            if first:
                export_policy(self.policy, folder, state_dict=whole)
                name_for_both_classes(folder, self.lockstep.model, self.blueprint.model)
            return iter(())
        if first:
            export_policy(self.policy, folder, state_dict={})
            (folder / "model.safetensors").unlink(missing_ok=True)
        likes = dict(self._as_stored(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")))
        return self.transfer.outgoing("model.safetensors", likes, self._as_stored(_whole))

    def _as_stored(self, fetch: Any) -> Iterator[tuple[str, Tensor]]:
        """A layer at a time, under the names and in the forms that the model's own files have."""
        model = self.policy
        state, tied = model.state_dict(keep_vars=True), model.all_tied_weights_keys
        homes = {id(weight): layer for layer in layers_of(model) for weight in layer.parameters()}
        units: dict[Any, dict[str, Tensor]] = {}
        for name, tensor in state.items():
            if tensor is not state.get(tied.get(name)):
                units.setdefault(homes.get(id(tensor), name), {})[name] = tensor
        for unit in units.values():
            yield from revert_weight_conversion(model, {name: fetch(t) for name, t in unit.items()}).items()


def _whole(tensor: Tensor) -> Tensor:
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]
