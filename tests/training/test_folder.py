import errno
import itertools
import os
import resource
import subprocess
import sys

import pytest

from solorl import durable
from solorl.errors import InputError, RunError
from tests.training.folders import ARMS, compare, read, results, train, untouched

HOLD = """
import pathlib, sys
from solorl.store.folder import claim
with claim(pathlib.Path(sys.argv[1]), sys.argv[2]):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(("command", "kind"), [(train, "run"), (compare, "experiment")])
def test_a_second_writer_is_told_who_holds_the_folder_until_that_one_dies(command, kind, recipe, out):
    with subprocess.Popen([sys.executable, "-c", HOLD, out, kind], stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline() == b"held\n"
        before = untouched(out)[0]
        with pytest.raises(InputError, match=f"being written by process {holder.pid} on"):
            command(recipe(steps=1, arms=ARMS), out)
        assert untouched(out)[0] == before
        holder.kill()
    assert command(recipe(steps=1, arms=ARMS), out)


@pytest.mark.parametrize("command", [train, compare])
@pytest.mark.parametrize(
    ("name", "text"),
    [("thesis.tex", "x"), (".env", "x"), ("final/a", "x"), ("manifest.json", '{"name": "app"}'), ("plan.json", "[")],
)
def test_someone_elses_files_are_never_written_over(command, name, text, recipe, out):
    durable.write_bytes(out / name, text.encode())
    before = untouched(out)
    with pytest.raises(InputError, match="holds other files"):
        command(recipe(arms=ARMS), out)
    assert untouched(out) == before


@pytest.mark.parametrize("place", ["file", "file/run", "x" * 300, "broken-link/run"], ids=lambda place: place[:20])
def test_a_place_that_cannot_be_a_folder_is_bad_input(place, recipe, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "broken-link").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match="Choose another --out"):
        train(recipe(), tmp_path / place)


def test_the_folder_of_another_command_is_refused(recipe, finished):
    with pytest.raises(InputError, match="holds the output of `solorl train`"):
        compare(recipe(arms=ARMS), finished)


def test_a_newer_format_is_refused(recipe, finished):
    durable.write_json(finished / "manifest.json", {"format": 2})
    before = untouched(finished)
    with pytest.raises(InputError, match=r"format 2.*upgrade solorl"):
        train(recipe(), finished)
    assert untouched(finished) == before


@pytest.mark.parametrize("text", [None, "", "{}", '{"format": 1, "kind": "run"}'])
def test_a_damaged_manifest_is_named(text, recipe, finished):
    manifest = finished / "manifest.json"
    manifest.unlink() if text is None else manifest.write_text(text)
    with pytest.raises(durable.Damaged, match=r"manifest\.json"):
        train(recipe(), finished)


def test_a_failure_leaves_its_cause_and_timings_but_no_secret(recipe, out, script, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "made-up-for-this-test")
    script.before["update", 3] = RuntimeError("refused made-up-for-this-test")
    with pytest.raises(RuntimeError):
        train(recipe(), out)
    failure = read(out / "failure.json")
    assert (failure["error"], failure["message"]) == ("RuntimeError", "refused <SERVICE_API_KEY>")
    assert failure["steps_done"] == 2
    assert failure["seconds"] > failure["last_step"]["update_seconds"] > 0
    assert "made-up" not in failure["traceback"]
    train(recipe(), out)
    assert not (out / "failure.json").exists()


@pytest.mark.parametrize("limit", [1_000, 6_000, 20_000])
def test_a_write_that_the_system_cuts_short_is_explained_and_the_run_resumes(limit, recipe, out, expected):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(RunError, match=r"The disk is full.*Make room"):
            train(recipe(), out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    train(recipe(), out)
    assert results(out) == expected


@pytest.mark.parametrize("stride", [19, pytest.param(3, marks=pytest.mark.slow)])
def test_a_disk_that_fills_at_any_write_is_explained_and_the_run_resumes(stride, recipe, out, expected, monkeypatch):
    def fsync(descriptor):
        if next(flushes) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    for full_at in itertools.count(0, stride):
        flushes, room, folder = itertools.count(), full_at, out / str(full_at)
        try:
            train(recipe(), folder)
            break
        except RunError as error:
            assert "The disk is full" in str(error)
        room = sys.maxsize
        train(recipe(), folder)
        assert results(folder) == expected
    assert full_at > 40
