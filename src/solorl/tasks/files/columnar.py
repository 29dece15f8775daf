"""Reads the needed columns of Parquet and Arrow data, a batch at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from solorl.tasks.files.layout import needed_columns
from solorl.tasks.files.reading import Reading, Row, Table
from solorl.tasks.files.text import SAMPLE, open_bytes

BATCH = 256


def parquet_table(path: Path, origin: str, reading: Reading) -> Table:
    def rows() -> Iterator[Row]:
        with open_bytes(path) as file:
            parquet = pq.ParquetFile(file, buffer_size=SAMPLE, pre_buffer=False)
            names = needed_columns(parquet.schema_arrow.names, origin, reading)
            yield from batch_rows(parquet.iter_batches(BATCH, columns=names, use_threads=False), origin, reading)

    return Table(origin, rows)


def arrow_table(path: Path, origin: str, reading: Reading, *, stream: bool) -> Table:
    def rows() -> Iterator[Row]:
        with open_bytes(path) as file:
            if stream:
                yield from batch_rows(pa.ipc.open_stream(file), origin, reading)
            else:
                reader = pa.ipc.open_file(file)
                yield from batch_rows(map(reader.get_batch, range(reader.num_record_batches)), origin, reading)

    return Table(origin, rows)


def batch_rows(batches: Iterable[pa.RecordBatch], origin: str, reading: Reading) -> Iterator[Row]:
    number = 0
    for batch in batches:
        names = needed_columns(batch.schema.names, origin, reading)
        for start in range(0, len(batch), BATCH):
            for values in zip(*(_values(batch[name].slice(start, BATCH)) for name in names), strict=True):
                number += 1
                yield number, dict(zip(names, values, strict=True))


def _values(column: pa.Array) -> list[object]:
    if pa.types.is_float32(column.type):  # By way of text 0.1 stays 0.1, and does not become 0.10000000149.
        column = column.cast(pa.string()).cast(pa.float64())
    return column.to_pylist(maps_as_pydicts="lossy") if pa.types.is_map(column.type) else column.to_pylist()
