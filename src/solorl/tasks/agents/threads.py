"""Runs users' code for many episodes side by side, each call within a deadline."""

import ctypes
import inspect
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, TypeVar

from solorl.errors import RewardStopped
from solorl.tasks.agents import chance
from solorl.tasks.rewards.calls import Failure, call_together
from solorl.tasks.rewards.patience import Overdue, Patience, signal_received

T = TypeVar("T")


class Failed(Exception):
    """Users' code raised `error`, or missed its deadline."""

    def __init__(self, error: BaseException, seconds: float) -> None:
        late = isinstance(error, Overdue)
        super().__init__(f"no answer within {seconds:g} s" if late else f"{type(error).__name__}: {error!s:.2000}")
        self.error = error


class Lane:
    """One episode's thread. All its calls are made there, since objects such as SQLite's are tied to one."""

    def __init__(self, seed: int, seconds: float) -> None:
        self._seconds, self._generators = seconds, chance.Generators(seed)
        self._thread: threading.Thread | None = None

    def call(self, function: Callable[[], Any]) -> Any:
        if self._thread is None:
            self._queue: SimpleQueue[Any] = SimpleQueue()
            self._thread = threading.Thread(target=_serve, args=(self._queue,), name="solorl-episode", daemon=True)
            self._thread.start()
        chance.current.set(self._generators)
        future: Future[Any] = Future()
        self._queue.put((copy_context(), function, future))
        try:
            answer = Patience(self._seconds).wait_for(future)
        except Overdue as error:
            # This ends a loop in Python. A call that waits, or is in C, is left behind until it returns.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
            )
            self.close()
            answer = Failure(error)
        if inspect.isawaitable(pending := answer):
            (answer,) = call_together([lambda: pending], self._seconds)
        if isinstance(answer, Failure):
            raise _stopped() if signal_received() else Failed(answer.error, self._seconds)
        return answer

    def close(self) -> None:
        if self._thread:
            self._queue.put(None)
        self._thread = None


def _serve(queue: SimpleQueue[Any]) -> None:
    for context, function, future in iter(queue.get, None):
        try:
            future.set_result(context.run(function))
        except BaseException as error:
            if not future.done():
                future.set_result(Failure(error))


def side_by_side(jobs: Sequence[Callable[[], T]], workers: int) -> list[T]:
    """In the jobs' order, whichever ends first."""

    def run() -> list[T]:
        pool = ThreadPoolExecutor(workers, "solorl-turn")
        try:
            return [future.result() for future in [pool.submit(copy_context().run, job) for job in jobs]]
        finally:
            pool.shutdown(wait=not signal_received(), cancel_futures=True)

    with chance.routed():
        (answers,) = call_together([run], math.inf)
    if isinstance(answers, Failure):
        raise _stopped() if isinstance(answers.error, Overdue) else answers.error
    return answers


def _stopped() -> RewardStopped:
    return RewardStopped(
        f"Stopped by {signal_received()} while waiting for a tool or an environment. Nothing is lost: "
        "run the same command again to resume."
    )
