"""Reads the needed columns of Parquet and Arrow data, a batch at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from solorl.errors import InputError
from solorl.tasks.files.layout import needed_columns
from solorl.tasks.files.reading import MAX_ROW, Reading, Row, Table, quoted
from solorl.tasks.files.text import SAMPLE, open_bytes

BATCH = 256
MAX_SWELLING = 1000
_LARGE = 1 << 28
"""Bytes that are unpacked at once without a second thought."""


def parquet_table(path: Path, origin: str, reading: Reading) -> Table:
    def rows() -> Iterator[Row]:
        with open_bytes(path) as file:
            parquet = pq.ParquetFile(file, buffer_size=SAMPLE, pre_buffer=False)
            names = needed_columns(parquet.schema_arrow.names, origin, reading)
            size = _batch_size(parquet.metadata, set(names), origin)
            yield from batch_rows(parquet.iter_batches(size, columns=names, use_threads=False), origin, reading)

    return Table(origin, rows, selective=True)


def _batch_size(metadata: pq.FileMetaData, names: set[str], origin: str) -> int:
    """A value that is stored once may stand in every row of a batch, so a larger column gets smaller batches."""
    size = BATCH
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            name, unpacked = column.path_in_schema, column.total_uncompressed_size
            if name not in names and name.partition(".")[0] not in names:
                continue
            swelling = unpacked / max(column.total_compressed_size, 1)
            if unpacked > _LARGE and (swelling > MAX_SWELLING or unpacked > 4 * MAX_ROW * group.num_rows):
                raise InputError(
                    f"{origin}: the column {quoted(name)} unpacks to {unpacked >> 20:,} MiB, past the limit of "
                    f"{MAX_ROW:,} characters a row or of {MAX_SWELLING:,} times its stored size. Shorten its values."
                )
            size = min(size, max(_LARGE // max(unpacked, 1), 1 if swelling > 50 else 16))
    return size


def arrow_table(path: Path, origin: str, reading: Reading, *, stream: bool) -> Table:
    def batches() -> Iterator[pa.RecordBatch]:
        with open_bytes(path) as file:
            reader = pa.ipc.open_stream(file) if stream else pa.ipc.open_file(file)
            for batch in reader if stream else map(reader.get_batch, range(reader.num_record_batches)):
                batch.validate(full=True)  # Arrow trusts a file's offsets, and would read beyond its memory.
                yield batch

    return Table(origin, lambda: batch_rows(batches(), origin, reading), selective=True)


def batch_rows(batches: Iterable[pa.RecordBatch], origin: str, reading: Reading) -> Iterator[Row]:
    number, names = 0, None
    for batch in batches:
        names = names or needed_columns(batch.schema.names, origin, reading)
        # The rows of a dictionary column share their text, and Python's strings would not.
        step = 1 if any(_is_large_dictionary(batch[name]) for name in names) else BATCH
        for start in range(0, len(batch), step):
            for values in zip(*(_values(batch[name].slice(start, step)) for name in names), strict=True):
                number += 1
                yield number, dict(zip(names, values, strict=True))


def _is_large_dictionary(column: pa.Array) -> bool:
    return pa.types.is_dictionary(column.type) and column.nbytes > SAMPLE


def _values(column: pa.Array) -> list[object]:
    if pa.types.is_float32(column.type):  # By way of text 0.1 stays 0.1, and does not become 0.10000000149.
        column = column.cast(pa.string()).cast(pa.float64())
    return column.to_pylist(maps_as_pydicts="lossy") if pa.types.is_map(column.type) else column.to_pylist()
