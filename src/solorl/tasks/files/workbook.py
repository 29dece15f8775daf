"""Reads xlsx workbooks."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

import openpyxl

from solorl.errors import InputError
from solorl.tasks.files.grid import data_rows, find_header
from solorl.tasks.files.names import fold
from solorl.tasks.files.numbers import ShownNumber, number_text
from solorl.tasks.files.reading import HEAD_ROWS, MAX_ROW, TOO_LONG, Reading, Row, Table, listed, quoted
from solorl.tasks.files.text import SAMPLE, open_bytes
from solorl.terminal import one_line

MAX_SHARED_TEXT, MAX_OTHER_PART = 1 << 30, 1 << 26
"""Bytes in the parts that are unpacked whole."""
MAX_SHEET_ROWS = 1 << 20
"""As in Excel."""
_READ_WHOLE = re.compile(r"(?:styles|workbook|theme\d*|core|custom|types\])\.xml$|\.rels$")
_ROW_END = re.compile(rb"[/:](?:row|si)>|row [^<>]*/>")


def workbook_tables(path: Path, origin: str, reading: Reading) -> Iterator[Table]:
    """The one worksheet with problems, valid until the iterator is advanced."""
    with open_bytes(path) as file:
        archive = ZipFile(file)
        if not any(name.endswith("workbook.xml") for name in archive.namelist()):
            raise InputError(
                f"{origin} is a zip archive and not an xlsx workbook. Unpack it, or save it as xlsx or CSV."
            )
        for part in archive.infolist():
            _check_size(archive, part, origin)
        with _quietly():
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            sheet, header = _choose_sheet(book.worksheets, origin, reading)
            if len(book.worksheets) > 1:
                origin = f"{origin}, sheet {one_line(sheet.title)}"
            grid = partial(_grid, sheet, origin, len(header[1]) if header else 1)
            yield Table(origin, lambda: data_rows(grid(), header, origin, reading, ragged=True), cells=True)


def _check_size(archive: ZipFile, part: ZipInfo, origin: str) -> None:
    """openpyxl holds a whole row, or a whole shared text, before it hands it over."""
    name = part.filename.lower()
    shared = "sharedstrings" in name
    limit = MAX_SHARED_TEXT if shared else MAX_OTHER_PART if _READ_WHOLE.search(name) else part.file_size
    if part.file_size > limit:
        raise InputError(
            f"{origin}: {quoted(part.filename)} unpacks past the limit of {limit >> 20:,} MiB. Save it as CSV."
        )
    if part.file_size > MAX_ROW and (shared or "worksheets/" in name):
        with archive.open(part) as content:
            unbroken = 0
            while block := content.read(SAMPLE):
                unbroken = 0 if _ROW_END.search(block) else unbroken + len(block)
                if unbroken > MAX_ROW:
                    raise InputError(f"{origin}: {TOO_LONG}. Shorten it, or save the other rows as CSV.")


@contextmanager
def _quietly() -> Iterator[None]:
    """openpyxl warns of each feature that it would lose on saving, and nothing is saved here."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")
        yield


def _choose_sheet(sheets: list[Any], origin: str, reading: Reading) -> tuple[Any, Row | None]:
    titles = listed(sheet.title for sheet in sheets)
    if named := reading.options.sheet:
        sheets = [sheet for sheet in sheets if fold(sheet.title) == fold(named)]
        if not sheets:
            raise InputError(f"{origin} has no sheet {quoted(named)}. Set task.sheet to one of {titles}.")
    sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    found = {sheet: find_header(islice(_grid(sheet, origin), HEAD_ROWS), reading) for sheet in sheets}
    best = max(found, key=lambda sheet: found[sheet][0])
    rivals = [sheet for sheet in sheets if found[sheet][0][0] == found[best][0][0] >= 2]
    if len(rivals) > 1:
        best = next((sheet for sheet in rivals if fold(sheet.title) == fold(reading.split)), None)
        if best is None:
            titles = listed(sheet.title for sheet in rivals)
            raise InputError(f"{origin} has problems in the sheets {titles}. Choose one with task.sheet.")
        reading.note(origin, f"of several sheets with problems, {quoted(best.title)} is read; task.sheet chooses")
    return best, found[best][1]


def _grid(sheet: Any, origin: str, width: int | None = None) -> Iterator[Row]:
    """Without `width`, one formatted cell far to the right makes its row cost thousands."""
    sheet.reset_dimensions()  # Some programs record a wrong size, and rows beyond it would be lost.
    rows = enumerate(sheet.iter_rows(max_col=width), 1)
    while True:
        with _quietly():
            batch = [(number, [_value(cell) for cell in cells]) for number, cells in islice(rows, HEAD_ROWS)]
        if not batch:
            return
        if batch[-1][0] > MAX_SHEET_ROWS:
            raise InputError(f"{origin} has more than the limit of {MAX_SHEET_ROWS:,} rows. Save it as CSV.")
        yield from (row for row in batch if row[1])


def _value(cell: Any) -> Any:
    """A cell's value. Where its format shows that 033, 50% or 1/3 was typed, that text."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").strip()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    if isinstance(value, float):
        value = float(f"{value:.15g}")  # A spreadsheet works to 15 digits, and shows 0.1 + 0.2 as 0.3.
    shape = cell.number_format
    if shape == "General":
        return value
    if re.fullmatch("00+", shape) and value == int(value):
        return f"{int(value):0{len(shape)}d}"
    if re.fullmatch(r"[0#.,\\ ]+%", shape):
        return ShownNumber(number_text(f"{value * 100:.15g}") + "%")
    if "?/" in shape and abs((fraction := Fraction(value).limit_denominator(9999)) - value) < 1e-12:
        return str(fraction)
    return value
