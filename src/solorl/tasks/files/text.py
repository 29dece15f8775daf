"""Opens a file as bytes or text, whatever its compression and encoding."""

import codecs
import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

from xopen import xopen

from solorl.errors import InputError
from solorl.tasks.files.reading import MAX_ROW, TOO_LONG, Reading, quoted

SAMPLE = 1 << 20
_SEARCHED = 1 << 30
"""Bytes searched for one that is not ASCII. Beyond them a file is taken for UTF-8."""
MAX_BLANK_LINES = 1_100_000
"""One after another. A spreadsheet may save a million empty rows."""
_ASCII = bytes(range(128))
_BLANK = re.compile(r'[\s,;|"]*+(?:(?:#|//)[^,;|\t]*+)?$')
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_ENCODINGS = (*_MARKED, "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252")


def encoding_of(data: bytes, among: Sequence[str]) -> str | None:
    """The likeliest encoding, or the last of `among` if none fits. None if `data` is no text."""
    import chardet

    return chardet.detect(data, include_encodings=among, no_match_encoding=among[-1], compat_names=False)["encoding"]


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    # Opened by descriptor, so that the content decides: a browser may unpack a download and keep its name.
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as file, xopen(file, "rb", threads=0) as unpacked:
        yield unpacked


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """The text without a byte-order mark. Bytes that do not decode become lone surrogates, and spoil only their row."""
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with open_bytes(path) as file, io.TextIOWrapper(file, encoding, "surrogateescape", newline="") as text:
        yield text


def lines(file: TextIO, origin: str) -> Iterator[str]:
    """Lines with their ends. U+2028, form feeds and the like end no line."""
    blank = 0
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            raise InputError(f"{origin}, line {number}: {TOO_LONG}. Save the data with one problem on each line.")
        blank = blank + 1 + len(line) // 64 if _BLANK.match(line) else 0
        if blank > MAX_BLANK_LINES:
            raise InputError(
                f"{origin}, line {number}: the blank lines up to here pass the limit of {MAX_BLANK_LINES:,} in a row. "
                "Remove them."
            )
        yield line


def file_encoding(path: Path, origin: str, reading: Reading) -> str:
    sample, block = _sample(path)
    name = encoding_of(sample, _ENCODINGS)
    # A mark outranks the setting, so that one setting serves a folder of old and new files.
    if reading.options.encoding and name not in _MARKED:
        return reading.options.encoding
    if name is None:
        raise InputError(f"{origin} is not a text file. Save the data as JSON Lines, CSV, Parquet or xlsx.")
    if name == "cp1252" and (word := re.search(rb"[A-Za-z]{0,20}[\x80-\xff][^\s,;\"]{0,20}", block)):
        example, runs = quoted(word[0].decode(name, "replace")), re.findall(rb"[^\0-\x7f\xa0]+", block)
        # Western languages have no whole words outside ASCII.
        if sum(len(run) for run in runs if len(set(run)) > 3 or b"\x83" in run) > 0.2 * sum(map(len, runs)):
            raise InputError(
                f"{origin} is not UTF-8, and as Windows-1252 it has words such as {example}. Save it as UTF-8, or set "
                "task.encoding to its encoding, such as cp1251, gb18030, cp932 or cp949."
            )
        reading.note(origin, f"not UTF-8, so read as Windows-1252; if {example} looks wrong, set task.encoding")
    return name


def _sample(path: Path) -> tuple[bytes, bytes]:
    """The line with the most bytes outside ASCII, and its block. A stray byte in another line then costs one row."""
    with open_bytes(path) as file:
        block = file.read(SAMPLE)
        if block.startswith(codecs.BOM_UTF8) or b"\0" in block[:200]:  # Lines of UTF-16 do not end at one byte.
            return block[:200], block
        while block and block.isascii() and file.tell() < _SEARCHED:
            block = file.read(SAMPLE)
        block += file.readline(SAMPLE)
    lines = (line for line in block.splitlines(True) if not line.isascii())
    return max(lines, key=lambda line: len(line.translate(None, _ASCII)), default=b""), block
