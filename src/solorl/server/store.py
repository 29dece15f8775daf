"""The state folder: saved weights by their tinker:// path, and the snapshots of this process's samplers."""

import os
import re
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from solorl import durable
from solorl.errors import InputError
from solorl.server.hosting import WEIGHTS_FILE, Adapter, Snapshot
from solorl.store.checkpoints import is_sound, write_checkpoint

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.=+-]{0,127}"
_PATH = re.compile(
    rf"tinker://([0-9a-f]{{32}}):train:([0-9]{{1,19}})/(weights|sampler_weights|external_weights)/({_NAME})"
)
_RECORD = "checkpoint.json"
FORMAT = 1
"""Of a checkpoint. A record that names none is in format 1."""


class Store:
    """`digest` names the base model, whose checkpoints alone can be loaded."""

    def __init__(self, folder: Path, digest: str) -> None:
        self.folder, self.digest = folder, digest
        durable.make_folder(folder)
        for lock in folder.glob(".samplers-*.lock"):
            # Servers may share a state folder, so only what a dead one left is removed.
            with suppress(Timeout), FileLock(lock, timeout=0):
                _remove_scratch(lock.with_suffix(""))
        self._scratch = folder / f".samplers-{uuid.uuid4().hex}"
        self._lock = FileLock(self._scratch.with_suffix(".lock"), thread_local=False)
        self._lock.acquire()
        self._scratch.mkdir()

    def close(self) -> None:
        self._lock.release()
        _remove_scratch(self._scratch)

    def path(self, model_id: str, kind: str, name: str) -> str:
        if not re.fullmatch(_NAME, name) or name.lower().endswith((".", durable.PARTIAL)):
            raise InputError(f"{name!r:.200} cannot name a checkpoint. Use up to 128 letters, digits and _ . = + -")
        return f"tinker://{model_id}/{kind}/{name}"

    def _place(self, path: str) -> Path:
        if not (match := _PATH.fullmatch(path)):
            raise InputError(f"{path!r:.200} is not a checkpoint path of this server: tinker://MODEL/weights/NAME")
        return self.folder / f"{match[1]}_train_{match[2]}" / match[3] / match[4]

    def save(self, path: str, adapter: Adapter, seconds: int | None, overwrite: bool) -> None:
        def write(folder: Path) -> None:
            adapter.save(folder, with_optimizer="/weights/" in path)
            record = {"format": FORMAT, "base": self.digest, "rank": adapter.rank, "version": adapter.version}
            durable.write_json(folder / _RECORD, record | {"expires": seconds and time.time() + seconds})

        if self._place(path).exists() and not overwrite:
            raise InputError(f"{path} exists. Choose another name.")
        write_checkpoint(self._place(path), write)

    def describe(self, path: str) -> dict[str, Any]:
        record = _read_record(self._place(path) / _RECORD)
        if record and _is_newer(record):
            raise InputError(
                f"{path} is in format {record['format']!r:.20}, which a newer solorl wrote. "
                f"This server reads format {FORMAT}: upgrade solorl."
            )
        if record is None or _expired(record):
            raise InputError(f"There is no checkpoint {path}. Was the server started with the same --state?")
        if record["base"] != self.digest:
            raise InputError(f"{path} belongs to another base model than the one that is served.")
        return record

    def verified(self, path: str) -> Path:
        if not is_sound(self._place(path)):
            raise InputError(f"{path} is damaged: a checksum does not match. Restore it from a copy, or use another.")
        return self._place(path)

    def new_file(self) -> Path:
        return self._scratch / uuid.uuid4().hex

    def snapshot(self, path: str) -> Snapshot:
        """It outlives the checkpoint, should that expire or be deleted."""
        record, source, file = self.describe(path), self.verified(path) / WEIGHTS_FILE, self.new_file()
        try:
            os.link(source, file)
        except FileNotFoundError:
            raise InputError(f"{path} has lost its weights. Restore it from a copy, or use another.") from None
        except OSError:
            shutil.copyfile(source, file)
        return Snapshot(record["version"], record["rank"], file)

    def delete(self, path: str) -> None:
        durable.remove_folder(self._place(path))

    def expire(self) -> None:
        for file in self.folder.glob(f"*_train_*/*weights/*/{_RECORD}"):
            if (record := _read_record(file)) and not _is_newer(record) and _expired(record):
                durable.remove_folder(file.parent)


def _read_record(file: Path) -> dict[str, Any] | None:
    try:
        record = durable.read_json(file)
    except (OSError, durable.Damaged):
        return None
    if not isinstance(record, dict):
        return None
    return record if _is_newer(record) or record.keys() >= {"base", "rank", "version", "expires"} else None


def _is_newer(record: dict[str, Any]) -> bool:
    return record.get("format", 1) not in range(1, FORMAT + 1)


def _expired(record: dict[str, Any]) -> bool:
    return record["expires"] is not None and record["expires"] < time.time()


def _remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()
