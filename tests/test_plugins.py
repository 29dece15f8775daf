import sys
from collections import UserList

import pytest

from solorl import plugins
from solorl.errors import InputError


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "mine.py"


def test_an_edited_file_is_loaded_again_but_not_while_a_run_is_under_way(file):
    file.write_text("VALUE = 1")
    assert plugins.load(f"{file}:VALUE") == 1
    with plugins.pinned():
        file.write_text("VALUE = 2")
        assert plugins.load(f"{file}:VALUE") == 1
    assert plugins.load(f"{file}:VALUE") == 2


def test_a_file_imports_its_neighbours_also_inside_a_function(file):
    file.with_name("neighbour_at_the_top.py").write_text("A = 1")
    file.with_name("neighbour_inside.py").write_text("B = 2")
    file.write_text("from neighbour_at_the_top import A\ndef f():\n from neighbour_inside import B\n return A + B")
    assert plugins.load(f"{file}:f")() == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "there is no file"),
        ("def f(:", "failed with SyntaxError"),
        ("1 / 0", "failed with ZeroDivisionError"),
        ("import sys; sys.exit(3)", "failed with SystemExit"),
        ("def g(): ...", "defines no 'f'. It defines: g"),
    ],
)
def test_a_reference_that_does_not_load_is_bad_input(source, message, file):
    if source:
        file.write_text(source)
    with pytest.raises(InputError, match=message):
        plugins.load(f"{file}:f")


def test_only_a_files_path_is_anchored(tmp_path):
    assert plugins.anchor("mine.py:f", tmp_path) == f"{tmp_path / 'mine.py'}:f"
    assert plugins.anchor("package.module:f", tmp_path) == "package.module:f"


def test_an_unknown_type_names_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'kernel'"):
        plugins.check_type("kernal", ["group", "kernel"])


def test_runs_share_no_state_through_an_instance():
    mine = UserList([1])
    plugins.construct("key", mine, {}, UserList).append(2)
    assert mine == [1]


def test_a_class_gets_the_keys_of_its_table_and_must_be_of_the_right_kind():
    assert plugins.construct("key", "collections:UserList", {"initlist": [1]}, UserList) == [1]
    with pytest.raises(InputError, match="does not take the keys"):
        plugins.construct("key", UserList, {"size": 1}, UserList)
    with pytest.raises(InputError, match=r"must extend builtins\.dict"):
        plugins.construct("key", UserList, {}, dict)
