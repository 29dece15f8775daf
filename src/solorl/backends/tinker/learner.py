"""The learner on a Tinker service. Deadlines, waiting and recovery belong to the session that calls it."""

import logging
import math
import secrets
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tinker
from tinker.lib.retry_handler import RetryConfig

from solorl.backends.protocol import Decoding, Request, Sample, Status, Update, UpdateResult
from solorl.backends.settings import Blueprint
from solorl.backends.stop_strings import StopStrings
from solorl.backends.tinker import dialect, saved
from solorl.backends.tinker.connection import Connection, Rejected
from solorl.backends.tinker.datums import read_logprobs, read_loss, read_sample, to_tinker
from solorl.backends.tinker.options import TinkerOptions
from solorl.errors import BackendBusy, BackendError, InputError, ModelLost
from solorl.models.pretrained import load_tokenizer
from solorl.records import Datum

logger = logging.getLogger(__name__)

# Otherwise the SDK samples again in silence after a 410, and the journal would not count those rollouts.
_NO_RESAMPLING = RetryConfig(enable_retry_logic=False)
_SCRATCH_SECONDS = 3600
_ON_THE_SERVER = "`solorl eval` and `solorl chat` use them where they are."


class TinkerLearner:
    def __init__(self, blueprint: Blueprint, settings: TinkerOptions) -> None:
        self.blueprint, self.settings = blueprint, settings
        self.connection = Connection(settings)
        self.service = self.connection.service
        self._evaluated = blueprint.weights and saved.path_of(blueprint.weights, blueprint.trains)
        self._trainer: Any = None
        self._untrained: Any = None
        self._sampler: Any = None
        self._stray_gradient = self._warned_of_stops = False

    @property
    def trainer(self) -> Any:
        """Made on first use, since a run that resumes loads another at once."""
        if self._trainer is None:
            self._trainer = self._first()
        return self._trainer

    def _first(self) -> Any:
        """A client with the weights that the run starts from. A new adapter changes no output."""
        adapter = self.blueprint.model.adapter
        path = self._evaluated or (adapter and saved.read_path(Path(adapter), "state_path"))
        return self._restore(path, optimizer=False) if path else self._create()

    def turned_away(self) -> str | None:
        """How the server has refused calls since this was last asked, if it has."""
        status = self.connection.refusals.take()
        return f"Tinker answers {status}{', so check your billing' * (status == 402)}." if status else None

    def _create(self) -> Any:
        def create(seed: int | None) -> Any:
            with self.connection.translating(numbered=False):
                call = self.service.create_lora_training_client(model.name, model.lora_rank, seed, train_unembed=False)
                return self.connection.result(call)

        model = self.blueprint.model
        try:
            return create(self.blueprint.seed)
        except Rejected:  # some servers take no seed
            return create(None)

    def _restore(self, path: str, optimizer: bool) -> Any:
        service = self.service
        restore: Any = service.create_training_client_from_state
        if optimizer:
            restore = service.create_training_client_from_state_with_optimizer
        with self.connection.translating(numbered=False):
            return self.connection.result(restore(path, base_model=self.blueprint.model.name))

    def _call(self, method: str, *arguments: Any, client: Any = None, **options: Any) -> Any:
        client = client or self.trainer
        with self.connection.translating(numbered=True):
            return self.connection.result(getattr(client, method)(*arguments, **options))

    @property
    def _arch(self) -> str:
        samples_only = self._evaluated and "/weights/" not in self._evaluated
        return "" if samples_only else self.trainer.get_info().model_data.arch or ""

    @property
    def _ours(self) -> bool:
        """Whether the server is `solorl serve`, and so takes the hints in `dialect`."""
        return self._arch.startswith(dialect.ARCH_PREFIX)

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Sample]:
        if not requests:
            return []
        if decoding.for_update:
            self._scoring_at(decoding.temperature)
        sampler = self._sampler_for(len(requests), decoding)
        # The API takes strings or ids, never both. With strings, a server adds its own idea of the model's end.
        stop = list(decoding.stop_texts or decoding.stop_ids)
        shared = dict(max_tokens=decoding.max_tokens, temperature=decoding.temperature, stop=stop)
        asked = [
            (
                tinker.ModelInput.from_ints(list(r.prompt_ids)),
                tinker.SamplingParams.model_validate(shared | {"seed": r.seed}),
            )
            for r in requests
        ]
        with self.connection.translating(numbered=False):
            calls = [sampler.sample(prompt, 1, params, decoding.prompt_logprob) for prompt, params in asked]
            responses = self.connection.results(calls)
        samples = [read_sample(*pair, decoding) for pair in zip(responses, requests, strict=True)]
        return self._cut_at_stops(samples, decoding) if decoding.stop_texts else samples

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.blueprint.model)

    def _cut_at_stops(self, samples: list[Sample], decoding: Decoding) -> list[Sample]:
        """End each sample where the local backend would, should the server have gone further."""
        completes = StopStrings(self._tokenizer, decoding.stop_texts)

        def cut(sample: Sample) -> Sample:
            ids = sample.sampled_ids
            for end in range(1, len(ids) + 1):
                if ids[end - 1] in decoding.stop_ids or completes(ids[:end]):
                    return Sample(ids[:end], sample.logprobs[:end], "stop", sample.features)
            if sample.stop_reason == "stop" and not self._warned_of_stops:
                self._warned_of_stops = True
                logger.warning(
                    "The Tinker server ended a reply without returning its stop string, so rewards do not see it and "
                    "it is not trained on. If they need it, remove sampling.stop or use another server."
                )
            return sample

        return [cut(sample) for sample in samples]

    def _sampler_for(self, size: int, decoding: Decoding) -> Any:
        if self._ours:
            return self._sampler_at(dialect.batch_path(self.trainer.model_id, size, decoding.for_update))
        if self._sampler is None and self._trainer is None and self._evaluated:
            self._sampler = self._sampler_at(self._evaluated)
        elif self._sampler is None:
            self._sampler = self._call("save_weights_and_get_sampling_client", retry_config=_NO_RESAMPLING)
        return self._sampler

    def _sampler_at(self, path: str) -> Any:
        with self.connection.translating(numbered=False):
            call = self.service.create_sampling_client(path, self.blueprint.model.name, _NO_RESAMPLING)
            return self.connection.result(call)

    def _scoring_at(self, temperature: float) -> dict[str, float]:
        """The `loss_fn_config` that makes the learner's log-probabilities those of the sampler."""
        if temperature in (0, 1):
            return {}
        if not self._ours:
            raise InputError(
                "This Tinker server scores tokens at temperature 1 only. "
                "Set sampling.temperature = 1, with no target_entropy."
            )
        return {dialect.TEMPERATURE: temperature}

    def logprobs(self, datums: Sequence[Datum], temperature: float, initial: bool = False) -> list[list[float]]:
        if not datums:
            return []
        if initial:
            self._untrained = self._untrained or self._first()
        config, client = self._scoring_at(temperature), self._untrained if initial else None
        data = [to_tinker(datum, self._ours, weights=[0.0] * len(datum.sampled_ids)) for datum in datums]
        return read_logprobs(self._call("forward", data, "cross_entropy", config or None, client=client), datums)

    def update(self, update: Update) -> UpdateResult:
        if not any(any(datum.advantages) for datum in update.datums):
            return UpdateResult(0.0, 0.0, [None] * len(update.datums))
        if self._stray_gradient:
            # The API cannot clear a gradient, but a saved state holds none.
            self._load(self._call("save_state", _new_name("scratch"), ttl_seconds=_SCRATCH_SECONDS).path)
        self._stray_gradient = True
        loss, logprobs = self._backward(update)
        if not math.isfinite(loss):
            return UpdateResult(loss, None, logprobs, finite=False)
        # Only now: a step that was sent along would be taken even after a failed backward pass.
        optimizer = self.blueprint.optimizer
        adam = tinker.AdamParams(
            learning_rate=update.lr,
            beta1=optimizer.betas[0],
            beta2=optimizer.betas[1],
            eps=optimizer.eps,
            weight_decay=optimizer.weight_decay,
            grad_clip_norm=optimizer.max_gradient_norm,
        )
        metrics = self._call("optim_step", adam).metrics or {}
        self._stray_gradient, self._sampler = False, None
        return UpdateResult(loss, metrics.get("grad_norm:mean"), logprobs, metrics.get("update_successful:mean") != 0)

    def _backward(self, update: Update) -> tuple[float, list[list[float] | None]]:
        config, spec, hinted = self._scoring_at(update.temperature), update.loss, self._ours
        datums = [datum for datum in update.datums if any(datum.advantages)]
        if spec.type in dialect.LOSS_INPUTS:
            if spec.type in ("ppo", "cispo"):
                config |= {"clip_low_threshold": spec.low, "clip_high_threshold": spec.high}
            data = [to_tinker(datum, hinted, **_loss_inputs(spec.type, datum)) for datum in datums]
            output = self._call("forward_backward", data, spec.type, config or None)
            loss, rows = read_loss(output), read_logprobs(output, datums)
        else:
            loss, rows = self._folded_backward(update, datums, config)
        each = iter(rows)
        return loss, [next(each) if any(datum.advantages) else None for datum in update.datums]

    def _folded_backward(
        self, update: Update, datums: list[Datum], config: dict[str, float]
    ) -> tuple[float, list[list[float]]]:
        """Any other loss has the gradient of a cross-entropy whose weights are its slopes at the current weights."""
        import torch

        from solorl.backends.local.losses import datum_loss

        values = [torch.tensor(row, requires_grad=True) for row in self.logprobs(datums, update.temperature)]
        losses = [datum_loss(update.loss, *pair) for pair in zip(datums, values, strict=True)]
        total = torch.stack(losses).double().sum()
        weights = [(-slope).tolist() for slope in torch.autograd.grad(total, values)]
        data = [to_tinker(datum, self._ours, weights=row) for datum, row in zip(datums, weights, strict=True)]
        output = self._call("forward_backward", data, "cross_entropy", config or None)
        logprobs = read_logprobs(output, datums)
        # Zero for a server that sums over tokens. For any other, preflight then sees the wrong loss.
        excess = read_loss(output) + float(np.concatenate(weights) @ np.concatenate(logprobs))
        return total.item() + excess, logprobs

    def save(self, folder: Path) -> None:
        saved.write_paths(folder, state_path=self._call("save_state", _new_name("state")).path)

    def load(self, folder: Path) -> None:
        self._load(saved.read_path(folder, "state_path"))

    def _load(self, path: str) -> None:
        self._trainer = self._restore(path, optimizer=True)
        self._stray_gradient, self._sampler = False, None

    def export(self, folder: Path) -> None:
        name = _new_name("final")
        state, sampler = self._call("save_state", name), self._call("save_weights_for_sampler", name)
        saved.write_paths(
            folder, base_model=self.blueprint.model.name, state_path=state.path, sampler_path=sampler.path
        )

    def download(self, folder: Path) -> None:
        """Write the weights as a PEFT adapter, if the server hands them out."""
        try:
            path = self._call("save_weights_external", _new_name("export"), ttl_seconds=_SCRATCH_SECONDS).path
            with self.connection.translating(numbered=False):
                urls = self.connection.result(self.service.create_rest_client().get_external_weights_urls(path)).urls
        except (BackendBusy, ModelLost):
            raise
        except BackendError as error:
            raise InputError(f"The Tinker server does not hand out its weights ({error}). {_ON_THE_SERVER}") from None
        # Only these names, so that a server cannot choose where a file goes.
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            if name not in urls:
                raise InputError(f"The Tinker server hands out no {name}, so no PEFT adapter. {_ON_THE_SERVER}")
            self.connection.download(urls[name], folder / name)

    def describe(self) -> dict[str, Any]:
        declared = self.blueprint.optimizer.model_dump(mode="json", include={"betas", "eps", "weight_decay"})
        described = {"path": "tinker", "base_url": self.settings.url, "optimizer": {"declared": declared}}
        return described | {"server": self._arch} | ({"dtype": self._arch.rpartition("/")[2]} if self._ours else {})

    def close(self, status: Status) -> None:
        self.connection.close(status)


def _loss_inputs(loss: str, datum: Datum) -> dict[str, Sequence[float]]:
    values = {"weights": datum.advantages, "advantages": datum.advantages, "logprobs": datum.sampler_logprobs}
    return {key: values[key] for key in dialect.LOSS_INPUTS[loss]}


def _new_name(kind: str) -> str:
    """A server keeps each name once, and a step can be saved again after a recovery."""
    return f"{kind}-{secrets.token_hex(4)}"
