"""This process's one connection to Ray, which lasts as long as anything holds it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from solorl.backends.ray.resources import Nodes
from solorl.backends.ray.starting import connected
from solorl.errors import InputError


class Cluster:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders = 0
        self._cleanup = ExitStack()
        self._address: str | None = None
        self._own: str | None = None

    @property
    def is_local(self) -> bool:
        """Whether solorl started this Ray, so that its workers see the driver's files."""
        return self._address is None and self._own == connection()

    @contextmanager
    def held(self) -> Iterator[None]:
        """The last holder to leave ends the connection, and with it a Ray that solorl started."""
        with self._lock:
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._cleanup.close()

    def on_leaving(self, callback: Callable[[], Any]) -> None:
        """Have the last holder call this, while the connection still stands."""
        with self._lock:
            self._cleanup.callback(callback)

    def nodes(self, address: str | None) -> Nodes:
        """For holders only. Connects if need be; a Ray that the caller's own program initialised is used as it is."""
        with self._lock:
            if not ray.is_initialized():
                self._cleanup.enter_context(connected(address))
                self._address, self._own = address, connection()
            elif self._own == connection() and address != self._address:
                raise InputError(
                    f"backend.address: this process is at work on {self._address or 'its own Ray'}, and can use "
                    "one cluster at a time. Give all arms the same address."
                )
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]


CLUSTER = Cluster()


def connection() -> str | None:
    """Differs after each `ray.init`, and is None while there is no connection."""
    context = ray.is_initialized() and ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}" if context else None
