"""A cluster of two nodes on this machine, started as a user would start it."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

HOST, PORT = "127.0.0.1", 6379


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.1)


def running(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@dataclass
class TwoNodes:
    home: Path
    private: Path
    """A folder whose contents only the driver sees."""
    faults: Path
    """Where `saboteur.py` looks for its orders."""
    address: str = f"{HOST}:{PORT}"
    _nodes: list[psutil.Popen] = field(default_factory=list)

    def start(self):
        from solorl.backends.ray.cluster import CLUSTER

        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks which cloud it is in
        self._start("--head", f"--port={PORT}", "--include-dashboard=false", "--disable-usage-stats")
        wait_until(self._listens)
        self._start(f"--address={self.address}", "--min-worker-port=20000", "--max-worker-port=20999")
        wait_until(lambda: self._alive() and len(CLUSTER.nodes(self.address)) == 2)

    def _start(self, *options):
        environment = os.environ | {
            "HOME": str(self.home),
            "TMPDIR": str(self.home),
            "RAY_USAGE_STATS_REPORT_URL": f"http://{HOST}:9",
            "RAY_worker_niceness": "0",
            "SOLORL_TEST_FAULTS": str(self.faults),
        }
        hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(self.private)]
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1", "--num-gpus=0"]
        command += ["--object-store-memory=100000000", *options]
        self._nodes.append(psutil.Popen([*hiding, *command], env=environment, stdout=subprocess.DEVNULL))

    def _alive(self):
        assert all(node.poll() is None for node in self._nodes), "`ray start` failed"
        return True

    def _listens(self):
        with socket.socket() as probe:
            return self._alive() and probe.connect_ex((HOST, PORT)) == 0

    def _family(self):
        return [each for node in running(self._nodes) for each in (node, *node.children(recursive=True))]

    def workers(self):
        found = []
        for process in running(self._family()):
            with suppress(psutil.NoSuchProcess):
                found += [process] * process.name().startswith("ray::Worker")
        return found

    def stop(self):
        kill(self._family())
        for node in self._nodes:
            node.wait()
