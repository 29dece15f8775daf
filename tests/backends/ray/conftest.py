"""Real Ray, in a network namespace with only a loopback, because `ray start` looks up outside addresses."""

import ctypes
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.backends.ray.nodes import TwoNodes

CLONE_NEWNET = 0x40000000
_namespace = []  # one for the process, since gRPC's threads stay in the one where they began


@pytest.fixture(scope="module")
def isolated():
    """Moves this thread, and so every thread and process that it starts, into a namespace of its own."""
    unable = pytest.fail if os.environ.get("CI") else pytest.skip
    if sys.platform != "linux" or not shutil.which("ip"):
        unable("Ray is tested in a network namespace, which needs Linux and iproute2")
    libc = ctypes.CDLL(None)
    with (
        Path("/proc/thread-self/ns/net").open() as outside,
        # Not under pytest's folder, whose path is too long for Ray's sockets.
        tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as temporary,
        pytest.MonkeyPatch.context() as patch,
    ):
        if libc.setns(_namespace[0], CLONE_NEWNET) if _namespace else libc.unshare(CLONE_NEWNET):
            unable("Ray is tested in a network namespace, which needs root or `unshare -rn pytest ...`")
        if not _namespace:
            _namespace.append(os.open("/proc/thread-self/ns/net", os.O_RDONLY))
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            patch.setenv("RAY_TMPDIR", temporary)
            patch.setenv("RAY_AUTH_TOKEN", _TOKEN)
            yield Path(temporary)
        finally:
            libc.setns(outside.fileno(), CLONE_NEWNET)


_TOKEN = secrets.token_hex(32)  # one for the process, since Ray reads it once


@pytest.fixture(scope="module")
def cluster(isolated, tmp_path_factory):
    """Two nodes with one CPU each. The connection is held, so that tests take over each other's idle workers."""
    from solorl.backends.ray.cluster import CLUSTER

    nodes = TwoNodes(isolated, tmp_path_factory.mktemp("driver"), tmp_path_factory.mktemp("faults"))
    try:
        with CLUSTER.held():
            nodes.start()
            yield nodes
    finally:
        nodes.stop()
