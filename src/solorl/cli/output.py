"""Keeps standard output for a command's result, and the end of the process in the program's hands."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

_LINGERING_SECONDS = 5.0


@contextmanager
def diverted() -> Iterator[None]:
    """What users' code prints in this block goes to standard error, also from a subprocess or from C."""
    stdout, descriptor = sys.stdout, os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(descriptor, 1)
        os.close(descriptor)


def end_despite_threads(status: int) -> None:
    """Python waits for every thread at its exit, also for one in which users' code hangs."""

    def end() -> None:
        if any(thread is not threading.main_thread() and not thread.daemon for thread in threading.enumerate()):
            sys.stdout.flush()
            os._exit(status)

    timer = threading.Timer(_LINGERING_SECONDS, end)
    timer.daemon = True
    timer.start()
