import json
import pickle
import subprocess
import sys
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from solorl.errors import InputError
from solorl.tasks.files import hub

ROWS = [{"question": "A", "answer": 1, "level": 2}, {"question": "B", "answer": 9007199254740993, "level": 3}]


def write(path, *prompts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps({"question": prompt, "answer": 1}) + "\n" for prompt in prompts))


def prompts(problems):
    return [problem.prompt for problem in problems]


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return library


def test_a_folder_is_read_once_in_sorted_order_through_link_loops(read):
    write("data [v2]/b/deep/c.jsonl", "C")
    write("data [v2]/.hidden/x.jsonl", "hidden")
    write("outside.jsonl", "outside")
    folder = Path("data [v2]")
    (folder / "a.csv").write_text("Problem;Answer\nA;1\n")
    (folder / "README.md").write_text("About")
    (folder / "more.txt").write_text("?")
    (folder / "~$a.xlsx").write_text("lock")
    for name, target in {"loop": "..", "again": "..", "up": "../..", "twin.csv": "../a.csv", "self": "self"}.items():
        (folder / "b" / name).symlink_to(target)
    problems = read("data [v2]")
    assert prompts(problems) == ["A", "C"]
    assert problems.notes == ["data [v2]: left out for their suffixes: 'more.txt', 'self'."]
    assert prompts(read("data [v2]/**/*.jsonl")) == ["C"]
    assert prompts(read(["outside.jsonl", Path("data [v2]/a.*"), ROWS])) == ["outside", "A", "A", "B"]


def test_a_folder_of_train_and_test_files_is_noted(read):
    write("data/train.jsonl", "A")
    write("data/test.jsonl", "B")
    assert "training and test files" in read("data").notes[0]
    assert read("data/train*").notes == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data/trian.jsonl", "no such file.*Did you mean 'data/train.jsonl'"),
        ("dta/train.jsonl", "no such file.*Did you mean 'data/train.jsonl'"),
        ("data/other", "data/other: no such file"),
        ("data/*.csv", "matches no file"),
        ("empty", "has no JSON"),
        ("", "empty"),
        ("http://127.0.0.1/a.csv", "Download the file"),
        ("hf://gsm8k", "hf://owner/name"),
        ([], "no problems"),
        (7, "this int"),
    ],
)
def test_a_wrong_source_is_explained(read, source, message):
    write("data/train.jsonl", "A")
    Path("empty").mkdir()
    with pytest.raises(InputError, match=message):
        read(source)


def test_python_objects_read_like_files(read, datasets):
    expected = read("a.json", json.dumps(ROWS))
    dataset = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(test=dataset.select([0]), train=dataset)
    splits.save_to_disk("saved")
    frame = pd.DataFrame(ROWS)
    sources = [ROWS, iter(ROWS), frame, frame.to_dict("list"), pa.Table.from_pylist(ROWS), splits, "saved"]
    for source in [*sources, dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset()]:
        problems = read(source)
        assert (list(problems), problems.digest) == (list(expected), expected.digest)
    assert prompts(read("saved", split="test")) == ["A"]
    assert prompts(read(dataset.select([1, 0]))) == ["B", "A"]


def test_values_of_numpy_and_pandas_become_json(read):
    row = {"question": np.str_("Q"), "answer": np.float32(0.1), "a": np.arange(2), "b": pd.NA, "c": Decimal("1.50")}
    problem = read([row | {"d": float("nan"), "e": pd.Timestamp("2024-01-02"), "f": {2, 1}, "g": b"x"}])[0]
    assert problem.reference == "0.1"
    assert json.loads(json.dumps(problem.columns, allow_nan=False)) == {
        **{"answer": 0.1, "a": [0, 1], "b": None, "c": "1.50"},
        **{"d": None, "e": "2024-01-02 00:00:00", "f": [1, 2], "g": "x"},
    }
    with pytest.raises(InputError, match="the data frame, row 2: the answer"):
        read(pd.DataFrame({"question": ["A", "B"], "answer": [1, None]}))


