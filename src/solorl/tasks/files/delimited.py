"""Reads CSV and TSV files."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path

from solorl.tasks.files.grid import data_rows, find_header
from solorl.tasks.files.reading import HEAD_ROWS, MAX_ROW, TOO_LONG, BadRow, Reading, Row, Table
from solorl.tasks.files.text import lines, open_text

_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s', re.IGNORECASE)
_FENCE = re.compile(r"```\w*")
_GUARDED = re.compile(r'="([^"]*)"')
"""How exports keep a spreadsheet from turning 033 into 33."""


def delimited_table(path: Path, origin: str, encoding: str, sample: str, reading: Reading) -> Table:
    # The limit belongs to the process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    hint = _EXCEL_HINT.match(sample)
    given = reading.options.delimiter or (hint[1] if hint and hint[1] not in '"\r' else None)
    usual = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    found = {
        mark: find_header(islice(_records(io.StringIO(sample, newline=""), mark), HEAD_ROWS), reading)
        for mark in given or usual
    }
    delimiter = max(found, key=lambda mark: found[mark][0])

    def rows() -> Iterator[Row]:
        with open_text(path, encoding) as file:
            grid = _records(lines(file, origin), delimiter)
            yield from data_rows(grid, found[delimiter][1], origin, reading, ragged=False)

    return Table(origin, rows, cells=True, delimiter=delimiter)


def _records(source: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Each record's cells, numbered as a spreadsheet numbers its rows."""
    source = iter(source)
    taken: list[str] = []
    returned: deque[str] = deque()

    def feed() -> Iterator[str]:
        while line := returned.popleft() if returned else next(source, ""):
            taken.append(line)
            yield line

    def reader() -> Iterator[list[str]]:
        return csv.reader(feed(), delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True)

    records = reader()
    for number in count(1):
        taken.clear()
        try:
            cells = next(records)
        except StopIteration:
            return
        except csv.Error as error:
            # A stray quote swallows the lines after it. They are read again, so that it costs one row.
            returned.extendleft(reversed(taken[1:]))
            records = reader()
            if delimiter != "\t" or "field limit" in str(error):
                yield number, _fault(error)
                continue
            cells = taken[0].split("\t")  # Many programs write tabs with no quoting at all.
        cells = [cell.strip() for cell in cells]
        if '="' in taken[0]:
            cells = [guarded[1] if (guarded := _GUARDED.fullmatch(cell)) else cell for cell in cells]
        if cells and not (len(cells) == 1 and (_FENCE.fullmatch(cells[0]) or cells[0] == "\x1a")):
            yield number, cells


def _fault(error: csv.Error) -> BadRow:
    if "field limit" in str(error):
        return BadRow(f"{TOO_LONG}, or opens a quote and never closes it")
    return BadRow(
        "a cell opens with a quote and does not end with one",
        'Put the whole cell in quotes and double those in it ("")',
    )
