"""Runs symbolic comparisons in a process of their own, and replaces it when it dies."""

import atexit
import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from solorl.errors import RunError

CPU_SECONDS = 1.0
"""Processor time, not wall time, so that a busy machine gives the same rewards as an idle one."""
MEMORY_BYTES = 1 << 30

_HUNG_SECONDS = 120

# The parent packages are registered without running them: their imports would add to the time of a first answer.
_PROGRAM = """
import json, os, sys, types
root, sys.path[:], limits = json.loads(sys.argv[1])
for name in ("solorl", "solorl.tasks"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [os.path.join(root, *name.split("."))]
from solorl.tasks.grading.serving import serve
serve(*limits)
"""


class LimitExceeded(Exception):
    """A comparison needed more time or memory than an answer may have."""


class Worker:
    """Starts on first use. Threads take turns, and a forked child starts its own."""

    def __init__(self, cpu_seconds: float = CPU_SECONDS, memory_bytes: int = MEMORY_BYTES) -> None:
        self._limits = cpu_seconds, memory_bytes
        self._lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self._disown)

    def equal(self, answer: str, reference: str) -> bool:
        request = json.dumps([answer, reference]).encode() + b"\n"
        with self._lock:
            # A worker that something else killed says nothing about this answer, so a new one gets a turn.
            for _ in range(2):
                try:
                    reply = self._ask(request)
                except BaseException:
                    self.stop()  # Or its late reply would be taken for that of the next request.
                    raise
                if reply in (b"equal\n", b"different\n"):
                    return reply == b"equal\n"
                status, complaint = self.stop()
                if reply == b"memory\n":
                    raise LimitExceeded("the symbolic comparison passed its memory limit")
                if status == -signal.SIGPROF:
                    raise LimitExceeded("the symbolic comparison passed its time limit")
        if status in (-signal.SIGSEGV, -signal.SIGABRT):
            raise LimitExceeded("the symbolic comparison crashed")
        raise RunError(
            f"The grader's worker process ended twice, with status {status}: {complaint or 'no message'}. "
            f"Check that `{sys.executable} -c 'import math_verify'` works."
        )

    def stop(self) -> tuple[int | None, str]:
        """End the process, and return its exit status and the last line of its errors."""
        process, self.process = self.process, None
        if process is None:
            return None, ""
        process.kill()
        with process, self._errors as errors:
            errors.seek(0)
            complaint = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return process.returncode, complaint

    def _ask(self, request: bytes) -> bytes:
        process = self.process = self.process or self._start()
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError), selectors.DefaultSelector() as selector:
            while request:
                request = request[process.stdin.write(request) :]
            selector.register(process.stdout, selectors.EVENT_READ)
            if selector.select(_HUNG_SECONDS):
                return process.stdout.readline()
        return b""

    def _start(self) -> subprocess.Popen[bytes]:
        setup = [str(Path(__file__).parents[3]), list(map(str, sys.path)), self._limits]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, json.dumps(setup)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C asks the trainer to finish its step, which needs the grader.
        )

    def _disown(self) -> None:
        """In a forked child, let go of the parent's pipes: the worker ends when its last writer does."""
        process, self.process, self._lock = self.process, None, threading.Lock()
        if process and process.stdin and process.stdout:
            process.returncode = 0
            for file in (process.stdin, process.stdout, self._errors):
                file.close()
