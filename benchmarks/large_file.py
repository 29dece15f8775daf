"""Time and peak memory of `load_problems` on large files, each read in a fresh process.

    python benchmarks/large_file.py SAMPLE.jsonl --rows 100000 1000000 --formats jsonl csv parquet

The files repeat the `question` and `answer` of SAMPLE, with a number that makes each question distinct.
"""

import argparse
import csv
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path

Row = dict[str, str]


def make_rows(sample: Path, count: int) -> Iterator[Row]:
    rows = [json.loads(line) for line in sample.read_bytes().splitlines()]
    for number, row in enumerate(islice(cycle(rows), count)):
        yield {"question": f"Problem {number}. {row['question']}", "answer": row["answer"]}


def write(path: Path, rows: Iterator[Row]) -> None:
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pq.ParquetWriter(path, pa.schema({"question": pa.string(), "answer": pa.string()})) as parquet:
            while batch := list(islice(rows, 100_000)):
                parquet.write_table(pa.Table.from_pylist(batch))
    elif path.suffix == ".xlsx":
        import openpyxl

        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        sheet.append(["question", "answer"])
        for row in rows:
            sheet.append(list(row.values()))
        book.save(path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            if path.suffix == ".csv":
                writer = csv.DictWriter(file, ["question", "answer"])
                writer.writeheader()
                writer.writerows(rows)
            elif path.suffix == ".json":
                file.writelines(("," if number else "[") + json.dumps(row) for number, row in enumerate(rows))
                file.write("]")
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(path: Path) -> tuple[int, float, float]:
    """Problems read, seconds with imports, and peak resident MB (on Linux)."""
    start = time.perf_counter()
    from solorl.tasks.files import FileOptions, load_problems

    problems = load_problems(path, FileOptions())
    seconds = time.perf_counter() - start
    # getrusage would report the peak of the parent, which wrote the file.
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return len(problems), seconds, int(peak) * 1024 / 1e6


def main() -> None:
    formats = ["jsonl", "json", "csv", "parquet", "xlsx"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sample", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    arguments = parser.parse_args()
    print("| format | rows | file MB | seconds | peak MB |\n|---|---|---|---|---|")
    for suffix in arguments.formats:
        for count in arguments.rows:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"problems.{suffix}")
                write(path, make_rows(arguments.sample, count))
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    read, seconds, peak = pool.submit(measure, path).result()
                size = path.stat().st_size / 1e6
                print(f"| {suffix} | {read:,} | {size:.0f} | {seconds:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
