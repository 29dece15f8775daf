"""The exported weights of a run's last steps, from which a sampler that lags has yet to sample."""

import shutil
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path

from solorl import durable
from solorl.store.checkpoints import is_sound, write_checkpoint


class Versions:
    def __init__(self, run: Path) -> None:
        self.folder = run / "versions"

    def path(self, step: int) -> Path:
        return self.folder / f"{step:06d}"

    def save(self, step: int, export: Callable[[Path], None]) -> None:
        write_checkpoint(self.path(step), export)

    def copy(self, step: int, folder: Path) -> None:
        if not is_sound(self.path(step)):
            raise durable.Damaged(f"{self.path(step)} is missing or damaged. Restore it from a copy.")
        shutil.copytree(self.path(step), folder, dirs_exist_ok=True)

    def keep_only(self, steps: Container[int]) -> None:
        for path in [*self.folder.glob("*/")]:
            if not (path.name.isdecimal() and int(path.name) in steps):
                shutil.rmtree(path)
        with suppress(OSError):
            self.folder.rmdir()
