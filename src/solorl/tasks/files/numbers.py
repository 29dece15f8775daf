"""Numeric answers as programs, spreadsheets and people of different countries write them."""

import re
import unicodedata
from decimal import Decimal, InvalidOperation
from functools import cached_property
from typing import Self

from solorl.decimals import parse_number
from solorl.errors import InputError
from solorl.tasks.files.reading import Reading, Table, quoted

MAX_NUMBER = 60
"""Characters. A longer cell is not looked at as a number."""
_GAP = "[ \xa0\u202f\u2009'\u2019]"
_AMOUNT = re.compile(rf"([-+]?(?:[$€£] ?)?-?)(\d(?:[\d.,]|{_GAP}(?=\d))*(?<=\d))([eE][-+]\d+|\s?[%€$£]|\s[^\W\d]+\.?)?")
_WITH_COMMA = re.compile(rf"(?:\d+|[1-9]\d{{0,2}}(?:(?:\.|{_GAP})\d{{3}})+)(?:,\d+)?")
_WITH_POINT = re.compile(rf"(?:\d+|[1-9]\d{{0,2}}(?:(?:,|{_GAP})\d{{3}})+)(?:\.\d+)?")
_PADDED_EXPONENT = re.compile(r"-?\d(?:\.\d+)?[eE][-+]0\d")
_TYPED = {0x2212: "-", 0x2013: "-"} | {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFF0B, 0xFF1A)}
_SUSPECT = {
    re.compile(r"\([\d.]+\)|\(\d+,\d{3}\.\d+\)|[\d.,]+-"): "may be a negative number as accountants write it",
    re.compile(r"\d{1,2}-(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"): "may be a spreadsheet's date for a/b",
    re.compile(r"-?\d(?:\.\d{1,5})?E\+\d\d"): "may have lost digits when a spreadsheet saved it",
}
_CHOOSE = 'Set task.decimal = "," if 2,5 is two and a half in this file, or task.decimal = "." if it is not'


class JsonFloat(float):
    """A JSON number that remembers its digits, of which a float keeps only about 16."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class ShownNumber(str):
    """Text made from a stored number, whose decimal point is therefore not in doubt."""


def number_text(digits: str) -> str:
    """One spelling for a stored number, whichever program wrote it: 18.0 and 1.8e1 give 18."""
    try:
        number = Decimal(digits)
    except InvalidOperation:
        return digits
    if not number.is_finite() or abs(number.adjusted()) > 30:
        return digits
    text = f"{number:f}" if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


class NumberStyle:
    """Reads the numbers in the answer column of one table. The whole column decides what a comma means."""

    def __init__(self, table: Table, column: str, reading: Reading) -> None:
        self._table, self._column, self._reading = table, column, reading

    def plain(self, cell: str, row: int) -> str:
        """`cell` with a decimal point and ordinary digits if it is a number, and otherwise unchanged."""
        if (cell.isascii() and cell.isdigit()) or isinstance(cell, ShownNumber):
            return cell
        amount = _AMOUNT.fullmatch(cell.strip().translate(_TYPED))
        if not amount:
            self._doubt(cell, row)
            return cell
        sign, digits, unit = amount.groups("")
        if _WITH_COMMA.fullmatch(digits) and ("," in digits or "." in digits) and self._decimal_comma:
            number = parse_number(re.sub(_GAP, ".", digits), decimal_comma=True)
            digits = digits if number is None else f"{number:f}"
        elif _WITH_POINT.fullmatch(digits):
            # An ordinary space may part two numbers, as in "12 345".
            digits = re.sub("[\xa0\u202f\u2009'\u2019]", "", digits)
        text = sign + digits + unit
        self._doubt(text, row)
        return number_text(text) if _PADDED_EXPONENT.fullmatch(text) else text

    def _doubt(self, cell: str, row: int) -> None:
        for pattern, doubt in _SUSPECT.items():
            if pattern.fullmatch(cell) and not _PADDED_EXPONENT.fullmatch(cell):
                self._reading.note(f"{self._table.origin}, row {row}", f"the answer {doubt}, and is used as written")

    @cached_property
    def _decimal_comma(self) -> bool:
        if self._reading.options.decimal:
            return self._reading.options.decimal == ","
        first = self._first_of_each_kind()
        origin, delimiter = self._table.origin, self._table.delimiter
        # Spreadsheets save with semicolons exactly where the comma is the decimal mark.
        semicolons, all_numbers = delimiter == ";", "other" not in first

        def ambiguous(kind: str, meanings: str) -> InputError:
            row, cell = first[kind]
            return InputError(f"{origin}, row {row}: the answer {quoted(cell)} may be {meanings}. {_CHOOSE}.")

        def note(kind: str, doubt: str) -> None:
            self._reading.note(f"{origin}, row {first[kind][0]}", f"answers such as {quoted(first[kind][1])} {doubt}")

        if "comma" in first and "point" not in first and (semicolons or (all_numbers and delimiter != ",")):
            note("comma", 'are read with a decimal comma; task.decimal = "." keeps them as written')
            return True
        if "comma" in first and all_numbers and (semicolons or "point" not in first):
            raise ambiguous("comma", "a number with a decimal comma, or a list")
        if "comma" in first:
            note("comma", 'are kept as written; if their commas are decimal commas, set task.decimal = ","')
        elif semicolons and "point" not in first:
            if "1,200" in first:
                raise ambiguous("1,200", "a number with a decimal comma, or with a thousands comma")
            note("1.200", 'are read with a decimal point; if it parts thousands, set task.decimal = ","')
        return False

    def _first_of_each_kind(self) -> dict[str, tuple[int, str]]:
        first: dict[str, tuple[int, str]] = {}
        with self._reading.looking_ahead():
            for number, row in self._table.rows():
                cell = row.get(self._column) if isinstance(row, dict) else None
                if type(cell) is str and cell and not cell.isdigit():
                    first.setdefault(_kind(cell), (number, cell))
        return first


def _kind(cell: str) -> str:
    """Which decimal mark `cell` must have, or the pattern of one that could have either."""
    amount = _AMOUNT.fullmatch(cell.strip().translate(_TYPED)) if len(cell) <= MAX_NUMBER else None
    digits = amount[2] if amount else ""
    comma, point = _WITH_COMMA.fullmatch(digits), _WITH_POINT.fullmatch(digits)
    if comma and point:
        return "1,200" if "," in digits else "1.200" if "." in digits else "whole"
    return "comma" if comma else "point" if point else "other"
