"""The checksums that solorl leaves beside the weights that it writes."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from solorl import durable

NAME = "checksums"


def write(folder: Path, files: Iterable[Path]) -> None:
    digests = {file.relative_to(folder).as_posix(): durable.file_digest(file) for file in sorted(files)}
    durable.write_sealed(folder / NAME, digests)


def read(folder: Path) -> dict[str, str]:
    """By file name. Nothing for a folder that has none, or has another program's file of that name."""
    with suppress(OSError), (folder / NAME).open("rb") as file:
        if file.read(10) == b'{"sha256":':
            return durable.read_sealed(folder / NAME)
    return {}


def first_damaged(folder: Path, digest: Callable[[Path], str] = durable.file_digest) -> Path | None:
    """A file that is gone or is not as it was written. Without checksums, only weights of the wrong size show."""
    try:
        listed = read(folder)
    except durable.Damaged:
        return folder / NAME
    if not listed:
        return next((file for file in sorted(folder.glob("*.safetensors")) if not _is_whole(file)), None)
    files = {folder / name: wanted for name, wanted in listed.items()}
    return next((file for file, wanted in files.items() if not file.is_file() or digest(file) != wanted), None)


def _is_whole(file: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    with suppress(SafetensorError, OSError), safe_open(file, "numpy"):
        return True
    return False
