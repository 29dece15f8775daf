"""Hands programs to supervisors: small processes, since sandlock forks its caller and takes over its terminal."""

import atexit
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from solorl.errors import InputError, RewardError, missing_extra

AT_ONCE = min(len(os.sched_getaffinity(0)), 16) if sys.platform == "linux" else 1
_NEEDS = "It needs Linux 6.12 or later with Landlock on, and in Docker --cap-add SYS_PTRACE."
_TRIAL = """
import os, socket
for forbidden in (
    lambda: open({path!r}), lambda: socket.socket().connect(("127.0.0.1", {port})), lambda: os.fork() or os._exit(0)
):
    try:
        forbidden()
    except OSError:
        print("refused")
"""


class SandboxError(RewardError):
    """The sandbox failed, which says nothing of the program."""


class Limits(NamedTuple):
    seconds: int = 5
    memory_gb: float = 1.0


class Ran(NamedTuple):
    output: str
    errors: str
    failure: str | None
    """Why it did not end well, in words that follow "the program"."""

    @property
    def raised(self) -> bool:
        """Whether `errors` explain the failure."""
        return self.failure == "ended with status 1" and bool(self.errors.strip())


def run(program: str, limits: Limits, *, stdin: str = "", tests: dict[str, Any] | None = None) -> Ran:
    """With `tests`, the program is a module that they call from a sandbox of their own, and the result is theirs."""
    job = {"program": program, "stdin": stdin, "tests": tests, **limits._asdict()}
    with suppress(SandboxError):  # Something else may have killed an idle supervisor.
        return _pool(os.getpid()).run(job, fresh=False)
    return _pool(os.getpid()).run(job, fresh=True)


def identity(limits: Limits = Limits()) -> str:  # noqa: B008
    """Try the sandbox, and say what confines programs."""
    if sys.platform == "linux" and not find_spec("sandlock"):
        raise missing_extra("Running a model's code", "code")
    try:
        if sys.platform != "linux":
            raise SandboxError(f"The sandbox does not run on {sys.platform}.")
        with tempfile.NamedTemporaryFile() as file, socket.create_server(("127.0.0.1", 0)) as server:
            ran = run(_TRIAL.format(path=file.name, port=server.getsockname()[1]), limits)
        if ran != Ran("refused\n" * 3, "", None):
            raise SandboxError(f"The sandbox failed its trial: the program {ran.failure or 'was not confined'}.")
    except SandboxError as error:
        raise InputError(f"{error} {_NEEDS} solorl runs no model's code without it.") from None
    return f"in sandlock (Landlock and seccomp) for {limits.seconds} s in {limits.memory_gb:g} GB"


class _Supervisor:
    """Ends when its input does, and so with this process."""

    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        environment = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TMPDIR": tempfile.gettempdir()}
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("supervisor.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=environment | {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
            start_new_session=True,  # Ctrl-C asks the trainer to finish its step, which needs the rewards.
        )

    def ask(self, job: dict[str, Any]) -> Ran | None:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(job).encode() + b"\n")
            self.process.stdin.flush()
        line = self.process.stdout.readline()
        return Ran(*json.loads(line)) if line.endswith(b"\n") else None

    def stop(self) -> str:
        """Returns its last words."""
        self.process.kill()
        with suppress(BrokenPipeError), self._errors as errors, self.process:
            errors.seek(0)
            words = errors.read().decode(errors="replace").strip().splitlines()[-2:]
        return " ".join(words) or "no message"


class _Pool:
    def __init__(self) -> None:
        self.idle: list[_Supervisor] = []
        self._turns, self._lock = threading.Semaphore(AT_ONCE), threading.Lock()
        atexit.register(self._stop, os.getpid())

    def run(self, job: dict[str, Any], fresh: bool) -> Ran:
        with self._turns:
            try:
                with self._lock:
                    supervisor = self.idle.pop() if self.idle and not fresh else _Supervisor()
            except OSError as error:
                raise SandboxError(f"The sandbox did not start: {error}.") from error
            try:
                ran = supervisor.ask(job)
            except BaseException:
                supervisor.stop()
                raise
            if ran is None:
                raise SandboxError(f"The sandbox did not start: {supervisor.stop()}.")
            self.idle.append(supervisor)
            return ran

    def _stop(self, owner: int) -> None:
        while self.idle and os.getpid() == owner:
            self.idle.pop().stop()


@functools.cache
def _pool(pid: int) -> _Pool:
    """One for each process id, since a forked child must not use its parent's pipes."""
    return _Pool()
