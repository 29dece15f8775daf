import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import pickle
import unicodedata

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from solorl.errors import InputError
from solorl.tasks.files.reading import MAX_ROW

PAIRS = [("Café: 2, 2; or 4?", "4"), ('Half of "five"\nis?', "2.5"), ("Pad 33", "033"), ("Big", "9007199254740993")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


def table(pairs=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([("question", "answer"), *pairs])
    return text.getvalue()


def workbook(formats=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for row, shape in enumerate(formats, 2):
            sheet.cell(row, 2).number_format = shape
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


CSV = table()
HEADER = ("question", "answer")
FORMS = {
    "plain.csv": CSV,
    **{f"{name}.csv": CSV.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    **{f"{name}.jsonl": LINES.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "nfd.csv": unicodedata.normalize("NFD", CSV),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.txt": table(delimiter="\t").encode("utf-16"),
    "bars.csv": table(delimiter="|"),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "european.csv": table(delimiter=";").replace("2.5", "2,5"),
    "hint.csv": "sep=:\n" + table(delimiter=":"),
    "title.csv": "[Draft] Quiz; week 3\nQuestion,set 1\n,\n" + CSV + ",\n \nTotal,12\n",
    "fenced.csv": f"```csv\n{CSV}```\n",
    "guarded.csv": CSV.replace("033", '="033"'),
    "joined.csv": table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:]),
    "exponent.csv": CSV.replace("2.5", "2.5E+00"),
    "gzip.csv.gz": gzip.compress(CSV.encode("utf-16")),
    "bzip.jsonl.bz2": bz2.compress(LINES.encode()),
    "xz.jsonl.xz": lzma.compress(LINES.encode()),
    "lines.json": LINES,
    "crlf.jsonl": "// note\r\n" + LINES.replace("\n", "\r\n \r\n"),
    "joined.jsonl": LINES.replace("\n", "\ufeff", 1),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).replace("}\n]", "},\n]"),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1.5, "data": ROWS}),
    "wrapped-lines.json": json.dumps({"data": ROWS}).replace("}, ", "},\n"),
    "by-id.json": json.dumps({f"q{index}": row for index, row in enumerate(ROWS)}, indent=1),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(values)) for name, values in COLUMNS.items()}),
    "pandas-split.json": json.dumps({"columns": HEADER, "data": PAIRS}),
    "plain.parquet": parquet(COLUMNS),
    "plain.xlsx": workbook(Data=[HEADER, *PAIRS]),
    "offset.xlsx": workbook(Notes=[["Hi"]], Data=[["Quiz"], [], *([None, *row] for row in [HEADER, *PAIRS]), []]),
    "splits.xlsx": workbook(Test=[HEADER, ("Q", 1)], Train=[HEADER, *PAIRS]),
    "misnamed.csv": workbook(Data=[HEADER, *PAIRS]),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_file_reads_the_same_however_it_was_saved(read, name):
    problems, clean = read(name, FORMS[name]), read(ROWS)
    assert [(problem.prompt, problem.reference) for problem in problems] == PAIRS
    assert list(problems) == list(clean)
    assert problems.digest == clean.digest


@pytest.mark.parametrize(
    ("delimiter", "written", "expected", "noted"),
    [
        (";", ["1.200", "1,200", "-0,25", "1.234.567,5"], ["1200", "1.200", "-0.25", "1234567.5"], True),
        (";", ["1\xa0234,5", "12,5 %", r"\frac{1}{2}"], ["1234.5", "12.5 %", r"\frac{1}{2}"], True),
        (";", ["1,200", "2.5"], ["1,200", "2.5"], False),
        (";", ["3.142"], ["3.142"], True),
        ("\t", ["2,5", "7"], ["2.5", "7"], True),
        (",", ["1,200", "1.200", "1e5", "1.50", "(1,2)"], ["1,200", "1.200", "1e5", "1.50", "(1,2)"], False),
        (",", ["2,5", "x+1"], ["2,5", "x+1"], True),
        (",", ["\u22123", "\uff14\uff12"], ["-3", "42"], False),
        (",", ["(0.25)"], ["(0.25)"], True),
        (",", ["9.0072E+15"], ["9.0072E+15"], True),
    ],
)
def test_the_whole_column_decides_what_a_comma_means(read, delimiter, written, expected, noted):
    problems = read("a.csv", table([(f"Q{answer}", answer) for answer in written], delimiter=delimiter))
    assert [problem.reference for problem in problems] == expected
    assert bool(problems.notes) == noted


@pytest.mark.parametrize(("delimiter", "written"), [(";", ["1,200", "7"]), (",", ["2,5", "7"]), (";", ["2,5", "2.5"])])
def test_an_ambiguous_comma_stops_until_the_user_decides(read, delimiter, written):
    content = table([("Q", answer) for answer in written], delimiter=delimiter)
    with pytest.raises(InputError, match=rf"row 2: the answer '{written[0]}'.*task\.decimal"):
        read("a.csv", content, skip_invalid=True)
    assert read("a.csv", decimal=",")[0].reference == written[0].replace(",", ".")
    assert read("a.csv", decimal=".")[0].reference == written[0]


@pytest.mark.parametrize(
    ("text", "encoding"), [("Сколько будет", "cp1251"), ("二加二等于几", "gb18030"), ("答えは何", "cp932")]
)
def test_another_script_is_not_taken_for_windows_1252(read, text, encoding):
    with pytest.raises(InputError, match=r"task\.encoding"):
        read("a.csv", table([(text, "4")]).encode(encoding))
    assert read("a.csv", encoding=encoding)[0].prompt == text


