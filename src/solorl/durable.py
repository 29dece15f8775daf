"""Writes that survive a kill or a power cut, and reads that notice damage."""

import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from solorl.errors import RunError, SolorlError

PARTIAL = ".partial"


class Damaged(RunError):
    """A stored file is not what was written."""


def sync(path: Path) -> None:
    """Flush a file or a folder's entries to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":
            import fcntl

            # There, fsync leaves the data in the drive's own cache. Some file systems cannot do more.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def write_bytes(path: Path, data: bytes) -> None:
    """Afterwards `path` holds its old content or all of `data`, whenever the process dies."""
    make_folder(path.parent)
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.write_bytes(data)
        sync(partial)
    except OSError:
        partial.unlink(missing_ok=True)  # on a full disk, this makes room to record the failure
        raise
    partial.replace(path)
    sync(path.parent)


def holds(path: Path, data: bytes | bytearray) -> bool:
    return path.is_file() and path.read_bytes() == data


def write_if_changed(path: Path, data: bytes) -> None:
    if not holds(path, data):
        write_bytes(path, data)


def write_json(path: Path, value: Any) -> None:
    write_if_changed(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise Damaged(f"{path} is not valid JSON ({error}). Restore it from a copy.") from None


def read_derived(path: Path) -> dict[str, Any]:
    """A JSON object that can be written again from other files, and so is just empty if it is absent or damaged."""
    with suppress(FileNotFoundError, Damaged):
        if isinstance(value := read_json(path), dict):
            return value
    return {}


def remove_file(path: Path) -> None:
    if path.exists():
        path.unlink()
        sync(path.parent)


@contextmanager
def write_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` once it is filled and on the disk."""
    partial = folder.with_name(folder.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    make_folder(partial)
    try:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        remove_folder(folder)
        partial.rename(folder)
    except Exception as error:
        # safetensors and tokenizers raise types of their own, which keep the system's error only in Rust's words.
        if not isinstance(error, SolorlError) and (code := re.search(r"\(os error (\d+)\)", str(error))):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(folder)) from error
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    sync(folder.parent)


def remove_folder(folder: Path) -> None:
    """Rename, then delete, so that a half-deleted folder never stands under the real name."""
    doomed = folder.with_name(folder.name + ".old" + PARTIAL)
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        folder.rename(doomed)
        shutil.rmtree(doomed)


def encode_rows(rows: Iterable[Any]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()


def append_rows(path: Path, rows: Iterable[Any]) -> None:
    """Append to a JSON Lines file, first dropping a last line that a kill left half written."""
    make_folder(path.parent)
    new = not path.exists()
    drop_torn_line(path)
    with path.open("ab") as file:
        file.write(encode_rows(rows))
    sync(path)
    if new:
        sync(path.parent)


def drop_torn_line(path: Path) -> None:
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            torn = file.read(1) != b"\n"
        if torn:
            os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a JSON Lines file, or none if it is absent. Lines end at \\n only."""
    if not path.exists():
        return []
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            rows.append(None)
        if not isinstance(rows[-1], dict):
            raise Damaged(f"{path}, line {number}: not a JSON object. Restore the file from a copy, or remove it.")
    return rows


def write_sealed(path: Path, value: Any) -> None:
    """Write a JSON value below a line that holds its checksum."""
    body = json.dumps(value, separators=(",", ":"), allow_nan=False).encode() + b"\n"
    write_bytes(path, _seal(body) + b"\n" + body)


def verify_sealed(path: Path) -> bytes:
    """The JSON text of a sealed file, once its checksum is found right."""
    seal, _, body = path.read_bytes().partition(b"\n")
    if seal != _seal(body):
        raise Damaged(f"{path} is damaged: its checksum does not match. Restore it from a copy.")
    return body


def read_sealed(path: Path) -> Any:
    return json.loads(verify_sealed(path))


def _seal(body: bytes) -> bytes:
    return b'{"sha256":"%s"}' % hashlib.sha256(body).hexdigest().encode()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
