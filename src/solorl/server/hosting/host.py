"""The base model, on which adapters take turns to sample and to be scored."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import load_file
from torch import Tensor

from solorl.backends.local import optimizers
from solorl.backends.local.footprint import require_room
from solorl.backends.local.losses import datum_loss
from solorl.backends.local.policy import add_lora, choose_device, dtype_name, load_base, packs
from solorl.backends.local.settings import LocalSettings
from solorl.backends.protocol import Request, Sample
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.backends.stop_strings import StopStrings
from solorl.backends.tinker.dialect import LORA_ALPHA
from solorl.engine.attempts import within_means
from solorl.engine.base import Engine, Scored
from solorl.engine.memory import total_memory
from solorl.engine.scheduler import generate
from solorl.engine.selection import choose_engine
from solorl.engine.tape import Tape
from solorl.models import pretrained
from solorl.models.settings import ModelSettings
from solorl.records import Datum, Loss, Tokens
from solorl.server.hosting.adapters import OPTIMIZER_FILE, WEIGHTS_FILE, Adapter, Snapshot
from solorl.server.hosting.sampling import SamplingView, truncated
from solorl.server.jobs import Example, ForwardRequest, SamplingParams

_ENGINES_KEPT, _TAPES_KEPT = 2, 4


@dataclass
class _Stage:
    """An engine for one rank. Adapters take turns in it."""

    policy: Any
    engine: Engine
    weights: dict[str, Tensor]
    version: str = ""


class Host:
    def __init__(self, model: ModelSettings, settings: LocalSettings) -> None:
        self.settings = settings
        config, self.tokenizer = pretrained.load_config(model), pretrained.load_tokenizer(model)
        self.stop_ids = pretrained.stop_ids(model, config, self.tokenizer)
        self.context = pretrained.context_length(config)
        device = choose_device(settings.device)
        require_room(Blueprint(model, OptimizerSettings(), 0), settings, device)
        self.base = load_base(model, device, packs(model, settings, device))
        self.vocabulary: int = self.base.get_output_embeddings().weight.shape[0]
        self.dtype = dtype_name(model, self.base)
        self._rounds = model.dtype == "bfloat16"
        self._stages: dict[int, _Stage] = {}
        self._kept: dict[str, Tape] = {}
        self.path = self._stage(model.lora_rank).engine.path

    def _adapted(self, rank: int, seed: int) -> tuple[Any, dict[str, Tensor]]:
        """A PEFT model over the base model's own tensors, and its LoRA weights under their names in PEFT's files."""
        shared = {id(tensor): tensor for tensor in (*self.base.parameters(), *self.base.buffers())}
        policy = add_lora(copy.deepcopy(self.base, shared), rank, LORA_ALPHA, seed)
        return policy, {name.replace(".default.", "."): w for name, w in policy.named_parameters() if w.requires_grad}

    def _stage(self, rank: int) -> _Stage:
        stage = self._stages.pop(rank, None)
        if stage is None:
            if len(self._stages) == _ENGINES_KEPT:
                del self._stages[next(iter(self._stages))]
                self._kept.clear()
            policy, weights = self._adapted(rank, 0)
            stage = _Stage(policy, choose_engine(policy.get_base_model(), self.settings, self._rounds), weights)
        self._stages[rank] = stage
        return stage

    @torch.no_grad()
    def _holding(self, source: Adapter | Snapshot) -> _Stage:
        stage = self._stage(source.rank or next(reversed(self._stages)))
        if stage.version != source.version:
            tensors, stage.version = source.tensors(), ""
            for name, weight in stage.weights.items():
                weight.copy_(tensors[name] if tensors else torch.zeros(()))
            stage.engine.weights_changed()
            stage.version = source.version
        return stage

    def create(self, rank: int, seed: int) -> Adapter:
        policy, weights = self._adapted(rank, seed)
        return Adapter(policy.peft_config["default"], weights)

    def restore(self, folder: Path, rank: int, with_optimizer: bool) -> Adapter:
        stage, saved = self._stage(rank), load_file(folder / WEIGHTS_FILE)
        tensors = {name: saved[name].to(weight.device) for name, weight in stage.weights.items()}
        adapter = Adapter(stage.policy.peft_config["default"], tensors)
        if with_optimizer:
            optimizers.load_state(adapter.optimizer, adapter.weights, load_file(folder / OPTIMIZER_FILE))
        return adapter

    def forget(self, adapter: Adapter) -> None:
        """Let go of the activations that were kept for its next backward pass."""
        self._kept.pop(adapter.version, None)

    def sample(
        self, source: Adapter | Snapshot, requests: Sequence[Request], sampling: SamplingParams, scored: set[Tokens]
    ) -> tuple[list[Sample], dict[Tokens, list[float]]]:
        """Also gives, for each prompt in `scored`, the log-probabilities of its tokens after the first."""
        engine, decoding = self._holding(source).engine, sampling.decoding
        if decoding.for_update:
            self._kept.pop(source.version, None)
        should_stop = StopStrings(self.tokenizer, decoding.stop_texts) if decoding.stop_texts else None
        view: Any = SamplingView(engine, truncated(engine.head, sampling), scored)

        def attempt() -> tuple[list[Sample], Tape | None]:
            prompts = [request.prompt_ids for request in requests]
            tape = engine.new_tape(prompts, decoding.max_tokens) if decoding.for_update else None
            return generate(view, requests, decoding, tape=tape, should_stop=should_stop), tape

        samples, tape = within_means(engine, attempt, sampling=True, release=self._kept.clear)
        if tape:
            self._kept[source.version] = tape
            roomy = psutil.Process().memory_info().rss < total_memory(engine.device) / 2
            self._kept = dict(list(self._kept.items())[-(_TAPES_KEPT if roomy else 1) :])
        return samples, view.prompt_logprobs

    def score(self, adapter: Adapter, scoring: ForwardRequest) -> tuple[list[list[float]], float]:
        """The examples' log-probabilities and loss. The gradient is added to the adapter's whole, or not at all."""
        stage, examples = self._holding(adapter), scoring.examples
        if not scoring.backward:
            score = partial(stage.engine.logprobs, [Scored(e.inputs, e.targets) for e in examples], scoring.temperature)
            rows = within_means(stage.engine, score, release=self._kept.clear)[0]
            pairs = zip(examples, rows, strict=True)
            return rows, sum(_loss(scoring.loss, example, torch.tensor(row)).item() for example, row in pairs)
        counts = [not scoring.skips_idle or any(_strengths(example)) for example in examples]
        active = [example for example, counted in zip(examples, counts, strict=True) if counted]

        def attempt() -> tuple[list[list[float]], float]:
            stage.policy.zero_grad()
            return stage.engine.logprobs(
                [Scored(example.inputs, example.targets) for example in active],
                scoring.temperature,
                lambda index, logprobs: _loss(scoring.loss, active[index], logprobs),
                self._kept.pop(adapter.version, None),
            )

        rows, loss = within_means(stage.engine, attempt, release=self._kept.clear)
        for name, weight in stage.weights.items():
            own, gradient, weight.grad = adapter.weights[name], weight.grad, None
            if gradient is not None:
                own.grad = gradient if own.grad is None else own.grad.add_(gradient)
        adapter.loss += loss
        each = iter(rows)
        return [next(each) if counted else [] for counted in counts], loss


def _strengths(example: Example) -> tuple[float, ...]:
    return example.values.get("weights") or example.values["advantages"]


def _loss(loss: Loss, example: Example, logprobs: Tensor) -> Tensor:
    mask, sampler_logprobs = (1,) * len(example.targets), example.values.get("logprobs", (0.0,) * len(example.targets))
    return datum_loss(loss, Datum((), example.targets, mask, sampler_logprobs, _strengths(example)), logprobs)
