"""Feeds the data readers random rows in every format, saved badly or damaged, and reports what they cannot bear.

A fault is an exception other than `InputError`, a problem that JSON cannot hold, a case that takes too long, or too
much memory. Each is printed with the number of its case, which `--case` runs alone. The exit status is 1 if there was
any. It needs Linux.

Usage: python benchmarks/fuzz_data.py [--seconds 200] [--seed 0] [--case NUMBER]
"""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import zipfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from fuzzing import cap_memory, parse_options
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

from solorl.errors import InputError
from solorl.tasks.files import FileOptions, load_problems

CPU_SECONDS, CPU_SECONDS_A_MB = 5, 15
"""A damaged file may repeat a row 80,000 times, and reading those is slow but no hang."""
MEMORY_BYTES = 1 << 30

Rows = list[dict[str, Any]]
USER = {"role": "user", "content": "Q?"}
LAYOUTS: Rows = [
    {"question": "Zoé has £5?", "answer": "2,5", "id": 7},
    {"problem": "Q?", "solution": "So \\boxed{\\frac{1}{2}}.", "hint": "think of a half"},
    {"Body": "Bo has 3.", "Question": "Half?", "Answer": 1.5},
    {"instruction": "Add.", "input": "1, 2", "output": "#### 3", "system": "Be brief."},
    {"question": "Sky?", "choices": ["red", "blue"], "answer": 1},
    {"question": "Sky?", "choices": {"text": ["red", "blue"], "label": ["A", "B"]}, "answerKey": "B"},
    {"question": "Sky?", "options": [{"label": "A", "text": "red"}, {"label": "B", "text": "blue"}], "answer": "blue"},
    {"question": "Sky?", "A": "red", "B": "green", "C": "blue", "answer": "C"},
    {"prompt": [USER], "reward_model": {"ground_truth": "4"}, "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": [USER, {"role": "assistant", "content": [{"type": "text", "text": "#### 7"}]}], "options": "a | b"},
]
NAMES = sorted({name for layout in LAYOUTS for name in layout} | {"", "role", "content", "text", "label", "data"})
PIECES = [
    *"\0\t\r\n \"'\\,;|.-#[]{}()0\x1a\x85\xa0\ufeff\u2028\ud800\u0663\u00b2\u0130\u00df",
    *["\\boxed{", "####", "sep=", "/*", "//", '="', '"\n', "A. ", "(A) ", "1,200", "1e999999", "NaN", "null", "[INST]"],
    *['[{"role": ', "['a', ", '{"a":', "total", "9" * 4400],
]
SCALARS = [None, True, 0, -1, 3, 2.0, 1e308, float("nan"), float("inf"), 10**30, 10**4250, "", [], {}]
OPTIONS = [
    *({"skip_invalid": True},) * 8,
    *({"template": text} for text in ("{question} {choices}", "{Body}{Question}")),
    *({"encoding": name} for name in ("cp1251", "utf-16", "gb18030")),
    *({"delimiter": ";"}, {"decimal": ","}, {"id_column": "id"}, {"answer_column": "answer.text"}, {"sheet": "x"}),
]


class Overdue(BaseException):
    """No `except Exception` in a reader can hide it."""


def text(draw: random.Random) -> str:
    (size,) = draw.choices([1, 100, 100_000], [60, 4, 1])
    pieces = "".join(draw.choices(PIECES + NAMES, k=draw.randint(1, 4)))
    return pieces * max(size // max(len(pieces), 1), 1)


def changed(value: Any, draw: random.Random) -> Any:
    """`value` with one part replaced, added or wrapped."""
    if value and isinstance(value, dict) and draw.random() < 0.85:
        key = draw.choice([*value, *value, draw.choice(NAMES)])
        return value | {key: changed(value.get(key), draw)}
    if value and isinstance(value, list) and draw.random() < 0.7:
        return [*value[:-1], changed(value[-1], draw)]
    other = draw.choice([*draw.choice(LAYOUTS).values()])
    return draw.choice([draw.choice(SCALARS), text(draw), f"{text(draw)}{value}", other, [value], {text(draw): value}])


def as_cells(rows: Rows) -> list[list[Any]]:
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[row.get(name) for name in names] for row in rows]
    return [names, *([json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row] for row in cells)]


