"""Checkpoints: a learner's weights and optimizer state at a step, with a checksum of each file."""

import logging
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from solorl import durable
from solorl.models import checksums
from solorl.store import layout

logger = logging.getLogger(__name__)


def write_checkpoint(folder: Path, save: Callable[[Path], None]) -> None:
    with durable.write_folder(folder) as partial:
        save(partial)
        checksums.write(partial, filter(Path.is_file, partial.rglob("*")))


def is_sound(folder: Path) -> bool:
    try:
        listed = durable.read_sealed(folder / checksums.NAME)
        return all(durable.file_digest(folder / name) == digest for name, digest in listed.items())
    except (durable.Damaged, OSError):
        return False


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / layout.CHECKPOINTS
        self.kept = 2
        self.until: float = math.inf
        """The last step that is seen."""

    def path(self, step: int) -> Path:
        return self.folder / f"{step:06d}"

    def steps(self) -> list[int]:
        """Newest first."""
        names = [path.name for path in self.folder.glob("*")]
        return sorted((int(name) for name in names if name.isdecimal() and int(name) <= self.until), reverse=True)

    def sound(self) -> Iterator[int]:
        for step in self.steps():
            if is_sound(self.path(step)):
                yield step
            else:
                logger.warning("%s is damaged; going back to the state before it.", self.path(step))

    def save(self, step: int, save: Callable[[Path], None]) -> None:
        self.prune()
        write_checkpoint(self.path(step), save)
        self.prune()

    def prune(self) -> None:
        """Remove all but the newest that are kept, and whatever a kill left half written or half removed."""
        for leftover in self.folder.glob(f"*{durable.PARTIAL}"):
            shutil.rmtree(leftover)
        for old in self.steps()[self.kept :]:
            durable.remove_folder(self.path(old))
