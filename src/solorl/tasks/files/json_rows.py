"""Reads JSON and JSON Lines a row at a time, telling them apart by their content."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from solorl.errors import InputError
from solorl.tasks.files.layout import CHATS, recognised
from solorl.tasks.files.names import fold
from solorl.tasks.files.numbers import JsonFloat
from solorl.tasks.files.reading import MAX_ROW, TOO_DEEP, TOO_LONG, BadRow, Reading, Row, Table, listed, quoted
from solorl.tasks.files.text import SAMPLE, lines, open_text

_FILLER = re.compile(r"(?:[\s,\ufeff\x1e\x1a]++|(?://|#|```)[^\r\n]*+|/\*.*?\*/)*+", re.DOTALL)
"""What may stand between rows: space, commas, comments and a Markdown fence."""
_OPENING = re.compile(r'\{\s*["\'}]|\[\s*[{\["\]]')
_decode = json.JSONDecoder(parse_float=JsonFloat, strict=False).raw_decode


def _skip(text: str, position: int = 0) -> int:
    filler = _FILLER.match(text, position)
    return filler.end() if filler else position


def looks_like_json(sample: str) -> bool:
    return _OPENING.match(sample, _skip(sample)) is not None


def json_table(path: Path, origin: str, encoding: str, sample: str, reading: Reading) -> Table:
    def rows() -> Iterator[Row]:
        with open_text(path, encoding) as file:
            if _one_row_a_line(sample, path, reading):
                yield from _line_rows(file, origin, reading)
            else:
                yield from enumerate(_Document(file, origin, reading).rows(), 1)

    return Table(origin, rows)


def _is_problem(value: Any, reading: Reading) -> bool:
    return isinstance(value, dict) and recognised(list(value), reading) >= 2


def _one_row_a_line(sample: str, path: Path, reading: Reading) -> bool:
    sample = sample[_skip(sample) :]
    if re.match(r"\[\s*[{\]]|[{\[]\s*[\r\n]|\{[^\r\n]*[\[{]\s*[\r\n]", sample):
        return False
    for line in islice(re.finditer(r"[^\r\n]+", sample), 20):
        try:
            value = _decode(line[0])[0]
        except (ValueError, RecursionError):
            if line.start() == 0 and line[0].rstrip().endswith(","):
                return False
            continue
        if _is_problem(value, reading) and not _by_column(value, reading):
            return True
    # No line is a problem: the file is one document, or all its lines are at fault.
    return len(re.findall(r"[\r\n]\{", sample)) > 0 and ".json" in path.name.lower() and "\n " not in sample


def _fault(error: Exception) -> BadRow:
    if isinstance(error, RecursionError):
        return BadRow(TOO_DEEP)
    if not isinstance(error, json.JSONDecodeError):
        return BadRow("a number has too many digits", "Store it as text")
    near = quoted(error.doc[max(error.pos - 20, 0) : error.pos + 20].strip())
    remedy = "Double each backslash" if "escape" in error.msg else "Correct it"
    return BadRow(f"this is not valid JSON near {near} ({error.msg.removesuffix(' at')})", remedy)


def _line_rows(file: TextIO, origin: str, reading: Reading) -> Iterator[Row]:
    whole_rows = False
    for number, line in enumerate(lines(file, origin), 1):
        position = 0 if line[0] == "{" else _skip(line)
        while position < len(line):
            try:
                row, position = _decode(line, position)
            except (ValueError, RecursionError) as error:
                if whole_rows and _torn(line, error):
                    reading.skipped += 1
                    reading.note(f"{origin}, row {number}", "the last line is cut off, and is left out")
                else:
                    yield number, _fault(error)
                break
            whole_rows = True
            yield number, row
            position = len(line) if line[position:] == "\n" else _skip(line, position)


def _torn(line: str, error: Exception) -> bool:
    """Whether this is a last line whose writer was stopped, and not one with a mistake in it."""
    if not isinstance(error, json.JSONDecodeError) or line[-1] in "\r\n" or not line.lstrip().startswith("{"):
        return False
    return error.msg.startswith("Unterminated") or re.fullmatch(r"[\w\\.+-]{0,11}", line[error.pos :]) is not None


def _by_column(value: dict[str, Any], reading: Reading) -> list[dict[str, Any]]:
    """The rows of an object that holds whole columns, as pandas writes them; none if it is anything else."""
    columns, data = value.get("columns"), value.get("data")
    if isinstance(columns, list) and isinstance(data, list) and all(isinstance(row, list) for row in data):
        return [dict(zip(map(str, columns), row, strict=False)) for row in data]
    parts = list(value.values())
    if not _is_problem(value, reading):
        return []
    if all(isinstance(part, dict) and all(key.isdigit() for key in part) for part in parts):
        return [{name: part.get(index) for name, part in value.items()} for index in parts[0]]
    same_length = all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts)
    if same_length and not any(isinstance(item, dict) for part in parts for item in part[:1]):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return []


class _Document:
    """Walks JSON whose rows may span lines: a list, an object around lists, or objects one after another."""

    def __init__(self, file: TextIO, origin: str, reading: Reading) -> None:
        self._file, self._origin, self._reading = file, origin, reading
        self._text, self._position, self._lines_before = "", 0, 0

    def rows(self) -> Iterator[Any]:
        while opening := self._peek():
            if opening not in "[{":
                raise self._error(BadRow("this is not JSON, which would have a list or an object here"))
            yield from self._list() if opening == "[" else self._object()

    def _list(self) -> Iterator[Any]:
        self._position += 1
        while self._peek() != "]":
            yield self._value()
        self._position += 1

    def _object(self) -> Iterator[Any]:
        self._position += 1
        rest: dict[str, Any] = {}
        lists = []
        while self._peek() != "}":
            key = self._value()
            if not isinstance(key, str) or self._peek() != ":":
                raise self._error(BadRow("this is not valid JSON, which would have a key and a colon here"))
            self._position += 1
            if self._peek() == "[" and self._holds_problems(key, rest):
                lists.append(key)
                yield from self._list()
            else:
                rest[key] = self._value()
        self._position += 1
        if len(lists) > 1:
            self._reading.note(self._origin, f"the lists {listed(lists)} are all read as one set")
        if lists:
            return
        if rest and not _is_problem(rest, self._reading) and all(_is_problem(v, self._reading) for v in rest.values()):
            yield from rest.values()
        else:
            yield from _by_column(rest, self._reading) or [rest]

    def _holds_problems(self, key: str, rest: dict[str, Any]) -> bool:
        """Whether the list that starts here is the data, and not a value of one row."""
        if fold(key) in CHATS or recognised(list(rest), self._reading) == 3:
            return False
        try:
            return _is_problem(_decode(self._text, _skip(self._text, self._position + 1))[0], self._reading)
        except (ValueError, RecursionError):
            return False

    def _fill(self, size: int) -> bool:
        more = self._file.read(size)
        if more:
            self._lines_before += self._text.count("\n", 0, self._position)
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        """The next character that matters, with text enough after it to hold any number or comment."""
        while len(self._text) - (position := _skip(self._text, self._position)) < SAMPLE // 4:
            if position - self._position > MAX_ROW:
                raise self._error(BadRow(TOO_LONG))
            if not self._fill(max(SAMPLE, position - self._position)):
                break
        self._position = position
        return self._text[position : position + 1]

    def _value(self) -> Any:
        while self._position < len(self._text):
            try:
                value, self._position = _decode(self._text, self._position)
            except (ValueError, RecursionError) as error:
                held, at = len(self._text) - self._position, getattr(error, "pos", None)
                cut = at is not None and (at > len(self._text) - 16 or "Unterminated" in str(error))
                if cut and held > MAX_ROW:
                    raise self._error(BadRow(TOO_LONG, "Save the data as JSON Lines")) from None
                if not (cut and self._fill(held)):
                    raise self._error(_fault(error), at) from None
            else:
                return value
        raise self._error(BadRow("the file ends before its JSON does", "Copy or export it again"))

    def _error(self, fault: BadRow, position: int | None = None) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, position or self._position) + 1
        return InputError(f"{self._origin}, line {line}: {fault}. {fault.remedy}.")
