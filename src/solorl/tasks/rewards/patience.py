"""How long users' code may take, and the interruption of code that takes longer."""

import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from itertools import takewhile
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

GRACE_SECONDS = 5.0
"""What a call may still take after a signal has asked the command to stop."""
_TICK, _PROCESSOR_TICK = 0.1, 0.5
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_signal_received: ContextVar[Callable[[], str | None]] = ContextVar("solorl_signal_received", default=lambda: None)


class Overdue(BaseException):
    """The call ran out of time. It is no `Exception`, so that it passes the handlers of the code that it interrupts."""


@contextmanager
def heeding(signal_received: Callable[[], str | None]) -> Iterator[None]:
    """Calls in this block are cut short once `signal_received` gives a signal's name."""
    token = _signal_received.set(signal_received)
    try:
        yield
    finally:
        _signal_received.reset(token)


def signal_received() -> str | None:
    return _signal_received.get()()


class Patience:
    """The time of one call, from now."""

    def __init__(self, seconds: float) -> None:
        self._end, self._signal_received = time.monotonic() + seconds, _signal_received.get()

    def spent(self) -> bool:
        if self._signal_received():
            self._end = min(self._end, time.monotonic() + GRACE_SECONDS)
        return time.monotonic() > self._end

    def sleep(self) -> None:
        while not self.spent() and not self._signal_received():
            time.sleep(_TICK)

    def wait_for(self, future: Future[T]) -> T:
        while not wait([future], _TICK).done:
            if self.spent():
                raise Overdue
        return future.result()

    def call(self, function: Callable[[], T]) -> T:
        """On the main thread the function stays there, since graders such as math-verify set alarms of their own.

        No signal reaches another thread, so from there it gets a thread that can be left behind.
        """
        if threading.current_thread() is threading.main_thread() and sys.platform != "win32":
            return self._interruptibly(function)
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=copy_context().run, args=(run,), name="solorl-reward", daemon=True).start()
        return self.wait_for(future)

    def _interruptibly(self, function: Callable[[], T]) -> T:
        interruptions = 0

        def interrupt(number: int, frame: FrameType | None) -> None:
            nonlocal interruptions
            if self.spent() and (frames := _frames_inside(frame)) is not None:
                own = [each for each in frames if not each.f_code.co_filename.startswith(_LIBRARIES)]
                if interruptions and own:
                    # A bare `except` swallowed the last one. This raises again from the first line of that handler.
                    own[interruptions % len(own)].f_trace = _raise_overdue
                    sys.settrace(lambda *event: None)
                interruptions += 1
                raise Overdue

        tracer = sys.gettrace()
        try:
            with _ticking(interrupt, self.spent):
                result = _inside(function)
        except (Exception, SystemExit):
            if not interruptions:
                raise
        finally:
            if interruptions > 1:
                sys.settrace(tracer)
        # What a function makes of its interruption, such as a score of 0, would depend on the machine's speed.
        if interruptions:
            raise Overdue
        return result


@contextmanager
def _ticking(handler: Callable[[int, FrameType | None], None], due: Callable[[], bool]) -> Iterator[None]:
    """Run `handler` on the main thread again and again once it is `due`, and maybe before. SIGALRM stays free.

    A thread wakes code that waits. A timer of processor time reaches code that keeps the GIL, as a regex does.
    """
    over, main = threading.Event(), threading.get_ident()

    def wake() -> None:
        while not over.wait(_TICK):
            if due():
                signal.pthread_kill(main, signal.SIGVTALRM)

    waker = threading.Thread(target=wake, name="solorl-deadline", daemon=True)
    earlier = signal.signal(signal.SIGVTALRM, handler)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, _PROCESSOR_TICK, _PROCESSOR_TICK)
    waker.start()
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        over.set()
        waker.join()
        # By default, a tick that is still on its way would end the process.
        signal.signal(signal.SIGVTALRM, earlier or signal.SIG_IGN)


def _inside(function: Callable[[], T]) -> T:
    """Marks the part of the stack that may be interrupted."""
    return function()


def _frames_inside(frame: FrameType | None) -> list[FrameType] | None:
    stack = [each for each, _ in traceback.walk_stack(frame)]
    inner = list(takewhile(lambda each: each.f_code is not _inside.__code__, stack))
    return inner if len(inner) < len(stack) else None


def _raise_overdue(frame: FrameType, event: str, argument: Any) -> Any:
    if event == "line":
        raise Overdue
    return _raise_overdue
