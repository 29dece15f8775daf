"""A learner that is always at the journal's last commit, whatever has happened to the backend."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from solorl import durable, progress
from solorl.algorithms.rate import policy_kl
from solorl.backends.protocol import Learner, Status, UpdateResult
from solorl.backends.settings import BackendSettings, Blueprint
from solorl.errors import BackendBusy, BackendError, ModelLost, RunError, Stopped
from solorl.records import Decoding, Request, Sample
from solorl.store.checkpoints import Checkpoints, is_sound
from solorl.store.journal import Batch, Journal
from solorl.training.stopping import Stop

logger = logging.getLogger(__name__)
T = TypeVar("T")

MOST_LOSSES_A_STEP = 3
# Gaps between a replayed loss and its record, as a share of the batch's total advantage.
_ROUNDING_GAP, _WRONG_WEIGHTS_GAP = 1e-4, 2e-2
# A backend that has failed may well hang, and after a second Ctrl-C nobody wants to wait for it.
CLOSING_SECONDS, _HURRIED_SECONDS = 30.0, 2.0
_WHEN_BUSY = "Run the same command again later, or lengthen backend.busy_waits."


def in_background(call: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    # A daemon, unlike a pool's thread, does not keep the process alive behind a call that hangs.
    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return future


class Session:
    """Opens its learner on first use, waits out a busy backend, and opens another when the model is lost."""

    lag = 0
    """How many steps old the weights are that sample for training."""

    def __init__(self, backend: BackendSettings, blueprint: Blueprint, stop: Stop) -> None:
        self.backend, self.blueprint, self.stop = backend, blueprint, stop
        self._learner: Learner | None = None
        self._losses = 0
        self._cause = "resumed"

    def call(
        self, work: Callable[[Learner], T], each_try: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> T:
        """Run one call on the learner. It is sent again only after a refusal, or on a restored model.

        `each_try` surrounds every try in the caller's thread, whereas `work` may outlive its deadline in another.
        """
        return self._recovering(lambda learner: self._retry_when_busy(lambda: work(learner), each_try))

    def describe(self) -> dict[str, Any]:
        return self.call(lambda learner: learner.describe())

    def sample(
        self,
        requests: Sequence[Request],
        decoding: Decoding,
        version: int | None = None,
        each_try: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> list[Sample]:
        """From the weights as they were after step `version`, by default from the latest. A learner has no others."""
        return self.call(lambda learner: learner.sample(requests, decoding), each_try)

    def ahead(self, work: Callable[[], T]) -> Callable[[], T | None]:
        """Begin to draw the next step, if that can overlap an update. Returns what waits for it, or gives None."""
        return lambda: None

    def advanced(self) -> None:
        """A step or a batch of an evaluation is done, so the count of lost models starts again."""
        self._losses = 0

    def _recovering(self, work: Callable[[Learner], T]) -> T:
        while True:
            try:
                if self._learner is None:
                    with progress.phase("loading the model", counted=False):
                        self._learner = self._retry_when_busy(lambda: self.backend.open(self.blueprint))
                    self._restore(self._learner)
                return work(self._learner)
            except ModelLost as error:
                # An update may have been applied before the connection dropped, so a retry could apply it twice.
                self._close_learner("errored")
                self._losses, self._cause = self._losses + 1, f"model lost: {error}"
                if self._losses > MOST_LOSSES_A_STEP:
                    raise BackendError(
                        f"The model was lost {self._losses} times in one step, last by: {error} "
                        "Run the same command again when the backend is well."
                    ) from error
                logger.warning("The model was lost (%s). Restoring it.", error)

    def _restore(self, learner: Learner) -> None:
        """Bring a newly opened learner to where the work stands."""

    def _retry_when_busy(
        self, call: Callable[[], T], each_try: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> T:
        waits = [*self.backend.busy_waits, 0.0]

        def attempt() -> T:
            with each_try():
                return self._in_time(call, self.backend.deadline_seconds, patient=True)

        def announce(state: RetryCallState) -> None:
            assert state.outcome
            logger.warning("The backend is busy (%s). Waiting %g s.", state.outcome.exception(), state.upcoming_sleep)

        retrying = Retrying(
            retry=retry_if_exception_type(BackendBusy),
            wait=lambda state: waits[state.attempt_number - 1],
            stop=stop_after_attempt(len(waits)),
            sleep=self.stop.sleep,
            before_sleep=announce,
            reraise=True,
        )
        try:
            return retrying(attempt)
        except BackendBusy as error:
            raise BackendError(f"The backend was still busy after {len(waits)} tries: {error} {_WHEN_BUSY}") from error

    def _in_time(self, call: Callable[[], T], seconds: float, patient: bool = False) -> T:
        if not self.backend.remote:
            return call()
        # A client that sends refused calls again by itself can say so. Its silence is then no lost model.
        learner: Any = self._learner
        turned_away = learner.turned_away if patient and hasattr(type(learner), "turned_away") else lambda: None
        turned_away()
        future = in_background(call)
        pauses, pause = list(self.backend.busy_waits), 0.0
        while not wait([future], pause + seconds).done:
            if not (refusal := turned_away()):
                raise ModelLost(f"no answer within {seconds:g} s. The limit is backend.deadline_seconds.")
            if not pauses:
                raise BackendError(f"The backend is still busy: {refusal} {_WHEN_BUSY}")
            self.stop.check()
            pause = pauses.pop(0)
            logger.warning("The backend is busy (%s). Waiting %g s.", refusal, pause + seconds)
        return future.result()

    def close(self, status: Status, seconds: float = CLOSING_SECONDS) -> None:
        self._close_learner(status, seconds)

    def _close_learner(self, status: Status, seconds: float = CLOSING_SECONDS) -> None:
        learner, self._learner = self._learner, None
        if learner is not None:
            try:
                self._in_time(lambda: learner.close(status), min(seconds, self.backend.deadline_seconds))
            except Exception as error:  # it must not hide the reason for closing
                logger.warning("The backend's session did not close cleanly: %s", error)


@contextmanager
def closing(session: Session, then: Callable[[Status], None] = lambda status: None) -> Iterator[Session]:
    """Close the session with its true status, however the block ends."""
    status: Status = "errored"
    try:
        yield session
        status = "success"
    except Stopped:
        status = "interrupted"
        raise
    except KeyboardInterrupt:
        status = "interrupted"
        session.close(status, _HURRIED_SECONDS)
        raise
    finally:
        session.close(status)
        then(status)


class RunSession(Session):
    """The session of a run: it starts from the newest sound checkpoint, and replays the journal's later updates."""

    def __init__(
        self,
        backend: BackendSettings,
        blueprint: Blueprint,
        stop: Stop,
        journal: Journal,
        start: Path | None,
        on_restore: Callable[[dict[str, Any]], None],
    ) -> None:
        super().__init__(backend, blueprint, stop)
        self.journal, self.start, self.on_restore = journal, start, on_restore
        self.checkpoints = Checkpoints(journal.run)
        self._saved: int | None = None

    def update(self, batch: Batch) -> list[UpdateResult]:
        with progress.phase("updating"):
            results = self._recovering(lambda learner: self._apply(learner, batch))
        self.advanced()
        return results

    def checkpoint(self) -> None:
        """Save the state at the last commit, unless it is saved."""

        def save(learner: Learner) -> None:
            if self._saved == self.journal.committed:
                self.checkpoints.prune()
            else:
                self.checkpoints.save(
                    self.journal.committed, lambda path: self._retry_when_busy(lambda: learner.save(path))
                )
                self._saved = self.journal.committed

        with progress.phase("saving a checkpoint"):
            self._recovering(save)

    def _apply(self, learner: Learner, batch: Batch) -> list[UpdateResult]:
        results = [self._retry_when_busy(partial(learner.update, update)) for update in batch.as_updates()]
        if batch.measured and results[0].finite:
            datums = [batch.datums[index] for index in batch.measured]
            before = [results[0].logprobs[index] or () for index in batch.measured]
            with progress.phase("measuring the update"):
                after = self._retry_when_busy(partial(learner.logprobs, datums, batch.temperature))
            results[0] = replace(results[0], policy_kl=policy_kl(datums, before, after))
        return results

    def _restore(self, learner: Learner) -> None:
        started, committed = time.monotonic(), self.journal.committed
        self._saved = next(self.checkpoints.sound(), None)
        source = self.start if self._saved is None else self.checkpoints.path(self._saved)
        if source and (source != self.start or is_sound(source)):
            with progress.phase("loading a checkpoint"):
                self._retry_when_busy(lambda: learner.load(source))
        elif committed and not self.backend.seeded:
            raise durable.Damaged(f"{self.checkpoints.folder} holds no sound checkpoint. Restore one from a copy.")
        replayed = range((self._saved or 0) + 1, committed + 1)
        if replayed:
            logger.info("Replaying steps %d to %d from the journal.", replayed[0], replayed[-1])
        gap = max((self._replay(learner, step) for step in replayed), default=0.0)
        if gap > _ROUNDING_GAP:
            logger.warning("Replayed losses differ from the journal's by up to %.2g: other hardware or settings?", gap)
        restore = {"step": committed, "cause": self._cause, "checkpoint": self._saved, "replayed": len(replayed)}
        self.on_restore(restore | {"largest_loss_gap": gap, "seconds": time.monotonic() - started})

    def _replay(self, learner: Learner, step: int) -> float:
        self.stop.check()
        batch, gaps = self.journal.batch(step), [0.0]
        size = sum(abs(value) for row in batch.advantages for value in row) or 1.0
        for update, record in zip(batch.as_updates(), self.journal.commitment(step)["updates"], strict=True):
            if not record["finite"]:
                continue  # it never reached the weights, whatever it would give now
            with progress.phase(f"replaying step {step} of {self.journal.committed}"):
                as_recorded = replace(update, token_budgets=tuple(record.get("token_budgets", ())))
                result = self._retry_when_busy(partial(learner.update, as_recorded))
            gaps.append(abs(result.loss - record["loss"]) / max(size, abs(record["loss"])))
            if not result.finite or gaps[-1] > _WRONG_WEIGHTS_GAP:
                raise RunError(
                    f"Replaying step {step} gave the loss {result.loss:.6g}, but the journal has {record['loss']:.6g}: "
                    "these are not the run's weights. Resume with the libraries and device in its manifest.json."
                )
        return max(gaps)
