"""Folders as pieces that pass through Ray, so that the driver and the workers need no shared disk."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from solorl.errors import BackendError

PIECE_BYTES = 32 << 20


class Piece(NamedTuple):
    name: str
    start: int

    def read(self, folder: Path) -> bytes:
        with (folder / self.name).open("rb") as file:
            file.seek(self.start)
            return file.read(PIECE_BYTES)

    def write(self, folder: Path, data: bytes) -> None:
        """A file's pieces must come in order."""
        (folder / self.name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / self.name).open("ab" if self.start else "wb") as file:
            file.write(data)


class Span(NamedTuple):
    """Bytes of a file that several workers share between them."""

    name: str
    start: int
    size: int

    def read(self, folder: Path) -> bytes:
        with (folder / self.name).open("rb") as file:
            if file.seek(0, os.SEEK_END) < self.start + self.size:
                raise BackendError(f"{folder / self.name} is cut short. Restore it from a copy.")
            file.seek(self.start)
            return file.read(self.size)

    def write(self, folder: Path, data: bytes) -> None:
        """In any order."""
        with os.fdopen(os.open(folder / self.name, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(self.start)
            file.write(data)


def header(file: Path) -> bytes:
    """All of a safetensors file that comes before its tensors."""
    size = int.from_bytes(Span(file.name, 0, 8).read(file.parent), "little")
    return Span(file.name, 0, 8 + size).read(file.parent)


def pieces(folder: Path, paths: Iterable[Path]) -> list[Piece]:
    return [
        Piece(path.relative_to(folder).as_posix(), start)
        for path in sorted(paths)
        if path.is_file()
        for start in range(0, path.stat().st_size or 1, PIECE_BYTES)
    ]
