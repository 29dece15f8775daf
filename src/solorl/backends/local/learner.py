"""The local learner: a policy, its optimizer, and the engine that runs it."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from solorl import process
from solorl.backends.local import optimizers, spare
from solorl.backends.local.footprint import require_room
from solorl.backends.local.losses import datum_loss
from solorl.backends.local.options import LocalOptions
from solorl.backends.local.policy import (
    choose_device,
    dtype_name,
    export_policy,
    load_base,
    load_policy,
    packs,
    start_adapter,
)
from solorl.backends.local.wide import WideWeights
from solorl.backends.protocol import Decoding, Request, Sample, Status, Update, UpdateResult
from solorl.backends.settings import Blueprint
from solorl.backends.stop_strings import StopStrings
from solorl.engine import turns
from solorl.engine.attempts import within_means
from solorl.engine.base import Engine, Scored
from solorl.engine.kernels.native.weights import pack_frozen
from solorl.engine.selection import choose_engine
from solorl.engine.tape import Tape
from solorl.errors import BackendError
from solorl.models.multimodal import name_for_both_classes
from solorl.models.pretrained import load_tokenizer
from solorl.records import Datum, Loss


class LocalLearner:
    def __init__(self, blueprint: Blueprint, settings: LocalOptions, policy: Any = None) -> None:
        self.blueprint, self.settings = blueprint, settings
        self.device = choose_device(settings.device)
        self._kind = _kind(blueprint, settings) if policy is None else None
        if loaded := spare.take(self._kind):
            self.policy, self.engine = loaded
            start_adapter(self.policy, blueprint.seed)
            self.engine.weights_changed()
        else:
            self.policy, self.engine = self._load(policy)
        self.adapted = hasattr(self.policy, "get_base_model")
        self.weights = {name: weight for name, weight in self.policy.named_parameters() if weight.requires_grad}
        self._wide = WideWeights(self.weights.values())
        continues = self.adapted and blueprint.trains and (blueprint.model.adapter or blueprint.weights)
        self._start = {name: weight.detach().clone() for name, weight in self.weights.items() if continues}
        self._initial: Engine | None = None
        self._tape: Tape | None = None
        """The activations of the last samples, until the weights change."""

    def _load(self, policy: Any) -> tuple[Any, Engine]:
        blueprint, settings = self.blueprint, self.settings
        if policy is None:
            require_room(blueprint, settings, self.device)
        with process.off_the_heap():
            packed = packs(blueprint.model, settings, self.device)
            policy = load_policy(blueprint, self.device, packed) if policy is None else policy
            if packed:
                pack_frozen(policy)
            model = policy.get_base_model() if hasattr(policy, "get_base_model") else policy
            return policy, choose_engine(model, settings, blueprint.model.dtype == "bfloat16")

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Sample]:
        should_stop = StopStrings(self._tokenizer, decoding.stop_texts) if decoding.stop_texts else None

        def attempt() -> list[Sample]:
            self._tape = None  # so that its memory is lent again
            samples, self._tape = turns.sample(self.engine, requests, decoding, should_stop)
            return samples

        return within_means(self.engine, attempt, sampling=True)

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """A merged model that is only evaluated has no weights for one."""
        return optimizers.build_optimizer(self.policy, self.blueprint.optimizer)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.blueprint.model)

    def logprobs(self, datums: Sequence[Datum], temperature: float, initial: bool = False) -> list[list[float]]:
        items = [Scored.of(datum) for datum in datums]

        def score(engine: Engine) -> list[list[float]]:
            return within_means(engine, lambda: engine.logprobs(items, temperature)[0], release=self._drop_tape)

        if not initial:
            return score(self.engine)
        if not self.adapted:
            if self._initial is None:
                start = load_policy(self.blueprint, self.device)
                self._initial = choose_engine(start, self.settings)
            return score(self._initial)
        try:
            with self._at_start() if self._start else self.policy.disable_adapter():
                self.engine.weights_changed()
                return score(self.engine)
        finally:
            self.engine.weights_changed()

    @contextmanager
    def _at_start(self) -> Iterator[None]:
        """With the adapter that it was opened with in the place of those that have trained."""

        def swap() -> None:
            for name, weight in self.weights.items():
                weight.data, self._start[name] = self._start[name], weight.data

        swap()
        try:
            yield
        finally:
            swap()

    def update(self, update: Update) -> UpdateResult:
        loss, logprobs, budget = self.backward(update)
        if all(values is None for values in logprobs):
            return UpdateResult(0.0, 0.0, logprobs)
        norm, finite = self.step(loss, update.lr)
        return UpdateResult(loss, norm, logprobs, finite, (budget,))

    def backward(self, update: Update) -> tuple[float, list[list[float] | None], int]:
        """Set the gradients. Returns the loss, the log-probabilities of the datums that count, and the token budget."""
        active = [datum for datum in update.datums if any(datum.advantages)]

        def attempt() -> tuple[list[list[float]], float]:
            # Gradients that came to life between a backward pass's large temporaries would fragment the heap.
            for weight in self.weights.values():
                weight.grad = torch.zeros_like(weight) if active else None
            return self.engine.logprobs(
                [Scored.of(datum) for datum in active],
                update.temperature,
                lambda index, logprobs: datum_loss(update.loss, active[index], logprobs),
                self._tape,
            )

        own = self.engine.budget
        if len(update.token_budgets) == 1:
            self.engine.budget = replace(own, tokens=update.token_budgets[0])
        try:
            values, loss = within_means(self.engine, attempt, release=self._drop_tape)
            budget = self.engine.budget.tokens
        finally:
            self.engine.budget, self._tape = own, None
        each = iter(values)
        return loss, [next(each) if any(datum.advantages) else None for datum in update.datums], budget

    def step(self, loss: float, lr: float) -> tuple[float, bool]:
        """Clip and apply the gradients, unless anything is not finite. Returns their norm, and whether they were."""
        with self._wide.in_place():
            return self._step(loss, lr)

    def _step(self, loss: float, lr: float) -> tuple[float, bool]:
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm = self._norm(gradients)
        finite = math.isfinite(loss) and bool(norm.isfinite())
        if finite:
            if limit := self.blueprint.optimizer.max_gradient_norm:
                torch.nn.utils.clip_grads_with_norm_(self.weights.values(), limit, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = lr * group.get("lr_scale", 1.0)
            if self.settings.offload_optimizer:
                optimizers.move_state(self.optimizer, self.device)
            self.optimizer.step()
            if self.settings.offload_optimizer:
                optimizers.move_state(self.optimizer, "cpu")
            self.engine.weights_changed()
        self.optimizer.zero_grad()
        return norm.item(), finite

    def _norm(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.get_total_norm(gradients)

    def loss_gradient(self, loss: Loss, datum: Datum, logprobs: Sequence[float]) -> list[float]:
        """The gradient of the loss with respect to given log-probabilities, for preflight."""
        values = torch.tensor(logprobs, requires_grad=True)
        return torch.autograd.grad(datum_loss(loss, datum, values), values)[0].tolist()

    def _drop_tape(self) -> None:
        self._tape = None

    def save(self, folder: Path) -> None:
        try:
            with self._wide.in_place():
                weights = {name: weight.detach().contiguous() for name, weight in self.weights.items()}
            save_file(weights, folder / "weights.safetensors")
            save_file(optimizers.state_tensors(self.optimizer, self.weights), folder / "optimizer.safetensors")
        except SafetensorError as error:
            raise OSError(f"cannot write {folder}: {error}") from error

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        saved = load_file(folder / "weights.safetensors")
        if saved.keys() != self.weights.keys():
            raise BackendError(f"{folder} holds the weights of another model or adapter than the recipe's.")
        with self._wide.in_place():
            for name, weight in self.weights.items():
                weight.copy_(saved[name])
        optimizers.load_state(self.optimizer, self.weights, load_file(folder / "optimizer.safetensors"))
        self._tape = None
        self.engine.weights_changed()

    def export(self, folder: Path) -> None:
        try:
            with self._wide.in_place():
                export_policy(self.policy, folder)
            if self.adapted:
                name_for_both_classes(folder, self.policy.get_base_model(), self.blueprint.model)
            if self.adapted and Path(self.blueprint.model.name).is_file():
                # Only solorl reads a checkpoint file, so the adapter gets its base beside it.
                load_base(self.blueprint.model, torch.device("cpu")).save_pretrained(folder)
        except SafetensorError as error:
            raise OSError(f"cannot write {folder}: {error}") from error

    def describe(self) -> dict[str, Any]:
        defaults = self.optimizer.defaults if self.weights else {}
        reported = {key: defaults.get(key) for key in ("betas", "eps", "weight_decay")}
        return {
            "path": self.engine.path,
            "kernels": self.engine.kernels.name,
            "device": self.device.type,
            "dtype": dtype_name(self.blueprint.model, self.engine.model),
            "quantized": getattr(self.engine.model, "quantized", False),
            "threads": torch.get_num_threads(),
            "optimizer": {"reported": reported},
        }

    def close(self, status: Status) -> None:
        """Let go of the memory now, since an experiment opens the next learner at once."""
        if status == "success" and getattr(self, "_kind", None):
            spare.leave(self._kind, (self.policy, self.engine))
        vars(self).clear()
        gc.collect()
        torch.cuda.empty_cache()


def _kind(blueprint: Blueprint, settings: LocalOptions) -> str | None:
    """Equal for learners that can take over each other's model: all that loading it, and finding room, depend on."""
    if blueprint.weights or blueprint.model.adapter or not blueprint.model.lora_rank:
        return None
    return repr([blueprint.model, settings, blueprint.optimizer.type, blueprint.longest, blueprint.trains])
