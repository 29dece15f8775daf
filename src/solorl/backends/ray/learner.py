"""The driver's side: one learner, made of workers that all hold the same weights, or each a part of them."""

import inspect
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from solorl import codehash, plugins
from solorl.backends.local.options import LocalOptions
from solorl.backends.protocol import Decoding, Request, Sample, Status, Update, UpdateResult
from solorl.backends.ray.cluster import CLUSTER
from solorl.backends.ray.files import header, pieces
from solorl.backends.ray.group import WorkerGroup
from solorl.backends.ray.options import RayOptions
from solorl.backends.ray.sharding import gather, scatter, shard_datums, shard_prompts
from solorl.backends.ray.turns import shard_turn
from solorl.backends.settings import Blueprint
from solorl.errors import ModelLost
from solorl.models import pretrained
from solorl.records import Datum


class RayLearner:
    def __init__(self, blueprint: Blueprint, settings: RayOptions) -> None:
        started = time.monotonic()
        self.workers = settings.workers
        self._code: dict[str, list[str]] = {}
        self._calls, self._closed = 0, False
        with ExitStack() as hold:
            hold.enter_context(CLUSTER.held())
            self.group = WorkerGroup.start(settings)
            try:
                self._described = self._open(blueprint, settings)
                # The session has given up on this learner by now, so nobody would close it.
                if time.monotonic() - started > settings.deadline_seconds:
                    raise ModelLost(f"starting took over backend.deadline_seconds = {settings.deadline_seconds:g}.")
            except BaseException:
                self.group.end()
                raise
            self._hold = hold.pop_all()

    def _open(self, blueprint: Blueprint, settings: RayOptions) -> dict[str, Any]:
        model = blueprint.model
        if Path(model.name).exists():
            model = model.model_copy(update={"name": str(Path(model.name).absolute())})
        if not CLUSTER.is_local:
            self.group.all("check_model", model.name, pretrained.weights_digest(model.name))
            if model.adapter:
                self.group.all("check_model", model.adapter, pretrained.weights_digest(model.adapter))
        names = self._adopted(blueprint.optimizer.type)
        if blueprint.weights and CLUSTER.is_local:
            blueprint = replace(blueprint, weights=str(Path(blueprint.weights).absolute()))
        elif blueprint.weights:
            self._send(Path(blueprint.weights), Path(blueprint.weights).glob("*"))
        local = LocalOptions(**{key: getattr(settings, key) for key in LocalOptions.model_fields})
        optimizers = [blueprint.optimizer.model_copy(update={"type": name}) for name in names]
        each = [(replace(blueprint, model=model, optimizer=o), local, settings.sharded) for o in optimizers]
        return self.group.each("open", each)[0] | {"workers": self.workers}

    def _adopted(self, name: str) -> list[str]:
        """What each worker calls a loss or an optimizer, which may be the user's own."""
        if not plugins.is_reference(name):
            return [name] * self.workers
        if name not in self._code:
            self._code[name] = self.group.all("adopt", name, _source_of(name))
        return self._code[name]

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Sample]:
        shards, decodings = shard_turn(requests, decoding, self.workers)
        with self._working():
            answers = self.group.each("sample", list(zip(scatter(requests, shards), decodings, strict=True)))
        return list(gather(answers, shards).values())

    def logprobs(self, datums: Sequence[Datum], temperature: float, initial: bool = False) -> list[list[float]]:
        shards = shard_datums(datums, self.workers)
        with self._working():
            answers = self.group.each("logprobs", [(part, temperature, initial) for part in scatter(datums, shards)])
        return list(gather(answers, shards).values())

    def update(self, update: Update) -> UpdateResult:
        shards = shard_prompts([datum.prompt_ids for datum in update.datums], self.workers)
        with self._working():
            losses = [replace(update.loss, type=name) for name in self._adopted(update.loss.type)]
            parts = [
                (replace(update, datums=part, loss=losses[n], token_budgets=update.token_budgets[n : n + 1]),)
                for n, part in enumerate(scatter(update.datums, shards))
            ]
            # Two calls, so that no worker enters the all-reduce unless all have their gradients.
            sums, answers, budgets, reached = zip(*self.group.each("backward", parts), strict=True)
            logprobs = list(gather(answers, shards).values())
            if all(values is None for values in logprobs):
                return UpdateResult(0.0, 0.0, logprobs)
            norm, finite = self.group.all("step", set().union(*reached), sum(sums), update.lr)[0]
        return UpdateResult(sum(sums), norm, logprobs, finite, budgets)

    def save(self, folder: Path) -> None:
        self._fetch("save", folder)

    def export(self, folder: Path) -> None:
        self._fetch("export", folder)

    def load(self, folder: Path) -> None:
        with self._working():
            self._send(folder, folder.rglob("*"))
            self.group.all("load", str(folder))

    def _send(self, folder: Path, paths: Iterable[Path]) -> None:
        self.group.all("clear_staging")
        for piece in pieces(folder, paths):
            self.group.broadcast("write", piece, piece.read(folder))

    def _fetch(self, method: str, folder: Path) -> None:
        with self._working():
            for piece in self.group.first("pack", method):
                piece.write(folder, self.group.first("read", piece))
            self.group.first("clear_staging")

    def describe(self) -> dict[str, Any]:
        return self._described

    @contextmanager
    def _working(self) -> Iterator[None]:
        if self._closed:  # its group may be another learner's by now
            raise ModelLost("the learner is closed.")
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    def close(self, status: Status) -> None:
        closed, self._closed = self._closed, True
        if closed:
            return
        with self._hold, suppress(ModelLost):
            if self._calls:  # one that hangs in another thread
                self.group.end()
            else:
                self.group.release()


class ShardedRayLearner(RayLearner):
    """Each worker sends and gets its own rows, a batch at a time. Only the driver's disk ever has the whole."""

    def save(self, folder: Path) -> None:
        with self._working():
            self.group.all("start_saving")
            self._collect(folder)

    def export(self, folder: Path) -> None:
        with self._working():
            for piece in self.group.all("start_exporting")[0]:
                piece.write(folder, self.group.first("read", piece))
            self._collect(folder)
            self.group.all("clear_staging")

    def load(self, folder: Path) -> None:
        with self._working():
            self.group.all("start_loading", str(folder), {f.name: header(f) for f in folder.glob("*.safetensors")})
            wanted = self.group.all("take", [])
            while wanted[0] is not None:
                wanted = self.group.each("take", [([span.read(folder) for span in spans],) for spans in wanted])

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"shard": True}

    def _collect(self, folder: Path) -> None:
        while (batches := self.group.all("give"))[0] is not None:
            for span, data in chain.from_iterable(batches):
                span.write(folder, data)


def _source_of(reference: str) -> bytes | None:
    """A user's file as the run loaded it, whatever has been saved over it since. None for an installed module."""
    path, module = Path(reference.rpartition(":")[0]), inspect.getmodule(plugins.load(reference))
    if path.suffix != ".py":
        return None
    if module and getattr(module, "__file__", None) == str(path.resolve()):
        return getattr(module, codehash.SOURCE, None) or path.read_bytes()
    return path.read_bytes()
