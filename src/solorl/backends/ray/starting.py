"""Joins a running cluster, or starts a Ray that stays on this machine and talks to nobody else."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray

from solorl.errors import BackendError, InputError

_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on the loopback address on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # By default workers yield to every other process on the machine.
    "RAY_worker_niceness": "0",
}
# Only requests, answers and pieces of files pass through it. Ray's default is 30% of the machine's memory.
_OBJECT_STORE_BYTES = 256 << 20


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    if address and address != "auto":
        _knock(address)
    started: Future[None] = Future()
    finished = threading.Event()

    def keep() -> None:
        try:
            # Ray would answer SIGTERM, on which a run stops cleanly, with a stack trace.
            with patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True, create=True):
                _init(address)
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            finished.wait()

    # Linux kills a local Ray when the thread that started it ends, so this one lasts as long as the connection.
    # On the main thread, Ray would also replace the handler that stops a run cleanly on SIGTERM.
    threading.Thread(target=keep, name="solorl-ray", daemon=True).start()
    try:
        if error := started.exception():
            raise _explained(address, error) from error
        yield
    finally:
        ray.shutdown()
        finished.set()


def _knock(address: str) -> None:
    """Ray itself would try a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"backend.address: nothing answers at {address} ({error}). "
            "Start a cluster with `ray start --head`, or remove the key to get a Ray on this machine."
        ) from None


def _explained(address: str | None, error: BaseException) -> Exception:
    reason = " ".join(str(error).split())[:500]
    if not address:
        return BackendError(f"Cannot start Ray on this machine ({reason}).")
    advice = "Check `ray status`, and that this machine is a node with the cluster's versions of Ray and Python."
    return InputError(f"backend.address: cannot join '{address}' ({reason}). {advice}")


def _init(address: str | None) -> None:
    # Workers hand their warnings back with their answers, so Ray need not print into the progress display.
    quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address:
        ray.init(address, **quiet)
        return
    if sys.platform != "win32":
        # Ray's processes inherit this. `timeout` and job schedulers signal them all, and the run needs them to save.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    with (
        _defaults_in_environment(),
        # This process read the variable when it imported Ray.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reports off, their process would start, and query cloud metadata services.
        patch("ray._private.services.start_api_server", return_value=(None, None)),
    ):
        ray.init("local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **quiet)


@contextmanager
def _defaults_in_environment() -> Iterator[None]:
    """For the processes that Ray starts in this block. A user's own variables win."""
    added = {name: value for name, value in _LOCAL_ENVIRONMENT.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
