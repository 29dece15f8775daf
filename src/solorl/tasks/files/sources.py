"""Picks the reader for a source: by its type, or by a file's first bytes."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from solorl.errors import InputError, SolorlError
from solorl.tasks.files.delimited import delimited_table
from solorl.tasks.files.hub import HUB_NAME, dataset_table, hub_table
from solorl.tasks.files.json_rows import json_table, looks_like_json
from solorl.tasks.files.layout import needed_columns
from solorl.tasks.files.paths import DATA_FILE, data_files
from solorl.tasks.files.reading import MAX_ROW, Reading, Row, Table, listed, quoted
from solorl.tasks.files.text import SAMPLE, file_encoding, open_bytes, open_text
from solorl.terminal import one_line

_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "is an old xls workbook, or has a password. Save it as xlsx or CSV",
    b"\x89PNG": "is an image and not a text file. Save the data as JSON Lines, CSV, Parquet or xlsx",
    b"version https://git-lfs": "is a Git LFS pointer and not the data. Run git lfs pull",
    b"%PDF": "is a PDF file. Save the data as JSON Lines, CSV, Parquet or xlsx",
    b"\x80\x04": "is a pickle, which could run code. Save the data as JSON Lines or Parquet",
    b"\x80\x05": "is a pickle, which could run code. Save the data as JSON Lines or Parquet",
}


@contextmanager
def blamed_on(origin: str) -> Iterator[None]:
    """Name the file in whatever a library raises on meeting a damaged one."""
    try:
        yield
    except SolorlError:
        raise
    except MemoryError:
        raise InputError(
            f"{origin} unpacks to more than the memory holds, and may be damaged. Export it again in parts."
        ) from None
    except OSError as error:
        if error.errno:
            raise InputError(f"{one_line(str(error.filename or origin))} cannot be read: {error.strerror}.") from error
        raise _damaged(origin, error) from error
    except UnicodeError as error:
        raise InputError(f"{origin} cannot be decoded ({error}). Save it as UTF-8, or set task.encoding.") from error
    except Exception as error:
        raise _damaged(origin, error) from error


def _damaged(origin: str, error: Exception) -> InputError:
    detail = f"{type(error).__name__}: {one_line(str(error)[:200])}"
    return InputError(f"{origin} cannot be read, and may be damaged or cut off ({detail}). Copy or export it again.")


def tables(source: Any, reading: Reading, label: str = "") -> Iterator[Table]:
    """The tables of `source` in order. `label` tells apart the objects in a list of sources."""
    library = type(source).__module__.partition(".")[0]
    if isinstance(source, str | os.PathLike):
        yield from _named_tables(source, reading)
    elif has_splits(source):
        if not (split := split_named(source, reading.split) or (len(source) == 1 and next(iter(source)))):
            raise InputError(f"The data set has no split {quoted(reading.split)}. Pass one of {listed(source)}.")
        if split != reading.split:
            reading.note(
                f"the data set{label}", f"there is no split {quoted(reading.split)}, so {quoted(split)} is read"
            )
        yield from tables(source[split], reading, label)
    elif library == "datasets":
        yield dataset_table(source, f"the data set{label}", reading)
    elif library == "pyarrow" and hasattr(source, "to_batches"):
        from solorl.tasks.files.columnar import batch_rows

        origin = f"the table{label}"
        yield Table(origin, lambda: batch_rows(source.to_batches(), origin, reading), selective=True)
    elif hasattr(source, "iter_rows") and hasattr(source, "to_arrow"):  # Polars.
        yield from tables(source.to_arrow(), reading, label)
    elif hasattr(source, "iloc") and hasattr(source, "columns"):  # pandas, whose rows would widen integers to floats.
        names = [str(name) for name in source.columns]
        arrays = [column.array for _, column in source.items()]
        yield _from_columns(f"the data frame{label}", names, arrays, reading)
    elif isinstance(source, Mapping) and _are_columns(list(source.values())):
        yield _from_columns(f"the dict{label}", [str(name) for name in source], list(source.values()), reading)
    elif isinstance(source, list | tuple) and source and all(map(_is_source, source)):
        for number, item in enumerate(source, 1):
            yield from tables(item, reading, f"{label} {number}")
    elif isinstance(source, Iterable) and not isinstance(source, bytes | Mapping):
        yield Table(f"the list{label}", lambda: enumerate(source, 1))
    else:
        raise InputError(
            f"Problems cannot be read from this {type(source).__name__}. Pass a path, a list of dicts, a data frame or "
            "a datasets.Dataset."
        )


def has_splits(source: Any) -> bool:
    """Whether it is a `DatasetDict`, or the plain dict that a recipe makes of one."""
    parts = source.values() if isinstance(source, Mapping) else ()
    return bool(parts) and all(type(part).__module__.startswith("datasets.") for part in parts)


def split_named(splits: Mapping[str, Any], wanted: str) -> str | None:
    names = ("test", "validation", "valid", "val", "dev", "eval") if wanted == "test" else (wanted,)
    return next((name for name in names if name in splits), None)


def _is_source(item: Any) -> bool:
    if isinstance(item, Mapping):
        return has_splits(item)
    return isinstance(item, os.PathLike | Iterable) or hasattr(item, "to_batches")


def _are_columns(values: list[Any]) -> bool:
    return all(isinstance(value, list | tuple) for value in values) and len(set(map(len, values))) == 1


def _from_columns(origin: str, names: list[str], columns: list[Any], reading: Reading) -> Table:
    def rows() -> Iterator[Row]:
        needed, counts = needed_columns(names, origin, reading), Counter(names)
        if twice := [name for name in needed if counts[name] > 1]:
            raise InputError(f"{origin} has several columns named {quoted(twice[0])}. Rename all but one.")
        by_name = dict(zip(names, columns, strict=True))
        for number, row in enumerate(zip(*map(by_name.__getitem__, needed), strict=True), 1):
            yield number, dict(zip(needed, row, strict=True))

    return Table(origin, rows, selective=True)


def is_hub_name(source: str) -> bool:
    """Whether `source` is hf://..., or an owner/name that cannot be meant as a path."""
    if source.startswith("hf://"):
        return True
    return bool(HUB_NAME.fullmatch(source)) and not DATA_FILE.search(source) and not Path(source).parent.exists()


