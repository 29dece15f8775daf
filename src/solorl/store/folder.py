"""Who may write to an output folder, and what is left there when work fails."""

import errno
import os
import re
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from solorl import codehash, durable
from solorl.errors import InputError, RewardStopped, RunError, SolorlError, Stopped
from solorl.store import layout
from solorl.store.formats import FORMATS

MANIFESTS = {"run": layout.MANIFEST, "evaluation": layout.MANIFEST, "experiment": layout.PLAN, "sweep": layout.PLAN}
_COMMANDS = {"run": "train", "evaluation": "eval", "experiment": "compare"}
_LOCK, _HOLDER = ".lock", ".holder"
ADAPTERS = ".adapters"
"""What a vLLM server reads. It is checked before there is a manifest."""
_NOBODYS = {_LOCK, _HOLDER, ADAPTERS, ".DS_Store", "lost+found"} | {n + durable.PARTIAL for n in MANIFESTS.values()}
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """The manifest or plan of a folder that solorl wrote, or None."""
    for name in dict.fromkeys(MANIFESTS.values()):
        if (folder / name).is_file():
            manifest = durable.read_json(folder / name)
            if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
                return None
            if manifest["format"] > (newest := FORMATS.get(str(manifest.get("kind")), 1)):
                raise InputError(
                    f"{folder} is in format {manifest['format']}, which a newer solorl wrote. "
                    f"This one reads format {newest}: upgrade solorl."
                )
            return manifest if isinstance(manifest.get("kind"), str) else None
    return None


def code_hashes(folder: Path) -> int:
    """The version of `codehash` that the folder began with. What is wrong with a folder is left to `inspect`."""
    with suppress(OSError, SolorlError):
        if manifest := read_manifest(folder):
            return manifest.get("code_hashes", 1)
    return codehash.VERSION


def defaults_of(folder: Path) -> int | None:
    """The edition of the defaults that the folder began with, if it has begun."""
    with suppress(OSError, SolorlError):
        if manifest := read_manifest(folder):
            return manifest.get("recipe", {}).get("defaults", 1)
    return None


def inspect(folder: Path, kind: str) -> dict[str, Any] | None:
    """The manifest of a folder of this kind, or None for a new or empty folder. Any other folder is refused."""
    try:
        if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
            raise InputError(f"{blocker} is a file, so {folder} cannot be a folder. Choose another --out.")
        manifest = read_manifest(folder)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Choose another --out.") from None
    except durable.Damaged:
        if (folder / _LOCK).exists() or (folder / layout.JOURNAL).is_dir():
            raise
        manifest = None  # another program's file of that name
    if manifest and manifest["kind"] != kind:
        command = _COMMANDS.get(manifest["kind"], manifest["kind"])
        raise InputError(f"{folder} holds the output of `solorl {command}`. Choose another --out.")
    if not manifest and any((folder / layout.JOURNAL).glob("*.prepare")):
        raise durable.Damaged(f"{folder / layout.MANIFEST} is missing or damaged. Restore it from a copy.")
    if not manifest and (others := sorted({path.name for path in folder.glob("*")} - _NOBODYS)):
        raise InputError(f"{folder} holds other files, such as {others[0]}, and no run. Choose a new or empty --out.")
    return manifest


@contextmanager
def claim(folder: Path, kind: str) -> Iterator[dict[str, Any] | None]:
    """Be the folder's only writer, and yield its manifest. The lock dies with the process, so it is never stale."""
    inspect(folder, kind)
    new = not folder.exists()
    with _explained(folder):
        lock = _lock(folder)
        try:
            (folder / _HOLDER).write_text(f"process {os.getpid()} on {socket.gethostname()}")
            yield inspect(folder, kind)
        finally:
            (folder / _HOLDER).unlink(missing_ok=True)
            if new and {path.name for path in folder.iterdir()} <= {_LOCK}:
                with suppress(OSError):
                    (folder / _LOCK).unlink(missing_ok=True)
                    folder.rmdir()
            lock.release()


def _lock(folder: Path) -> FileLock:
    lock = FileLock(folder / _LOCK)
    try:
        durable.make_folder(folder)
        lock.acquire(timeout=0.3)
    except Timeout:
        holder = "another process"
        with suppress(OSError):
            holder = (folder / _HOLDER).read_text() or holder
        raise InputError(f"{folder} is being written by {holder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        if error.errno in _DISK_FULL:
            raise
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    return lock


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FULL:
            raise RunError(
                f"The disk is full ({error.strerror}): cannot write to {error.filename or folder}. "
                "Make room, and run the same command again to resume."
            ) from error
        raise RunError(f"Cannot go on in {folder}: {error}. Mend that, and run the same command again.") from error


@contextmanager
def recording_failure(folder: Path, where: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Leave the cause of a failure in `failure.json`, beside what `where` says of the step and its timings."""
    started = time.monotonic()
    try:
        yield
    except Exception as error:
        if isinstance(error, Stopped) and not isinstance(error, RewardStopped):
            raise
        if any((folder / name).exists() for name in MANIFESTS.values()):
            with suppress(OSError, durable.Damaged):  # neither may hide the failure itself
                failure = {
                    "time": now(),
                    "error": type(error).__name__,
                    "message": without_secrets(str(error)),
                    "seconds": time.monotonic() - started,
                    **where(),
                    "traceback": without_secrets(traceback.format_exc()),
                }
                durable.write_json(folder / layout.FAILURE, failure)
        raise
    (folder / layout.FAILURE).unlink(missing_ok=True)


def without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, f"<{name}>")
    return text
