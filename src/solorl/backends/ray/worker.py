"""The actor: a local learner that works on a share of a batch, and sums its gradients with the others'."""

import functools
import logging
import os
import shutil
import socket
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, cast

import ray

from solorl import plugins, process
from solorl.backends.local.options import LocalOptions
from solorl.backends.protocol import Decoding, Request, Sample, Update
from solorl.backends.ray.files import Piece, Span, pieces
from solorl.backends.ray.resources import Demand
from solorl.backends.settings import Blueprint
from solorl.errors import BackendError, InputError, SolorlError
from solorl.models import pretrained
from solorl.records import Datum

if TYPE_CHECKING:
    from solorl.backends.local.learner import LocalLearner
    from solorl.backends.ray.fsdp.learner import ShardedLearner
    from solorl.backends.ray.fsdp.transfer import Part


class Worker:
    learner: "LocalLearner"
    sharded = False
    _batches: Iterator[list["Part"]]
    """Of the files on their way between the driver and a sharded learner."""
    _wanted: list["Part"]

    def __init__(self, rank: int, demand: Demand, deadline: float) -> None:
        process.tune()  # before torch loads, which is why this module imports it late
        import torch

        from solorl.backends.ray.collective import Collective

        torch.set_num_threads(max(1, int(demand.cpus)))
        self.demand, self.name = demand, f"worker {rank} on {socket.gethostname()}"
        self.collective = Collective(rank, demand.workers, ray.util.get_node_ip_address(), deadline)
        self._warnings: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logging.getLogger("solorl").addHandler(QueueHandler(self._warnings))

    def call(self, method: str, *arguments: Any) -> tuple[Any, list[str]]:
        """The method's result or error, and what was logged meanwhile.

        Errors are returned, since the driver reads only the first, and Ray prints each raised one that nobody reads.
        """
        try:
            result = getattr(self, method)(*arguments)
        except SolorlError as error:
            result = error
        except Exception as error:
            result = self._explained(method, error)
        return result, [self._warnings.get().getMessage() for _ in range(self._warnings.qsize())]

    def _explained(self, method: str, error: Exception) -> SolorlError:
        import torch

        if lost := self.collective.lost(error):
            return lost
        if self.sharded and (isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
            # The others are in the middle of the same pass, so this one cannot start again with less.
            return BackendError(
                f"In '{method}', {self.name} ran out of memory. Lower backend.token_budget or backend.memory_gb, or "
                "raise backend.workers. The run then resumes where it stopped."
            )
        return BackendError(f"In '{method}', {self.name} failed:\n{traceback.format_exc().strip()}")

    def host(self) -> tuple[str, int]:
        return self.collective.host()

    def join(self, ip: str, port: int) -> None:
        self.collective.join(ip, port, bool(self.demand.gpus))

    def check_model(self, name: str, digest: str) -> None:
        """Workers with other weights than the driver's would train on, and give a wrong result in silence."""
        advice = "Put the same folder at that path on every node, as a shared file system does, or use a hub name."
        if Path(name).is_absolute() and not Path(name).exists():
            raise InputError(f"model.name: {self.name} has no {name}. {advice}")
        try:
            found = pretrained.weights_digest(name)
        except InputError as error:
            raise InputError(f"{error} This is {self.name}: every node needs the hub or its own cache.") from None
        if found != digest:
            raise InputError(f"model.name: {self.name} finds other weights at {name} than the driver does. {advice}")

    def adopt(self, reference: str, source: bytes | None) -> str:
        """The name that the user's code has here. Where this node lacks the driver's file, it gets a copy."""
        path, _, name = reference.rpartition(":")
        if source is not None and not (os.access(path, os.R_OK) and Path(path).read_bytes() == source):
            copy = Path(tempfile.mkdtemp(dir=self._scratch)) / Path(path).name
            copy.write_bytes(source)
            sys.path.append(str(Path(path).parent))  # its neighbours may be here all the same
            path = str(copy)
        try:
            plugins.load(f"{path}:{name}")
        except InputError as error:
            raise InputError(
                f"{self.name} cannot load {reference} ({error.__cause__ or error}). Only a named file is sent to the "
                "workers: install what it imports on every node, or share its folder under the same path."
            ) from None
        return f"{path}:{name}"

    def open(self, blueprint: Blueprint, settings: LocalOptions, sharded: bool) -> dict[str, Any]:
        """The blueprint's `weights`, if any, must have been sent, unless this node has the driver's files."""
        import torch

        from solorl.backends.local.learner import LocalLearner
        from solorl.engine.memory import total_memory

        device = torch.device("cuda" if self.demand.gpus else "cpu")
        if self.demand.gpus and not torch.cuda.is_available():
            advice = 'Install a CUDA build of torch there, or set backend.device = "cpu".'
            raise InputError(f"backend: torch on {self.name} cannot use its GPU. {advice}")
        # Divided by the most that could share this node, so that it samples in the same batches wherever it is placed.
        neighbours = min(self.demand.workers, max(1, int((os.cpu_count() or 1) / self.demand.cpus)))
        memory = settings.memory_gb or total_memory(device) / 3e9 * (self.demand.gpus or 1 / neighbours)
        settings = settings.model_copy(update={"device": device.type, "memory_gb": memory})
        torch.manual_seed(blueprint.seed)  # an optimizer that draws random numbers must draw the same on all workers
        self.sharded, kind = sharded, _sharded_learner() if sharded else LocalLearner
        if blueprint.weights and self._staging.exists():
            kept = self._staging.rename(self._scratch / "start")  # a KL penalty reads them again
            with _known_as(kept, blueprint.weights):
                self.learner = kind(replace(blueprint, weights=str(kept)), settings)
        else:
            self.learner = kind(blueprint, settings)
        return self.learner.describe()

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[Sample]:
        return self.learner.sample(requests, decoding)

    def logprobs(self, datums: Sequence[Datum], temperature: float, initial: bool) -> list[list[float]]:
        return self.learner.logprobs(datums, temperature, initial) if datums or self.sharded else []

    def backward(self, update: Update) -> tuple[float, list[list[float] | None], int, set[int]]:
        """Also returns which weights have a gradient."""
        with plugins.pinned():
            results = self.learner.backward(update)
        return *results, {n for n, weight in enumerate(self.learner.weights.values()) if weight.grad is not None}

    def step(self, reached: set[int], loss: float, lr: float) -> tuple[float, bool]:
        """A weight that no worker `reached` keeps no gradient, since a zero one would still move it by momentum."""
        if self.demand.workers > 1 and not self.sharded:
            self.collective.sum_gradients([w for n, w in enumerate(self.learner.weights.values()) if n in reached])
        return self.learner.step(loss, lr)

    def pack(self, method: str) -> list[Piece]:
        """Have the learner `save` or `export` into the staging folder."""
        self.clear_staging()
        self._staging.mkdir()
        getattr(self.learner, method)(self._staging)
        return pieces(self._staging, self._staging.rglob("*"))

    def read(self, piece: Piece) -> bytes:
        return piece.read(self._staging)

    def write(self, piece: Piece, data: bytes) -> None:
        piece.write(self._staging, data)

    def load(self, origin: str) -> None:
        with _known_as(self._staging, origin):
            self.learner.load(self._staging)
        self.clear_staging()

    def start_saving(self) -> None:
        self._start(self._part.saved())

    def start_exporting(self) -> list[Piece]:
        """Also returns what is in the staging folder, and so is not among the parts."""
        self.clear_staging()
        self._staging.mkdir()
        self._start(self._part.exported(self._staging))
        return pieces(self._staging, self._staging.rglob("*"))

    def start_loading(self, origin: str, headers: dict[str, bytes]) -> None:
        self._start(self._part.restored(origin, headers))

    def _start(self, parts: Iterator["Part | None"]) -> None:
        self._batches, self._wanted = self._part.transfer.batches(parts), []

    def give(self) -> list[tuple[Span, bytes]] | None:
        """The next batch, or None after the last."""
        batch = next(self._batches, None)
        return None if batch is None else [(part.span, part.read()) for part in batch if part.span.size]

    def take(self, contents: list[bytes]) -> list[Span] | None:
        """Gets what it last asked for, and asks for more, or for None when it has all."""
        for part, data in zip(self._wanted, contents, strict=True):
            part.fill(data)
        batch = next(self._batches, None)
        self._wanted = [part for part in batch or () if part.span.size]
        return None if batch is None else [part.span for part in self._wanted]

    @property
    def _part(self) -> "ShardedLearner":
        return cast("ShardedLearner", self.learner)

    def clear_staging(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    @property
    def _staging(self) -> Path:
        """The one folder that is on its way to or from the driver."""
        return self._scratch / "staging"

    @functools.cached_property
    def _scratch(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="solorl-worker-"))

    def close(self) -> None:
        self._batches, self._wanted = iter(()), []
        if learner := vars(self).pop("learner", None):
            learner.close("success")
        if scratch := vars(self).pop("_scratch", None):
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _known_as(copy: Path, origin: str) -> Iterator[None]:
    """Errors name the folder that the user knows."""
    try:
        yield
    except SolorlError as error:
        raise type(error)(str(error).replace(str(copy), origin)) from None


def _sharded_learner() -> type["ShardedLearner"]:
    """FSDP takes a second to import."""
    from solorl.backends.ray.fsdp.learner import ShardedLearner

    return ShardedLearner