def test_an_encoding_is_found_from_a_late_character_and_a_stray_byte_spoils_one_row(read):
    late = read("a.csv", table([("x" * 100_000, "1")] * 25 + [("café", "2")]).encode("cp1252"))
    assert late[-1].prompt == "café"
    with pytest.raises(InputError, match=r"row 3: .*broken character"):
        read("b.csv", "question,answer\néé,1\n".encode() + b"caf\xe9,2\n")


@pytest.mark.parametrize(("line", "message"), [('"open,2', "opens with a quote"), ("Add 1,2,3", "3 cells")])
def test_a_misquoted_csv_row_costs_one_row(read, line, message):
    with pytest.raises(InputError, match=f"row 3: .*{message}"):
        read("a.csv", f'question,answer\nA,1\n{line}\nC,3\n"D",4\n')
    assert [problem.prompt for problem in read("a.csv", skip_invalid=True)] == ["A", "C", "D"]


def test_tabs_without_quoting_keep_their_quotes(read):
    problems = read("a.tsv", 'question\tanswer\n"Hi" has how many letters?\t2\n"Open\t3\nPlain\t4\n')
    assert [problem.prompt for problem in problems] == ['"Hi" has how many letters?', '"Open', "Plain"]


def test_a_torn_last_line_is_dropped_and_only_line_ends_split_lines(read):
    whole = '{"question": "a\u2028b\x85c", "answer": 1}\n'
    last = json.dumps({"question": "é", "answer": 2.5, "ok": True})
    for cut in range(1, len(last)):
        problems = read("a.jsonl", whole + last[:cut])
        assert ([problem.prompt for problem in problems], problems.skipped) == (["a\u2028b\x85c"], 1)
    with pytest.raises(InputError, match="row 2"):
        read("a.jsonl", whole + '{"question": "Q" "answer": 2}')


def test_a_json_array_larger_than_the_buffer_is_read_whole(read):
    rows = [{"question": f"{index}" + "é" * (index % 7 * 500), "answer": index + 0.5} for index in range(600)]
    rows[300]["question"] = "y" * 3_000_000
    text = json.dumps({"data": rows}, indent=1)
    assert [(problem.prompt, float(problem.reference)) for problem in read("a.json", text)] == [
        (row["question"], row["answer"]) for row in rows
    ]
    with pytest.raises(InputError, match=r"a\.json, line 2401: "):
        read("a.json", text.replace("599.5", "oops"))


def test_a_workbook_gives_what_was_typed(read):
    values = [33, 0.5, 1 / 3, 0.1 + 0.2, 1.125, 1e15]
    content = workbook(["000", "0%", "# ?/?"], Data=[HEADER, *((f"Q{value}", value) for value in values)])
    references = [problem.reference for problem in read("a.xlsx", content, decimal=",")]
    assert references == ["033", "50%", "1/3", "0.3", "1.125", "1000000000000000"]
    with pytest.raises(InputError, match="row 2: the answer is the date"):
        read("b.xlsx", workbook(Data=[HEADER, ("Half", datetime.date(2024, 1, 2))]))


def test_several_sheets_with_problems_need_a_choice(read):
    with pytest.raises(InputError, match=r"'Easy', 'Hard'.*task\.sheet"):
        read("a.xlsx", workbook(Easy=[HEADER, ("E", 1)], Hard=[HEADER, ("H", 2)]))
    problems = read("a.xlsx", sheet="hard")
    assert (problems[0].prompt, problems.where(0)) == ("H", "a.xlsx, sheet Hard, row 2")


def test_parquet_columns_that_are_not_needed_are_not_read(read):
    content = bytearray(parquet({"question": ["Q"], "answer": pa.array([0.1], pa.float32()), "bulk": ["x" * 99]}))
    start = pq.ParquetFile(io.BytesIO(content)).metadata.row_group(0).column(2).dictionary_page_offset
    content[start : start + 20] = b"\xff" * 20
    assert read("a.parquet", bytes(content), columns=())[0].reference == "0.1"
    with pytest.raises(InputError, match="damaged"):
        read("a.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.jsonl", b"", "no problems"),
        ("header.csv", "question,answer\n", "no problems"),
        ("cut.json", json.dumps(ROWS)[:-1], "ends before"),
        ("cut.csv.gz", gzip.compress(CSV.encode())[:-12], "cut off"),
        ("cut.xlsx", FORMS["plain.xlsx"][:900], "cut off"),
        ("cut.parquet", FORMS["plain.parquet"][:-9], "cut off"),
        ("old.xls", b"\xd0\xcf\x11\xe0" + bytes(99), "Save it as xlsx"),
        ("rows.pkl", pickle.dumps(ROWS), "pickle"),
        ("lfs.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("page.csv", "<!DOCTYPE html><html>", "web page"),
        ("image.csv", b"\x89PNG" + bytes(range(30)) * 9, "not a text file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_an_unusable_file_is_named_with_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=f"^{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    "start", ["question,answer\n", '{"question": "A", "answer": 1}\n{"question": "', '[{"question": "']
)
def test_a_row_past_the_limit_is_refused(read, start):
    with pytest.raises(InputError, match="limit of 16,000,000 characters"):
        read("a.txt", start + "x" * (MAX_ROW + 99))
