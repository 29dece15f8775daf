"""Runs without the display and the report, and what must be equal in two folders."""

import json
from pathlib import Path

import pytest

from solorl.experiments.compare import run_experiment
from solorl.recipes.loading import load_recipe
from solorl.training.run import Context, train_run
from solorl.training.setup import Setup
from tests import runs

ARMS = {"groups": {"group_size": 4, "baseline.type": "group"}, "kernel": {"optimizer.lr": 2e-2}}


def train(recipe, folder, context=None):
    return train_run(Setup(load_recipe(recipe)), folder, context or Context())


def compare(recipe, folder, context=None):
    return run_experiment(load_recipe(recipe), folder, context or Context())


def read(path):
    return json.loads(Path(path).read_text())


def files(folder):
    """Every file's bytes, by its path in `folder`."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def untouched(folder):
    """Differs after any write, even of the same bytes."""
    return files(folder), {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def results(folder):
    """All of a run or an experiment but its timings and the record of its interruptions."""
    found = {}
    for summary in sorted(folder.rglob("summary.json")):
        run = summary.parent
        found[run.relative_to(folder).as_posix()] = runs.outcome(run) | {
            "summary": {key: value for key, value in read(summary).items() if key not in ("seconds", "lost_rollouts")},
            "evaluations": files(run / "evaluations"),
            "journal": sorted(files(run / "journal")),
        }
    assert found
    if (folder / "plan.json").exists():
        found["verdict"] = read(folder / "verdict.json")
        for arm in found["verdict"]["arms"].values():
            del arm["seconds"]
    return found | {
        "leftovers": [path.name for path in folder.rglob("*") if path.match("*.partial") or path.match("failure.json")]
    }


class Killed(BaseException):
    """No `except Exception` sees it, so nothing is saved or recorded on its way out."""


def killed(script, cue, recipe, folder, command=train):
    """Run until just before the backend's call `cue`, such as `("update", 2)`, and then clear the script."""
    script.before[cue] = Killed()
    with pytest.raises(Killed):
        command(recipe, folder)
    script.reset()


def assert_a_kill_changes_nothing(script, cue, recipe, folder, whole):
    """Train in `whole`, and in `folder` with a kill before `cue`."""
    train(recipe, whole)
    script.reset()
    killed(script, cue, recipe, folder)
    train(recipe, folder)
    assert results(folder) == results(whole)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)
