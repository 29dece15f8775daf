import errno
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solorl import durable
from solorl.errors import ModelLost


@pytest.fixture
def events(monkeypatch, tmp_path):
    """Every flush and rename, in order."""
    seen, replace, rename = [], os.replace, os.rename
    monkeypatch.setattr(durable, "sync", lambda path: seen.append(f"flush {path.relative_to(tmp_path)}"))
    for name, real in (("replace", replace), ("rename", rename)):
        monkeypatch.setattr(os, name, lambda old, new, real=real: (seen.append(f"to {Path(new).name}"), real(old, new)))
    return seen


def test_a_file_is_flushed_then_renamed_and_then_its_folder_is_flushed(tmp_path, events):
    durable.write_bytes(tmp_path / "new/file", b"data")
    assert events == ["flush .", "flush new/file.partial", "to file", "flush new"]


def test_a_folder_takes_its_name_only_once_all_of_it_is_flushed(tmp_path, events):
    with durable.write_folder(tmp_path / "saved") as partial:
        (partial / "file").write_text("data")
    assert events[1:] == ["flush saved.partial/file", "flush saved.partial", "to saved", "flush ."]


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "full")

    durable.write_bytes(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="full"):
        durable.write_bytes(tmp_path / "file", b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]


@pytest.mark.parametrize(
    ("raised", "caught"), [(Exception("No space (os error 28)"), OSError), (ModelLost("(os error 104)"), ModelLost)]
)
def test_a_failed_folder_keeps_the_old_one_and_its_error_has_a_type(raised, caught, tmp_path):
    durable.write_bytes(tmp_path / "saved/old", b"")
    with pytest.raises(caught), durable.write_folder(tmp_path / "saved") as partial:
        (partial / "new").touch()
        raise raised
    assert [path.name for path in tmp_path.rglob("*")] == ["saved", "old"]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.text("a\n\r\u2028\x85é"), min_size=1, max_size=4), st.integers(0, 200))
def test_rows_cut_at_any_byte_keep_their_whole_lines(tmp_path_factory, texts, cut):
    path, rows = tmp_path_factory.mktemp("rows") / "rows.jsonl", [{"text": text} for text in texts]
    path.write_bytes(kept := durable.encode_rows(rows)[:cut])
    whole = rows[: kept.count(b"\n")]
    assert durable.read_rows(path) == whole
    durable.append_rows(path, rows[len(whole) :])
    assert path.read_bytes() == durable.encode_rows(rows)


def test_lines_end_at_a_newline_only(tmp_path):
    (tmp_path / "rows").write_bytes('{"text": "a\u2028b\x85c"}\n'.encode())
    assert durable.read_rows(tmp_path / "rows") == [{"text": "a\u2028b\x85c"}]


@pytest.mark.parametrize("line", [b"{", b"", b"[]", b"\xff"])
def test_a_damaged_line_in_the_middle_is_named(line, tmp_path):
    (tmp_path / "rows").write_bytes(b"{}\n" + line + b"\n{}\n")
    with pytest.raises(durable.Damaged, match="line 2"):
        durable.read_rows(tmp_path / "rows")


def test_a_sealed_file_notices_any_changed_or_missing_byte(tmp_path):
    path, value = tmp_path / "record", {"loss": 0.1 + 0.2, "text": "a\n\ud800"}
    durable.write_sealed(path, value)
    assert durable.read_sealed(path) == value
    data = path.read_bytes()
    for place in range(len(data)):
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(durable.Damaged):
                durable.read_sealed(path)
