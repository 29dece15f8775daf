"""A script that runs one job after another in sandlock. It imports nothing of solorl, so as to start at once."""

import ctypes
import json
import os
import resource
import select
import signal
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from sandlock import Sandbox, StdioMode

FILE_BYTES, FOLDER_BYTES, FILES, THREADS = 16 << 20, 64 << 20, 1000, 64
_TICK = 0.02
_HERE = Path(__file__).parent
_READABLE = [
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    *(f"{sys.base_prefix}/lib", f"{sys.prefix}/pyvenv.cfg", sys.executable, str(_HERE)),
    *("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/dev/urandom"),
    *filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)),
]
_DENIED = " ".join(
    [
        # Landlock leaves a file's metadata open, and other processes' limits and priorities.
        "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes utimensat futimesat",
        "setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr removexattrat",
        "prlimit64 setrlimit setpriority ioprio_set sched_setaffinity sched_setattr sched_setparam sched_setscheduler",
        # These would take memory, disk or processes that nothing counts.
        "memfd_create memfd_secret mq_open mq_unlink mkdir mkdirat fallocate listen",
    ]
).split()
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "MALLOC_ARENA_MAX": "1", "OMP_NUM_THREADS": "1"}


class Guest:
    """A confined Python that runs `guest.py` in a new folder."""

    def __init__(self, stack: ExitStack, mode: str, source: str, stdin: str, job: dict[str, Any]) -> None:
        self.folder, self.seconds = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="solorl-"))),
            job["seconds"],
        )
        for name, text in ("source", source), ("stdin", stdin):
            (self.folder / name).write_bytes(text.encode(errors="replace"))
        # Opened now, because the program could put links in their place.
        self.streams = [stack.enter_context((self.folder / name).open("w+b")) for name in ("stdout", "stderr")]
        folder = str(self.folder)
        sandbox = Sandbox(
            fs_readable=[path for path in _READABLE if Path(path).exists()],
            fs_writable=[folder, os.devnull],
            cwd=folder,
            clean_env=True,
            env=_ENVIRONMENT | {"HOME": folder, "TMPDIR": folder, "LD_LIBRARY_PATH": os.environ["LD_LIBRARY_PATH"]},
            extra_deny_syscalls=_DENIED,
            net_deny=["*"],  # Landlock alone lets Multipath TCP and Fast Open through.
            max_processes=1,
            random_seed=0,
            name=self.folder.name,
        )
        command = [sys.executable, "-s", "-B", str(_HERE / "guest.py"), mode]
        self.process = stack.enter_context(sandbox.popen(command, stdin=StdioMode.PIPED, stdout=StdioMode.PIPED))
        self.pid, self.memory = self.process.pid, int(job["memory_gb"] * 1e9)
        self.ending = os.pidfd_open(self.pid)
        stack.callback(os.close, self.ending)
        stack.callback(self.kill)

    def kill(self) -> None:
        """Not by its process group, which it may have left."""
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.ending, signal.SIGKILL)

    def release(self) -> None:
        """The guest waits for this, with nothing of the program read."""
        if self.process.stdout.read(1) != b"?":
            sys.exit("Python did not start in it")
        limits = {resource.RLIMIT_AS: self.memory, resource.RLIMIT_FSIZE: FILE_BYTES, resource.RLIMIT_CORE: 0}
        for kind, limit in (limits | {resource.RLIMIT_NOFILE: 32}).items():
            resource.prlimit(self.pid, kind, (limit, limit))
        resource.prlimit(self.pid, resource.RLIMIT_CPU, (self.seconds, self.seconds + 1))
        self.process.stdin.write(b"!")

    def excess(self) -> str | None:
        """What the kernel does not limit."""
        if len(_threads(self.pid)) > THREADS:
            return f"started over {THREADS} threads"
        entries, size = list(os.scandir(self.folder)), 0
        for entry in entries:
            with suppress(FileNotFoundError):
                size += entry.stat(follow_symlinks=False).st_size
        if len(entries) > FILES or size > FOLDER_BYTES:
            return f"wrote over {FILES:,} files or {FOLDER_BYTES >> 20} MiB"
        return None

    def failure(self) -> str | None:
        result = self.process.wait()
        if result.error:
            sys.exit(result.error)
        if result.signal == signal.SIGXCPU:
            return f"used over {self.seconds} s of processor time"
        if result.success:
            return None
        return f"ended with status {result.exit_code}" if result.exit_code > 0 else "was killed"

    def written(self) -> list[str]:
        return [os.pread(stream.fileno(), FILE_BYTES, 0).decode(errors="replace") for stream in self.streams]


def _threads(pid: int) -> list[Path]:
    with suppress(OSError):
        return list(Path(f"/proc/{pid}/task").iterdir())
    return []


def _is_working(thread: Path) -> bool:
    with suppress(OSError):
        return (thread / "stat").read_bytes().rpartition(b") ")[2][:1] in (b"R", b"D")
    return False


def _watch(guests: list[Guest]) -> str | None:
    """Wait for the first guest's end, or say why not. Only time asleep counts here, so that load changes no result."""
    asleep, main = 0.0, guests[0]
    while True:
        ended = select.select([main.ending], [], [], _TICK)[0]
        if (excess := next(filter(None, map(Guest.excess, guests)), None)) or ended:
            return excess
        # A guest that waits for sandlock's threads in this process is at work too.
        threads = [thread for pid in (os.getpid(), *(guest.pid for guest in guests)) for thread in _threads(pid)]
        asleep += _TICK * (not any(_is_working(thread) for thread in threads if thread.name != str(os.getpid())))
        if asleep > main.seconds:
            return f"waited for over {main.seconds} s"


def _relay(source: BinaryIO, target: BinaryIO) -> None:
    with suppress(OSError, ValueError), target:
        while data := source.read(1 << 16):
            target.write(data)


@contextmanager
def _joined(first: Guest, second: Guest) -> Iterator[None]:
    pairs = (first.process.stdout, second.process.stdin), (second.process.stdout, first.process.stdin)
    relays = [threading.Thread(target=_relay, args=pair) for pair in pairs]
    for relay in relays:
        relay.start()
    try:
        yield
    finally:
        first.kill()
        second.kill()
        for relay in relays:
            relay.join()


def _run(job: dict[str, Any]) -> list[str | None]:
    with ExitStack() as stack, ExitStack() as relays:
        if job["tests"] is None:
            guests = [Guest(stack, "script", job["program"], job["stdin"], job)]
        else:
            guests = [Guest(stack, "tests", json.dumps(job["tests"]), "", job)]
            guests.append(Guest(stack, "module", job["program"], "", job))
        for guest in guests:
            guest.release()
        if len(guests) > 1:
            relays.enter_context(_joined(*guests))
        excess = _watch(guests)
        relays.close()
        return [*guests[0].written(), excess or guests[0].failure()]


def _drop_capabilities() -> None:
    """Under root, a guest would inherit the right to set the clock, and much else that is no matter of files."""
    version_3 = (ctypes.c_uint32 * 2)(0x20080522, 0)
    if ctypes.CDLL(None).capset(version_3, (ctypes.c_uint32 * 6)()):
        sys.exit("it could not give up its capabilities")


if __name__ == "__main__":
    _drop_capabilities()
    for line in sys.stdin.buffer:
        print(json.dumps(_run(json.loads(line))), flush=True)
