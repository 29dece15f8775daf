"""Small files that unpack to much, read by a process with a cap on its memory and its processor time."""

import gzip
import json
import os
import resource
import struct
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.styles import Font

from solorl.errors import InputError
from solorl.tasks.files import columnar, load
from solorl.tasks.files.reading import MAX_COLUMNS

MEBIBYTE = 1 << 20


def capped(path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (800 * MEBIBYTE,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    command = [sys.executable, "-m", "solorl", "data", str(path), "--show", "1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, env=environment, check=False)
    return done.returncode, done.stdout + done.stderr


def workbook(path, part, before, pieces):
    """A workbook of one problem, with `pieces` put into one of its parts."""
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    book.active.append(["Q", 1])
    book.save(small := path.with_name("small.xlsx"))
    with zipfile.ZipFile(small) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target:
        parts = {"xl/sharedStrings.xml": b"<sst></sst>"} | {name: source.read(name) for name in source.namelist()}
        for name, content in parts.items():
            head, mark, tail = content.partition(before)
            with target.open(name, "w") as file:
                file.writelines([head, *(pieces if part in name else ()), mark, tail])
    return path


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [
        ("a.jsonl.gz", b'{"question": "Q", "answer": 1}\n', b"\n"),
        ("a.csv.gz", b"question,answer\n", b" " * 63 + b",\n"),
    ],
)
@pytest.mark.slow
def test_gigabytes_of_blank_lines_are_refused(tmp_path, name, start, line):
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(line * (16 * MEBIBYTE // len(line))) * 256)
    status, said = capped(tmp_path / name)
    assert (status, "limit of 1,100,000" in said) == (2, True), said


@pytest.mark.slow
def test_many_large_rows_are_never_held_at_once(tmp_path):
    row = json.dumps({"question": "Q", "answer": 1, "log": "ab" * 4_000_000}).encode() + b"\n"
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(row) * 110)
    status, said = capped(tmp_path / "a.jsonl.gz")
    assert (status, "Problems: 110." in said) == (0, True), said


@pytest.mark.parametrize("keeps_dictionary", [False, True])
def test_a_parquet_value_that_stands_in_every_row_is_not_unpacked_for_each(tmp_path, keeps_dictionary):
    answers = pa.DictionaryArray.from_arrays(pa.array([0] * 500, pa.int32()), ["7" * 17_000_000])
    table = pa.table({"problem": ["Q"] * 500, "answer": answers})
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd", store_schema=keeps_dictionary)
    status, said = capped(tmp_path / "a.parquet")
    assert (status, "row 1: the row is longer than the limit" in said) == (2, True), said


def test_a_swollen_parquet_column_is_refused_unread(read, tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "_LARGE", MEBIBYTE)
    pq.write_table(pa.table({"question": ["x" * 4 * MEBIBYTE], "answer": ["1"]}), "a.parquet", compression="zstd")
    with pytest.raises(InputError, match="'question' unpacks to 4 MiB"):
        read("a.parquet")


@pytest.mark.parametrize(
    ("part", "before", "pieces", "message"),
    [
        ("sharedStrings", b"</sst>", [b"<si><t>", *[b"z" * MEBIBYTE] * 20, b"</t></si>"], "row is longer"),
        ("sheet1", b"</sheetData>", [b'<row r="3">', *[b"<c/>" * MEBIBYTE] * 5, b"</row>"], "row is longer"),
        ("styles", b"</styleSheet>", [b" " * MEBIBYTE] * 65, "limit of 64 MiB"),
        ("sheet1", b"</sheetData>", [b'<row r="2000000000"><c><v>1</v></c></row>'], "limit of 1,048,576 rows"),
    ],
    ids=["shared text", "cells", "styles", "row number"],
)
def test_a_workbook_that_unpacks_to_too_much_is_refused(tmp_path, part, before, pieces, message):
    status, said = capped(workbook(tmp_path / "a.xlsx", part, before, pieces))
    assert (status, message in said) == (2, True), said


def test_cells_to_the_right_of_a_worksheets_table_are_passed_over(read, tmp_path):
    book = openpyxl.Workbook()
    for row in (["question", "answer"], ["Q", 1], [None, None, "checked by Ann"], ["R", 2]):
        book.active.append(row)
    book.active.cell(4, 9000).font = Font(italic=True)
    book.save(tmp_path / "a.xlsx")
    assert [problem.prompt for problem in read("a.xlsx")] == ["Q", "R"]


@pytest.mark.parametrize(("width", "expected"), [(150_000, (0, "Problems: 5.")), (MAX_COLUMNS, (2, "200,000 columns"))])
def test_a_wide_table_is_read_up_to_the_limit(tmp_path, width, expected):
    header = ",".join([*(f"feature_{number}" for number in range(width)), "question", "answer"])
    (tmp_path / "a.csv").write_text(header + "\n" + ("0," * width + "Q,1\n") * 5)
    status, said = capped(tmp_path / "a.csv")
    assert (status, expected[1] in said) == (expected[0], True), said


def test_endless_rows_end_at_the_limit(read, monkeypatch):
    monkeypatch.setattr(load, "MAX_ROWS", 500)
    with pytest.raises(InputError, match="row 501: the data has more than the limit of 500 rows"):
        read(iter(lambda: {"question": "Q", "answer": 1}, None))


def test_an_arrow_file_whose_offsets_point_beyond_it_is_refused(tmp_path):
    table = pa.table({"question": ["First?", "Second?"], "answer": ["1", "2"]})
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    sound, wild = (struct.pack("<3i", 0, middle, 13) for middle in (6, 2_000_000_000))
    (tmp_path / "a.arrow").write_bytes(sink.getvalue().to_pybytes().replace(sound, wild))
    status, said = capped(tmp_path / "a.arrow")
    assert (status, "damaged or cut off (ArrowInvalid" in said) == (2, True), said
