"""Folders as pieces that pass through Ray, so that the driver and the workers need no shared disk."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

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


def pieces(folder: Path, paths: Iterable[Path]) -> list[Piece]:
    return [
        Piece(path.relative_to(folder).as_posix(), start)
        for path in sorted(paths)
        if path.is_file()
        for start in range(0, path.stat().st_size or 1, PIECE_BYTES)
    ]
