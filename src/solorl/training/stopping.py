"""Stopping at a safe point, on a signal or when the wall time is spent."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from solorl.errors import Stopped

HOW_TO_RESUME = "Nothing is lost: run the same command again to resume."
_ECHO_SECONDS = 1.0


class Stop:
    def __init__(self, max_seconds: float | None = None) -> None:
        self._deadline = time.monotonic() + max_seconds if max_seconds else None
        self.reason: str | None = None
        self._signalled = 0.0

    def check(self) -> None:
        """Call this where it is safe to stop."""
        if self.reason is None and self._deadline and time.monotonic() > self._deadline:
            self.reason = "max_seconds"
        if self.reason:
            raise Stopped(f"Stopped by {self.reason}. {HOW_TO_RESUME}")

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.check()
            time.sleep(min(left, 0.1))

    @contextmanager
    def on_signals(self) -> Iterator["Stop"]:
        """The first SIGINT or SIGTERM asks for a stop. A second one interrupts at once, which is as safe as a kill."""

        def handle(number: int, frame: Any) -> None:
            if self.reason in ("SIGINT", "SIGTERM"):
                # `timeout` and job schedulers send one SIGTERM to the process and another to its group.
                if number == signal.SIGTERM and time.monotonic() < self._signalled + _ECHO_SECONDS:
                    return
                raise KeyboardInterrupt
            self.reason, self._signalled = signal.Signals(number).name, time.monotonic()
            with suppress(OSError):  # straight to the descriptor: the signal may have come in the middle of a print
                os.write(2, b"\nStopping at the next safe point. Press Ctrl-C again to stop at once.\n")

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