@pytest.mark.parametrize("limit", [hub.MAX_DOWNLOAD, 0])
def test_a_hub_name_gives_its_configuration_and_split(read, datasets, monkeypatch, limit):
    Path("repository").mkdir()
    pd.DataFrame(ROWS).to_parquet("repository/train.parquet")
    pd.DataFrame(ROWS[1:]).to_parquet("repository/test.parquet")
    features = [{"name": name, "dtype": "string" if name == "question" else "int64"} for name in ROWS[0]]
    files = [{"split": split, "path": f"{split}.parquet"} for split in ("train", "test")]
    card = {
        "configs": [{"config_name": "main", "data_files": files}],
        "dataset_info": [{"config_name": "main", "features": features, "download_size": 1}],
    }
    Path("repository/README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    monkeypatch.setattr(hub, "MAX_DOWNLOAD", limit)
    for name in ("load_dataset", "load_dataset_builder"):
        real = getattr(datasets, name)
        local = {"owner/name": "repository"}
        monkeypatch.setattr(datasets, name, lambda path, *a, real=real, local=local, **k: real(local[path], *a, **k))
    assert prompts(read("owner/name", columns=())) == ["A", "B"]
    assert prompts(read("hf://owner/name:main@test")) == ["B"]
    with pytest.raises(InputError, match=r"cannot be loaded.*dev"):
        read("hf://owner/name", split="dev")


def test_a_bare_name_that_is_neither_path_nor_data_set_says_both(read, datasets, monkeypatch):
    with pytest.raises(InputError, match=r"dta/train: no such file or folder. As a hub data set, it cannot be loaded"):
        read("dta/train")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"dta/train: no such file.*'hub' extra"):
        read("dta/train")


def test_a_mistyped_path_asks_a_failing_hub_only_once(read, datasets, monkeypatch):
    asked = []

    class Unavailable(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), Unavailable) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        with pytest.raises(InputError, match="dta/train: no such file or folder"):
            read("dta/train")
        server.shutdown()
    assert sum("dta/train" in path for path in asked) == 1


def test_text_files_load_no_heavy_library(read):
    write("a.jsonl", "A")
    code = "import sys, solorl.tasks.files as f; f.load_problems('a.jsonl', f.FileOptions()); print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "solorl.tasks.files" in loaded
    assert not loaded & {"torch", "transformers", "pandas", "pyarrow", "openpyxl", "datasets", "sympy"}


def test_a_set_is_a_sequence_across_its_blocks(read):
    problems = read([{"question": f"Q{index}", "answer": index} for index in range(100)])
    assert [problems[index].reference for index in (0, 99, 32, np.int64(31), -1)] == ["0", "99", "32", "31", "99"]
    assert problems[30:70] == list(problems)[30:70] == pickle.loads(pickle.dumps(problems))[30:70]
    assert problems.where(-1) == "the list, row 100"
    with pytest.raises(IndexError):
        problems[100]


def test_duplicates_share_a_key_get_their_own_ids_and_are_reported(read):
    same = ["a b", " a\n b", [{"role": "user", "content": "a b"}]]
    problems = read([{"prompt": prompt, "answer": index // 2} for index, prompt in enumerate([*same, "ab"])])
    assert problems.keys.dtype == np.uint64
    assert problems.keys[0] == problems.keys[1] == problems.keys[2] != problems.keys[3]
    assert problems[0].id == "c8687a08aa5d6ed2"  # Journals hold ids, so they may never change.
    assert len({problem.id for problem in problems}) == 4
    assert problems.notes == [
        "Duplicates of an earlier prompt, all kept: 2. For example, the list, row 2 repeats the list, row 1.",
        "Duplicates with another answer: 1. For example, the list, row 3 repeats the list, row 1.",
    ]


def test_repeated_ids_are_made_unique(read):
    rows = [{"id": name, "question": f"Q{index}", "answer": 1} for index, name in enumerate(["a", "a#2", "a", "a#3"])]
    problems = read(rows, id_column="id")
    assert [problem.id for problem in problems] == ["a", "a#2", "a#3", "a#3#2"]
    assert "Repeats of the ids 'a'" in problems.notes[0]


def test_the_digest_follows_what_reaches_training_and_nothing_else(read):
    changed = [[ROWS[0], ROWS[1] | change] for change in ({"question": "C"}, {"answer": 2}, {"level": 4})]
    assert len({read(rows).digest for rows in [ROWS, ROWS[::-1], *changed]}) == 5
    assert read(ROWS, columns=()).digest == read(changed[2], columns=()).digest
    assert read(ROWS).digest == read("a.csv", "level,answer,question\n2,1,A\n3,9007199254740993,B\n").digest
