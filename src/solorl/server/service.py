"""Sessions with their models and samplers. All of this runs on the event loop, and hands the model's work on."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from solorl.backends.tinker import dialect
from solorl.errors import BackendError, InputError
from solorl.server import schemas, wire
from solorl.server.admission import Admission, seed_from
from solorl.server.batching import Batcher, Sampler
from solorl.server.hosting import Adapter, Host, Snapshot
from solorl.server.limits import Limits, Refusal, lost, saturated
from solorl.server.ordering import Order
from solorl.server.results import Reply, Results, Worker
from solorl.server.store import Store

logger = logging.getLogger(__name__)

Json = dict[str, Any]


@dataclass
class Model:
    id: str
    session_id: str
    rank: int
    order: Order = field(default_factory=Order)
    made: Adapter | None = None

    @property
    def adapter(self) -> Adapter:
        if self.made is None:
            raise BackendError(f"{self.id} was never made: checkpoint recovery required.")
        return self.made


class Service:
    def __init__(self, name: str, host: Host, store: Store, limits: Limits) -> None:
        self.host, self.store, self.limits = host, store, limits
        self.admission, self.worker, self.results = Admission(name, host, limits), Worker(), Results(limits)
        self.batcher = Batcher(host, self.worker, self.results)
        self.sessions: dict[str, float] = {}
        """When each was last heard from."""
        self.models: dict[str, Model] = {}
        self.samplers: dict[str, Sampler] = {}

    # Sessions

    def create_session(self, _: schemas.Body) -> Json:
        if len(self.sessions) >= self.limits.sessions:
            raise saturated("sessions", self.limits.sessions)
        session_id = uuid.uuid4().hex
        self.sessions[session_id] = time.monotonic()
        return {"session_id": session_id}

    def heartbeat(self, body: schemas.InSession) -> Json:
        self._touch(body.session_id)
        return {"type": "session_heartbeat"}

    def _touch(self, session_id: str) -> None:
        if session_id not in self.sessions:
            raise lost(f"session {session_id}")
        self.sessions[session_id] = time.monotonic()

    def finish(self, session_id: str, status: str) -> None:
        if self.sessions.pop(session_id, None) is None:
            return
        logger.info("Session %s ended: %s.", session_id, status)
        for model in [model for model in self.models.values() if model.session_id == session_id]:
            self._drop_model(model)
        self._drop_samplers(lambda sampler: sampler.session_id == session_id)

    def expire(self, now: float) -> None:
        limits = self.limits
        for session_id in [key for key, heard in self.sessions.items() if now - heard > limits.session_seconds]:
            self.finish(session_id, "expired")
        for model in list(self.models.values()):
            if now - (model.order.stalled_since or now) > limits.gap_seconds:
                logger.warning("Dropping %s: its operation %d never came.", model.id, model.order.next)
                self._drop_model(model)
        self._drop_samplers(lambda sampler: now - sampler.used > limits.sampler_seconds)
        self.results.expire(now)
        self.worker.run(self.store.expire)

    def close(self) -> None:
        self.worker.stop()
        self.store.close()

    # Models

    def create_model(self, body: schemas.CreateModel) -> Json:
        rank, seed = body.lora_config.rank, seed_from(body.lora_config.seed)
        return self._new_model(body, rank, "create_model", lambda: self.host.create(rank, seed))

    def load_weights(self, body: schemas.LoadWeights) -> Json:
        rank = self.store.describe(body.path)["rank"]
        if body.optimizer and "/weights/" not in body.path:
            raise InputError(f"{body.path} holds no optimizer. Give a path from save_state.")
        return self._new_model(
            body, rank, "load_weights", lambda: self.host.restore(self.store.verified(body.path), rank, body.optimizer)
        )

    def _new_model(self, body: schemas.NewModel, rank: int, kind: str, make: Callable[[], Adapter]) -> Json:
        self._touch(body.session_id)
        self.admission.base_model(body.base_model)
        model_id = f"{body.session_id}:train:{body.model_seq_id}"
        if model_id not in self.models and len(self.models) >= self.limits.models:
            raise saturated("models", self.limits.models)
        model = self.models.setdefault(model_id, Model(model_id, body.session_id, rank))

        def work() -> Json:
            model.made = make()
            return {"type": kind, "model_id": model_id}

        return self._submit(model, 0, work)

    def _model(self, model_id: str) -> Model:
        if model_id not in self.models:
            raise lost(f"model {model_id}")
        self._touch(self.models[model_id].session_id)
        return self.models[model_id]

    def _drop_model(self, model: Model) -> None:
        del self.models[model.id]
        for number in model.order.held:
            self.results.settle(f"{model.id}:{number}", None)
        self._drop_samplers(lambda sampler: sampler.source is model.made)
        if model.made:
            self.worker.run(partial(self.host.forget, model.made))

    def get_info(self, body: schemas.OfModel) -> Json:
        model, name = self._model(body.model_id), self.admission.name
        data = {"arch": f"{dialect.ARCH_PREFIX}{self.host.path}/{self.host.dtype}", "model_name": name}
        return {"model_id": model.id, "model_data": data, "is_lora": True, "lora_rank": model.rank, "model_name": name}

    # A model's operations

    def _submit(self, model: Model, number: int, work: Callable[[], Reply], tokens: int = 0) -> Json:
        request_id = f"{model.id}:{number}"

        def start() -> None:
            done = self.worker.run(work)
            done.add_done_callback(
                lambda _: self.results.settle(request_id, None if done.cancelled() else done.result())
            )

        if not model.order.seen(number):
            # The queue may be full of operations that wait for this very one.
            if number and not (number == model.order.next and model.order.held):
                self.results.require_room(tokens)
            self.results.promise(request_id, tokens)
            model.order.add(number, start)
        return {"request_id": request_id, "model_id": model.id}

    @contextmanager
    def numbered(self, model_id: str, number: int) -> Iterator[None]:
        """An operation that is refused for good has used up its number: the client goes on with the next."""
        try:
            yield
        except (InputError, Refusal) as error:
            model, again = self.models.get(model_id), isinstance(error, Refusal) and error.status == 429
            if model and not again and not model.order.seen(number):
                model.order.add(number, lambda: None)
            raise

    def forward_backward(self, model_id: str, number: int, body: bytes) -> Json:
        model, scoring = self._model(model_id), self.admission.scoring(body)

        def work() -> bytes:
            return wire.write_scores(scoring.examples, *self.host.score(model.adapter, scoring))

        return self._submit(model, number, work, sum(len(example.inputs) for example in scoring.examples))

    def optim_step(self, body: schemas.OptimStep) -> Json:
        model, adam = self._model(body.model_id), body.adam_params
        settings = dict(lr=adam.learning_rate, betas=(adam.beta1, adam.beta2), eps=adam.eps)

        def work() -> Json:
            self.host.forget(model.adapter)
            norm = model.adapter.step(adam.grad_clip_norm, weight_decay=adam.weight_decay, **settings)
            metrics = {"update_successful:mean": float(norm is not None)}
            return {"metrics": metrics if norm is None else metrics | {"grad_norm:mean": norm}}

        if not model.order.seen(body.seq_id):
            self._drop_samplers(lambda sampler: sampler.source is model.made)
        return self._submit(model, body.seq_id, work)

    def save_weights(self, body: schemas.SaveWeights) -> Json:
        return self._save(body, "weights", body.path, body.overwrite)

    def save_external(self, body: schemas.SaveExternal) -> Json:
        return self._save(body, "external_weights", body.path, overwrite=False)

    def _save(self, body: schemas.SaveWeights | schemas.SaveForSampler, kind: str, name: str, overwrite: bool) -> Json:
        model = self._model(body.model_id)
        path = self.store.path(model.id, kind, name)

        def work() -> Json:
            self.store.save(path, model.adapter, body.ttl_seconds, overwrite)
            return {"path": path}

        return self._submit(model, body.seq_id, work)

    def save_for_sampler(self, body: schemas.SaveForSampler) -> Json:
        if body.path is not None:
            return self._save(body, "sampler_weights", body.path, overwrite=False)
        model, file = self._model(body.model_id), self.store.new_file()
        sampler_id, new = uuid.uuid4().hex, not model.order.seen(body.seq_id)
        sampler = Sampler(model.session_id, Snapshot(sampler_id, model.rank, file))

        def work() -> Json:
            if not sampler.closed:
                sampler.source = model.adapter.snapshot(file)
            return {"sampling_session_id": sampler_id}

        if new:
            self._require_sampler_room()
        reply = self._submit(model, body.seq_id, work)
        if new:
            self.samplers[sampler_id] = sampler
        return reply

    # Samplers

    def _require_sampler_room(self) -> None:
        if len(self.samplers) >= self.limits.samplers:
            raise saturated("samplers", self.limits.samplers)

    def create_sampler(self, body: schemas.CreateSampler) -> Json:
        self._touch(body.session_id)
        self.admission.base_model(body.base_model)
        sampler_id = f"{body.session_id}:sample:{body.sampling_session_seq_id}"
        if sampler_id not in self.samplers:
            self._require_sampler_room()
            self.samplers[sampler_id] = self._new_sampler(body.session_id, body.model_path)
        return {"sampling_session_id": sampler_id}

    def _new_sampler(self, session_id: str, path: str | None) -> Sampler:
        if not (batch := dialect.BATCH_PATH.fullmatch(path or "")):
            return Sampler(session_id, Snapshot() if path is None else self.store.snapshot(path), path)
        if (adapter := self._model(batch["model"]).made) is None:
            raise lost(f"model {batch['model']}")
        self._drop_samplers(lambda sampler: sampler.source is adapter)
        size = int(batch["size"])
        return Sampler(session_id, adapter, path, size, bool(batch["update"]) and size <= dialect.LARGEST_BATCH)

    def _sampler(self, sampler_id: str) -> Sampler:
        if (sampler := self.samplers.get(sampler_id)) is None:
            raise lost(f"sampler {sampler_id}")
        self._touch(sampler.session_id)
        sampler.used = time.monotonic()
        return sampler

    def _drop_samplers(self, doomed: Callable[[Sampler], bool]) -> None:
        for key in [key for key, sampler in self.samplers.items() if doomed(sampler)]:
            sampler = self.samplers.pop(key)
            sampler.closed = True
            if isinstance(sampler.source, Snapshot) and sampler.source.file:
                self.worker.run(partial(sampler.source.file.unlink, missing_ok=True))

    def get_sampler(self, sampler_id: str) -> Json:
        return {
            "sampler_id": sampler_id,
            "base_model": self.admission.name,
            "model_path": self._sampler(sampler_id).path,
        }

    def sample(self, body: schemas.Sample) -> Json:
        sampler, request_id = self._sampler(body.sampling_session_id), f"{body.sampling_session_id}:{body.seq_id}"
        drawing, call = self.admission.sample(request_id, body, self._update_may_follow(sampler, body))
        if request_id not in self.results:
            self.results.require_room(len(call.prompt))
            self.results.promise(request_id, len(call.prompt))
            self.batcher.add(sampler, drawing, call)
        return {"request_id": request_id, "sample_sequence_ids": [f"{request_id}:{n}" for n in range(body.num_samples)]}

    def _update_may_follow(self, sampler: Sampler, body: schemas.Sample) -> bool:
        if isinstance(sampler.source, Adapter):
            return sampler.for_update
        current = any(model.made and model.made.version == sampler.source.version for model in self.models.values())
        return current and body.sampling_params.temperature > 0
