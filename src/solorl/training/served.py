"""The session of a run whose samples come from a vLLM server, from weights that may be some steps old."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from solorl import progress
from solorl.backends.protocol import Status, UpdateResult
from solorl.backends.settings import Blueprint
from solorl.backends.vllm.connection import Connection, ServerLost
from solorl.backends.vllm.sampler import VllmSampler
from solorl.errors import BackendError, InputError
from solorl.records import Decoding, Request, Sample
from solorl.store.folder import ADAPTERS
from solorl.store.journal import Batch, Journal
from solorl.store.versions import Versions
from solorl.training import agreement
from solorl.training.metrics import logprob_gap
from solorl.training.session import CLOSING_SECONDS, MOST_LOSSES_A_STEP, RunSession, in_background
from solorl.training.setup import Setup
from solorl.training.stopping import Stop

logger = logging.getLogger(__name__)
T = TypeVar("T")

_PROBE_TOKENS, _POLL_SECONDS = 16, 0.5
_drawing_ahead = ContextVar("solorl_drawing_ahead", default=False)


def run_session(
    setup: Setup,
    stop: Stop,
    journal: Journal,
    start: Path | None,
    on_restore: Callable[[dict[str, Any]], None],
    goes_on: Callable[[], bool] = lambda: False,
    blueprint: Blueprint | None = None,
) -> RunSession:
    """`goes_on` says whether another step is likely to follow the one under way."""
    blueprint = blueprint or setup.blueprint
    if setup.recipe.sampler.type == "learner":
        return RunSession(setup.recipe.backend, blueprint, stop, journal, start, on_restore)
    return ServedSession(setup, blueprint, stop, journal, start, on_restore, goes_on)


class ServedSession(RunSession):
    """One thread at a time uses the server: the run's own, or one that draws ahead and never sees the learner."""

    def __init__(
        self,
        setup: Setup,
        blueprint: Blueprint,
        stop: Stop,
        journal: Journal,
        start: Path | None,
        on_restore: Callable[[dict[str, Any]], None],
        goes_on: Callable[[], bool],
    ) -> None:
        super().__init__(setup.recipe.backend, blueprint, stop, journal, start, on_restore)
        self.setup, self.settings, self.goes_on = setup, setup.recipe.sampler, goes_on
        self.lag, self.versions = self.settings.lag, Versions(journal.run)
        connection = Connection(self.settings.base_url, self.settings.concurrency, self.backend.deadline_seconds)
        folder = Path(self.settings.folder or journal.run / ADAPTERS)
        self.server = VllmSampler(connection, folder, journal.run, setup.recipe.model.name, setup.task.chat.tokenizer)
        self._ahead: Future[Any] | None = None
        self._kept: int | None = None
        self._reached = self._connected = self._probed = self._batch_checked = self._closed = False
        self._usual_gap = self.settings.tolerance

    def describe(self) -> dict[str, Any]:
        self._surviving(lambda: None)
        card = {key: self.server.base.get(key) for key in ("root", "max_model_len")}
        return super().describe() | {"sampler": {"type": self.settings.type, **card}}

    def sample(
        self,
        requests: Sequence[Request],
        decoding: Decoding,
        version: int | None = None,
        each_try: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> list[Sample]:
        wanted = self.journal.committed if version is None else version
        if _drawing_ahead.get():
            self.server.load(wanted, partial(self.versions.copy, wanted))
            with each_try():
                return self.server.sample(requests, decoding)

        def attempt() -> list[Sample]:
            self._load(wanted)
            with each_try():
                samples = self.server.sample(requests, decoding)
                if version == self.journal.committed and not self._batch_checked:
                    self._require_agreement(requests, samples)
                    self._batch_checked = True
                return samples

        return self._surviving(attempt)

    def ahead(self, work: Callable[[], T]) -> Callable[[], T | None]:
        """The version that a step samples from never depends on whether it was drawn ahead."""
        if not (self.lag and self.goes_on()) or self.stop.reason:
            return super().ahead(work)
        self._surviving(self._keep_version)

        def draw() -> T:
            _drawing_ahead.set(True)
            return work()

        self._ahead = future = in_background(draw)

        def result() -> T | None:
            self._keep_version()
            self._wait_for_ahead()
            return None if isinstance(future.exception(), ServerLost) else future.result()

        return result

    def update(self, batch: Batch) -> list[UpdateResult]:
        self._keep_version()
        results = super().update(batch)
        # A new adapter changes nothing, so only now can it show that the server misreads one. A lag widens the gap too.
        if (gap := logprob_gap(batch, results) or 0.0) > self._usual_gap:
            self._probed, self._usual_gap = False, 2 * gap
        return results

    def _export(self, folder: Path) -> None:
        self.call(lambda learner: learner.export(folder))

    def _keep_version(self) -> None:
        """Before the weights change, since no checkpoint may reach back to them."""
        step = self.journal.committed
        if self.lag and self._kept != step:
            self.versions.keep_only(range(step - self.lag, step))
            self.versions.save(step, self._export)
            self._kept = step

    def _load(self, version: int) -> None:
        current = version == self.journal.committed
        self.server.load(version, self._export if current else partial(self.versions.copy, version))

    def _wait_for_ahead(self) -> None:
        if self._ahead:
            with progress.phase("waiting for the sampler"):
                error, self._ahead = self._ahead.exception(), None
            if isinstance(error, ServerLost):
                self._lost(error)

    def _lost(self, error: ServerLost) -> None:
        self._connected = self._probed = False
        logger.warning("The vLLM server was lost (%s). Waiting up to %g s for it.", error, sum(self.backend.busy_waits))

    def _surviving(self, work: Callable[[], T]) -> T:
        """Do it with a server that has been checked, and again whenever that is lost."""
        self._wait_for_ahead()
        for _ in range(1 + MOST_LOSSES_A_STEP):
            if not self._connected:
                self._connect()
            try:
                if not self._probed:
                    self._probe()
                return work()
            except ServerLost as error:
                self._lost(last := error)
        raise BackendError(
            f"The vLLM server at {self.settings.base_url} was lost {1 + MOST_LOSSES_A_STEP} times in a row, last by: "
            f"{last}. See its log, and run the same command again when it is well."
        )

    def _connect(self) -> None:
        url, deadline = self.settings.base_url, time.monotonic() + sum(self.backend.busy_waits)
        while not self._connected:
            try:
                with progress.phase("waiting for the vLLM server", counted=False):
                    self.server.connect(self.blueprint.longest)
                self._reached = self._connected = True
            except ServerLost as error:
                if not self._reached:
                    raise InputError(
                        f"sampler.base_url: no vLLM server answers at {url} ({error}). Start one with `vllm serve "
                        f"{self.blueprint.model.name} --enable-lora` and let it get ready, or correct the address."
                    ) from None
                if time.monotonic() > deadline:
                    raise BackendError(
                        f"The vLLM server at {url} has not come back ({error}). Start it, and run the same command "
                        "again. To wait longer, lengthen backend.busy_waits."
                    ) from None
                self.stop.sleep(_POLL_SECONDS)

    def _probe(self) -> None:
        task, decoding = self.setup.task, self.setup.decoding
        requests = [Request(task.prompt(task.train[n % len(task.train)]).ids, n) for n in range(agreement.ROWS)]
        with progress.phase("checking the vLLM server", counted=False):
            self._load(self.journal.committed)
            short = replace(decoding, max_tokens=min(decoding.max_tokens, _PROBE_TOKENS))
            self._require_agreement(requests, self.server.sample(requests, short))
        self._probed = True

    def _require_agreement(self, requests: Sequence[Request], samples: Sequence[Sample]) -> None:
        temperature = self.setup.decoding.temperature
        agreement.require_agreement(self, self.server, requests, samples, temperature, self.settings.tolerance)

    def close(self, status: Status, seconds: float = CLOSING_SECONDS) -> None:
        if self._closed:
            return
        ahead, self._closed = [self._ahead] if self._ahead else [], True
        try:
            if self.stop.reason and status == "interrupted" and seconds == CLOSING_SECONDS:
                wait(ahead)  # an orderly stop loses no rollout
        finally:
            self.server.connection.cancelled.set()
            if not wait(ahead, seconds).not_done:
                self.server.close(seconds)
            super().close(status, seconds)
        with suppress(OSError):
            self.versions.keep_only(range(self.journal.committed - self.lag, self.journal.committed))
            (self.journal.run / ADAPTERS).rmdir()
