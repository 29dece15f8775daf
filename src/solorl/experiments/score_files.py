"""The rows of a score file, through the readers that problems use: ids play the part of prompts, values of answers."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from functools import lru_cache
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

from solorl.decimals import parse_number
from solorl.errors import InputError
from solorl.store import layout
from solorl.tasks.files.names import Names
from solorl.tasks.files.numbers import number_text
from solorl.tasks.files.options import FileOptions
from solorl.tasks.files.reading import BadRow, Reading, listed, quoted
from solorl.tasks.files.sources import blamed_on, tables

COLUMNS = ("item_id", "value", "evaluator_id")
_RENAME = "Name the columns item_id and value"
_TRUTH = {
    "true": 1.0,
    "wahr": 1.0,
    "vrai": 1.0,
    "verdadero": 1.0,
    "false": 0.0,
    "falsch": 0.0,
    "faux": 0.0,
    "falso": 0.0,
}
"""Spreadsheets save booleans in their own language."""
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)? ?%?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3} ?%?")


class ScoreRow(NamedTuple):
    where: str
    item: str
    value: float
    evaluator: str
    ungraded: bool


def score_rows(path: Path) -> tuple[list[ScoreRow], list[str]]:
    """Every row, and notes on what was guessed or left out."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a score file, such as {path / layout.EVALUATION}.")
    if not path.is_file():
        raise InputError(f"There is no file {path}. Name a saved JSONL or CSV file of scores.")
    reading = Reading(FileOptions(prompt_column="item_id", answer_column="value"), "test", True, COLUMNS)
    try:
        rows = list(_cells(path, reading))
    except InputError as error:
        raise InputError(_without_recipe_keys(str(error))) from None
    notes = [_without_recipe_keys(note) for note in reading.notes()]
    if reading.skipped:
        cut_off = next((note for note in notes if "cut off" in note), notes[-1])
        raise InputError(f"{cut_off} A verdict needs every row: write the file again.")
    texts = [_tidy(value) for _, _, value, *_ in rows if isinstance(value, str) and "," in value]
    decimal_comma = any(_NUMBER.fullmatch(text) and not _THOUSANDS.fullmatch(text) for text in texts)
    return [
        ScoreRow(where, item, _number(value, decimal_comma, f"{where}: item {quoted(item)}"), evaluator, ungraded)
        for where, item, value, evaluator, ungraded in rows
    ], notes


def _cells(path: Path, reading: Reading) -> Iterator[tuple[str, str, Any, str, bool]]:
    for table in tables(path, reading):
        with blamed_on(table.origin):
            for number, row in table.rows():
                where = f"{table.origin}, row {number}"
                if isinstance(row, BadRow):
                    raise InputError(f"{where}: {row}. {row.remedy}.")
                if not isinstance(row, Mapping):
                    raise InputError(f"{where}: the row is not an object. Give each row an item_id and a value.")
                id_key, value_key, evaluator_key = _keys(tuple(row))
                item = _name(row.get(id_key))
                if id_key is None or value_key is None:
                    subject = f"item {quoted(item)} has no 'value'" if id_key else "there is no 'item_id'"
                    raise InputError(f"{where}: {subject} among the columns {listed(row)}. {_RENAME}.")
                if not item:
                    raise InputError(f"{where}: the item_id is empty. Fill it in.")
                yield where, item, row[value_key], _name(row.get(evaluator_key)), row.get("ungraded") is True


@lru_cache(maxsize=64)
def _keys(names: tuple[str, ...]) -> list[str | None]:
    """How a row with these names spells each of `COLUMNS`."""
    return list(map(Names(names).first, COLUMNS))


def _name(cell: Any) -> str:
    """An id as text, the same whichever format stored it."""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else number_text(getattr(cell, "text", repr(cell)))
    text = "" if cell is None else unicodedata.normalize("NFC", str(cell)).strip()
    return whole[1] if (whole := re.fullmatch(r"(\d+)\.0+", text)) else text


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip().lower()


def _number(cell: Any, decimal_comma: bool, subject: str) -> float:
    text = _tidy(str(cell))
    if cell is None or not text:
        raise InputError(f"{subject} has no value. Score it, or remove it from every file.")
    if text in _TRUTH:
        return _TRUTH[text]
    grouped = None if isinstance(cell, Number) else _THOUSANDS.fullmatch(text)
    if grouped and (grouped[1] == ",") != decimal_comma:
        raise InputError(
            f"{subject} has the value {quoted(cell)}, whose '{grouped[1]}' may mark decimals or thousands. "
            "Write the values with decimal points and no thousands marks."
        )
    number = parse_number(text, decimal_comma="," in text) if _NUMBER.fullmatch(text) else None
    if number is None or not math.isfinite(number):
        raise InputError(
            f"{subject} has the value {quoted(cell)}, which is not a number. Give a number, true or false."
        )
    return float(number)


def _without_recipe_keys(message: str) -> str:
    """The readers suggest settings of a recipe, and a score file has no recipe."""
    message = re.sub(r"Name the right one with task\.\w+", _RENAME, message)
    return re.sub(r" \(task\.\w+\)|(?:, or|; if .* looks wrong,) set task\.\w+.*(?=\.$)", "", message)