def as_text(rows: Rows, draw: random.Random, suffix: str) -> bytes:
    file = io.StringIO()
    if suffix == "csv":
        csv.writer(file, delimiter=draw.choice(",,;\t|")).writerows(as_cells(rows))
    elif suffix == "jsonl":
        file.writelines(json.dumps(row, ensure_ascii=draw.random() < 0.5) + "\n" for row in rows)
    else:
        columns = {name: [row.get(name) for row in rows] for name in rows[0]}
        forms = [rows, {"data": rows}, dict(enumerate(rows)), columns]
        json.dump(draw.choice(forms), file, indent=draw.choice([None, 1]))
    return file.getvalue().encode(
        draw.choice(["utf-8"] * 6 + ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"]), "replace"
    )


def as_columns(rows: Rows, draw: random.Random, suffix: str) -> bytes:
    table, file = pa.Table.from_pylist(rows), io.BytesIO()
    if suffix == "parquet":
        pq.write_table(table, file, compression=draw.choice(["none", "snappy", "zstd"]))
    else:
        with draw.choice([pa.ipc.new_file, pa.ipc.new_stream])(file, table.schema) as writer:
            writer.write_table(table)
    return file.getvalue()


def as_workbook(rows: Rows, draw: random.Random, _: str) -> bytes:
    book, whole, file = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in as_cells(rows):
        book.active.append([ILLEGAL_CHARACTERS_RE.sub("", cell) if isinstance(cell, str) else cell for cell in row])
    book.active.cell(2, 2).number_format = draw.choice(["General", "000", "0%", "# ?/?", "d-mmm", "[h]:mm"])
    book.save(whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(file, "w") as target:
        for name in sorted(set(source.namelist()) - {"docProps/core.xml"}):  # which holds the time
            part = source.read(name)
            target.writestr(zipfile.ZipInfo(name), damaged(part, draw) if draw.random() < 0.05 else part)
    return file.getvalue()


def damaged(data: bytes, draw: random.Random) -> bytes:
    start = draw.randint(0, len(data))
    end = start + draw.choice([0, 1, 1, 4, 40])
    repeated = data[start:end] * draw.choice([2, 100, 20_000])
    overwritten = draw.randbytes(len(data[start:end]))
    middle = draw.choice([b"", overwritten, overwritten, text(draw).encode(errors="surrogatepass"), repeated])
    return data[:start] if draw.random() < 0.1 else data[:start] + middle + data[end:]


WRITERS: dict[str, Callable[[Rows, random.Random, str], bytes]] = {
    **dict.fromkeys(["csv", "jsonl", "json"], as_text),
    **dict.fromkeys(["parquet", "arrow"], as_columns),
    "xlsx": as_workbook,
}
PACKERS = [gzip.compress, bz2.compress, lambda data: lzma.compress(data, preset=0), zstandard.compress]


def make_case(draw: random.Random, folder: Path) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """A source, its settings, and the arguments of `load_problems`."""
    rows: list[Any] = [draw.choice(LAYOUTS)] * draw.randint(1, 4)
    for _ in range(draw.choice([0, 1, 1, 2, 4])):
        place = draw.randrange(len(rows))
        rows[place] = changed(rows[place], draw)
    settings = {key: value for option in draw.sample(OPTIONS, draw.choice([0, 1, 2])) for key, value in option.items()}
    arguments = {"need_reference": draw.random() < 0.7, "columns": draw.choice([None, ()])}
    suffix = draw.choice([*WRITERS, "csv", "jsonl", "json", None])
    try:
        data = WRITERS[suffix](rows, draw, suffix)
    except Exception:  # There is no format, or it cannot hold these rows.
        return deque(rows), settings, arguments  # In a list, a row that is text would be taken for a path.
    for _ in range(draw.choice([0, 0, 1, 2])):
        data = damaged(data, draw)
    if draw.random() < 0.1:
        data = draw.choice(PACKERS)(data)
        data = damaged(data, draw) if draw.random() < 0.3 else data
    (path := folder / f"case.{suffix}").write_bytes(data)
    return path, settings, arguments


def overdue(*_: object) -> None:
    raise Overdue("it took too long")


def try_case(source: Any, settings: dict[str, Any], arguments: dict[str, Any]) -> tuple[bool, str | None]:
    """Whether it was read, and where it failed, if it did."""
    try:
        size = source.stat().st_size if isinstance(source, Path) else 0
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS + CPU_SECONDS_A_MB * size / 1e6)
        for problem in load_problems(source, FileOptions(**settings), **arguments):
            json.dumps(problem.to_json(), ensure_ascii=False, allow_nan=False).encode()
    except InputError:
        return False, None
    except (Exception, Overdue) as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = [frame for frame in frames if "solorl/" in frame.filename or frame is frames[0]][-1]
        return False, f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return True, None


def main() -> None:
    options = parse_options(__doc__)
    signal.signal(signal.SIGPROF, overdue)
    pa.set_memory_pool(pa.system_memory_pool())  # The others reserve more addresses than the cap allows.
    cap_memory(MEMORY_BYTES)

    faults, tried, read, slowest, end = set(), 0, 0, (0.0, 0), time.monotonic() + options.seconds
    peak = 0
    with tempfile.TemporaryDirectory() as folder:
        for number in itertools.count() if options.case is None else [options.case]:
            source, *rest = make_case(random.Random(f"{options.seed} {number}"), Path(folder))
            started = time.process_time()
            was_read, fault = try_case(source, *rest)
            before, peak = peak, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
            if peak > max(before, MEMORY_BYTES // 2):  # A reader turns the cap's MemoryError into a message.
                fault = f"it took {peak >> 20:,} MiB"
            tried, read, slowest = tried + 1, read + was_read, max(slowest, (time.process_time() - started, number))
            if (fault and fault not in faults) or options.case is not None:
                content = (source.suffix, source.read_bytes()) if isinstance(source, Path) else source
                print(f"case {number}: {fault or 'no fault'}\n  {rest}\n  {content!a:.600}", flush=True)
            faults |= {fault} - {None}
            if time.monotonic() > end:
                break
    print(f"{tried:,} cases, {read:,} of them read, {len(faults)} faults, {peak >> 20:,} MiB at most")
    print(f"The slowest, case {slowest[1]}, took {slowest[0]:.2f} s.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
