"""Opens a file as bytes or text, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

from solorl.errors import InputError
from solorl.tasks.files.reading import MAX_ROW, TOO_LONG, Reading, quoted

SAMPLE = 1 << 20
_SEARCHED = 1 << 30
"""Bytes searched for one that is not ASCII. Beyond them a file is taken for UTF-8."""
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_ZERO_PATTERNS = {"x000": "utf-32-le", "000x": "utf-32-be", "x0x0": "utf-16-le", "0x0x": "utf-16-be"}


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.open(path))
    if magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
        return bz2.open(path)
    return lzma.open(path) if magic.startswith(b"\xfd7zXZ") else path.open("rb")


def open_text(path: Path, encoding: str) -> TextIO:
    """The text without a byte-order mark. Bytes that do not decode become lone surrogates, and spoil only their row."""
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    return io.TextIOWrapper(open_bytes(path), encoding, "surrogateescape", newline="")


def lines(file: TextIO, origin: str) -> Iterator[str]:
    """Lines with their ends. U+2028, form feeds and the like end no line."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            raise InputError(f"{origin}, line {number}: {TOO_LONG}. Save the data with one problem on each line.")
        yield line


def detect_encoding(path: Path, origin: str, reading: Reading) -> str:
    with open_bytes(path) as file:
        sample = file.read(SAMPLE)
        # A mark outranks the setting, so that one setting serves a folder of old and new files.
        if marked := next((name for mark, name in _MARKS.items() if sample.startswith(mark)), None):
            return marked
        if reading.options.encoding:
            return reading.options.encoding
        if wide := _ZERO_PATTERNS.get("".join("x" if byte else "0" for byte in sample[:4])):
            return wide
        if len(re.findall(b"[\0-\x08\x0e-\x1a]", sample[:4096])) > 8 + len(sample[:4096]) // 20:
            raise InputError(f"{origin} is not a text file. Save the data as JSON Lines, CSV, Parquet or xlsx.")
        while sample and sample.isascii() and file.tell() < _SEARCHED:
            sample = file.read(SAMPLE)
        sample += file.read(SAMPLE)
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, final=len(sample) < SAMPLE)
    broken = len(text) - len(text.encode(errors="ignore").decode())
    if broken <= len(text) - len(text.encode("ascii", "ignore")) - broken:
        return "utf-8"
    return _western(sample, origin, reading)


def _western(sample: bytes, origin: str, reading: Reading) -> str:
    """Windows-1252, unless the bytes look like another script, where whole words lie outside ASCII."""
    text = sample.decode("cp1252", "replace")
    runs = re.findall(r"[^\0-\x7f\xa0]+", text)
    alien = sum(len(run) for run in runs if len(set(run)) > 3 or re.search("[\ufffdƒ]", run))
    word = re.search(r"[A-Za-z]{0,20}[^\0-\x7f][^\s,;\"]{0,20}", text)
    example = quoted(word[0] if word else "")
    if alien > 0.2 * sum(map(len, runs)):
        raise InputError(
            f"{origin} is not UTF-8, and as Windows-1252 it has words such as {example}. Save it as UTF-8, or set "
            "task.encoding to its encoding, such as cp1251, gb18030, cp932 or cp949."
        )
    reading.note(origin, f"not UTF-8, so read as Windows-1252; if {example} looks wrong, set task.encoding")
    return "cp1252"