def _named_tables(source: str | os.PathLike[str], reading: Reading) -> Iterator[Table]:
    name = os.fspath(source)
    if not name.strip():
        raise InputError("The path of the problems is empty. Name a file, a folder or a glob.")
    with blamed_on(one_line(name)):
        if isinstance(source, str) and is_hub_name(source):
            yield hub_table(source, reading)
            return
        if re.match(r"\w{2,}://", name):
            raise InputError(f"{one_line(name)} is an address. Download the file, or write hf://owner/name.")
        paths = data_files(Path(name).expanduser(), reading)
    for path in paths:
        with blamed_on(origin := one_line(str(path))):
            yield from _file_tables(path, origin, reading)


def _file_tables(path: Path, origin: str, reading: Reading) -> Iterator[Table]:
    with open_bytes(path) as file:
        magic = file.read(512)
    for start, reason in _UNREADABLE.items():
        if magic.startswith(start):
            raise InputError(f"{origin} {reason}.")
    if magic[257:262] == b"ustar" and b"\0" in magic[:100]:
        raise InputError(f"{origin} is a tar archive. Unpack it and name the folder.")
    if magic.startswith(b"PK\3\4"):
        from solorl.tasks.files.workbook import workbook_tables

        yield from workbook_tables(path, origin, reading)
    elif magic.startswith(b"PAR1"):
        from solorl.tasks.files.columnar import parquet_table

        yield parquet_table(path, origin, reading)
    elif magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        from solorl.tasks.files.columnar import arrow_table

        yield arrow_table(path, origin, reading, stream=not magic.startswith(b"ARROW1"))
    else:
        encoding = file_encoding(path, origin, reading)
        with open_text(path, encoding) as text:
            sample = text.read(SAMPLE) + text.readline(MAX_ROW)  # A header is never cut.
        if re.match(r"\s*<(!doctype|html|\?xml)", sample, re.IGNORECASE):
            raise InputError(f"{origin} is a web page or XML, as a failed download leaves. Fetch or export it again.")
        is_json = looks_like_json(sample) or re.search(r"\.(nd)?jsonl?(\.\w{2,3})?$", path.name, re.IGNORECASE)
        yield (json_table if is_json else delimited_table)(path, origin, encoding, sample, reading)
