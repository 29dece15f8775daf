"""Calls users' functions, so that each ends as a value or a failure, and leaves the process as it was."""

import asyncio
import functools
import inspect
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, NamedTuple

from solorl.tasks.rewards.patience import Patience


class Failure(NamedTuple):
    error: BaseException


def call_together(calls: Sequence[Callable[[], Any]], seconds: float) -> list[Any]:
    """What each call gives, or its `Failure`. They are made in turn, and then all awaitables are awaited at once."""
    with _PROCESS.kept(), _signal_handlers_kept():
        answers = [_answer(functools.partial(Patience(seconds).call, call)) for call in calls]
        patience = Patience(seconds)
        started = {place: _start(answer) for place, answer in enumerate(answers) if inspect.isawaitable(answer)}
        try:
            for place, future in started.items():
                answers[place] = _answer(functools.partial(patience.wait_for, future))
        finally:
            if [future for future in started.values() if future.cancel()]:
                _replace_loop_if_blocked()
    return answers


def _answer(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return Failure(error)


class _Process:
    """The working folder and the streams. Runs that go side by side share them, so the last to leave restores them."""

    def __init__(self) -> None:
        self._lock, self._callers, self._undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def kept(self) -> Iterator[None]:
        with self._lock:
            if not self._callers:
                for change in (chdir(os.curdir), redirect_stdout(sys.stderr), redirect_stderr(sys.stderr)):
                    self._undo.enter_context(change)
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._undo.close()


_PROCESS = _Process()


@contextmanager
def _signal_handlers_kept() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)


def _start(pending: Awaitable[Any]) -> Future[Any]:
    async def answer() -> Any:
        try:
            return await pending
        except BaseException as error:
            return Failure(error)

    return asyncio.run_coroutine_threadsafe(answer(), _event_loop(os.getpid()))


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    # One loop for all calls, since clients and semaphores bind to the first they meet. Its own thread keeps it clear
    # of a notebook's running loop. Threads do not survive a fork, hence one per process id.
    loop = asyncio.new_event_loop()

    def run() -> None:
        while not loop.is_closed():
            with suppress(SystemExit, KeyboardInterrupt):  # asyncio lets these out of any task that a function starts
                loop.run_forever()

    threading.Thread(target=run, name="solorl-rewards", daemon=True).start()
    return loop


def _replace_loop_if_blocked() -> None:
    """An async function that hangs without awaiting takes its loop with it."""
    if not wait([_start(asyncio.sleep(0))], 1.0).done:
        _event_loop.cache_clear()
