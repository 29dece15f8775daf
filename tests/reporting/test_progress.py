"""What commands show while they work. Each backend call is held until a line about it is out."""

import io
import re
import sys
import threading

import pytest

import solorl
from solorl.reporting import progress as display
from tests import runs
from tests.training import faulty, folders


class Log(io.StringIO):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()
        self.seen = []

    def write(self, text):
        with self.changed:
            self.changed.notify_all()
            return super().write(text)

    def awaiting(self, pattern):
        def hold():
            with self.changed:
                shown = self.changed.wait_for(lambda: re.search(pattern, self.getvalue(), re.MULTILINE), 60)
                assert shown, f"{pattern} is not in {self.getvalue()[-2000:]}"
            self.seen.append(pattern)

        return hold


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(faulty.Faulty, "script", faulty.Script())
    return faulty.Faulty.script


@pytest.fixture
def shows(script, monkeypatch, capsys):
    """Runs a command, which must show each pattern at the end of the backend's call that is its key."""

    def run(command, patterns):
        log = Log()
        script.after |= {cue: log.awaiting(pattern) for cue, pattern in patterns.items()}
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", log)
            patch.setattr(display, "SILENT_SECONDS", 0.05)
            command()
        assert sorted(log.seen) == sorted(patterns.values())
        assert not capsys.readouterr().out

    return run


@pytest.mark.parametrize("backend", [faulty.Faulty, faulty.Remote])
def test_every_long_part_of_a_run_is_shown_and_no_result_changes(tiny_model, tmp_path, shows, backend):
    recipe = runs.recipe(tiny_model, steps=1, backend__type=backend, evaluation__samples=2)
    patterns = {
        ("open", 1): r"^run: loading the model  \dm\d\ds so far$",
        ("evaluate", 1): r"^run: evaluating  6 of 6 items  \d+ tokens  ",
        ("sample", 1): r"^run: step 1, sampling and grading  8 of 8 rollouts  \d+ tokens  ",
        ("update", 1): r"^run: step 1, updating  8 of 8 sequences  ",
        ("save", 1): r"^run: saving a checkpoint  ",
        ("sample", 2): r"^run: sampling for pass@k  12 of 12 rollouts  ",
        ("export", 1): r"^run: saving the weights  ",
    }
    shows(lambda: solorl.train(recipe, tmp_path / "run"), patterns)
    folders.train(recipe, tmp_path / "unwatched")
    assert runs.outcome(tmp_path / "run") == runs.outcome(tmp_path / "unwatched")


def test_a_replay_is_shown(tiny_model, tmp_path, script, shows):
    recipe = runs.recipe(tiny_model, steps=2, backend__type=faulty.Faulty)
    folders.killed(script, ("update", 2), recipe, tmp_path / "run")
    shows(lambda: solorl.train(recipe, tmp_path / "run"), {("update", 1): "^run: replaying step 1 of 1  8 of 8 seq"})


def test_eval_and_check_are_shown(tiny_model, tmp_path, script, shows):
    recipe = runs.recipe(tiny_model, backend__type=faulty.Faulty)
    shows(lambda: solorl.evaluate(recipe, tmp_path / "eval"), {("evaluate", 1): "^eval: evaluating  6 of 6 items"})
    script.reset()
    shows(lambda: solorl.check(recipe), {("open", 2): "^preflight of run, loading the model  "})


def test_runs_side_by_side_each_have_their_line(tiny_model, tmp_path, shows):
    keys = dict(steps=1, backend__type=faulty.SideBySide, arms={"a": {}, "b": {}}, experiment__preflight=False)
    both = r"^([ab])/seed-0: step 1, sampling.* 8 of 8 .*\n(?!\1)[ab]/seed-0: step 1, sampling.* 8 of 8 "
    # A call's cue is its number as it begins, and the first is held, so the second is the other run's.
    patterns = {("sample", 1): both, ("sample", 2): both}
    shows(lambda: solorl.compare(runs.recipe(tiny_model, **keys), tmp_path), patterns)


def test_quiet_shows_nothing_however_long_the_work(tiny_model, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(display, "SILENT_SECONDS", 0.0)
    task = {"name": "largest", "train_size": 8, "eval_size": 2}
    solorl.evaluate(runs.recipe(tiny_model, task=task), tmp_path, quiet=True)
    assert tuple(capfd.readouterr()) == ("", "")


@pytest.mark.parametrize(
    ("rewards", "figures"),
    [
        ("math", r"accuracy \d+\.\d%  cut off \d+%"),
        ("first_integer", r"accuracy \d+\.\d%"),
        (f"{runs.__file__}:low_ids", r"cut off \d+%"),
    ],
)
def test_a_step_shows_the_figures_that_mean_something(tiny_model, tmp_path, monkeypatch, capsys, rewards, figures):
    monkeypatch.setattr(display, "SILENT_SECONDS", 3600.0)
    solorl.train(runs.recipe(tiny_model, steps=1, task__rewards=[rewards]), tmp_path)
    log = capsys.readouterr().err
    assert re.search(rf"step 1/1  reward \S+  {figures}  \S+ tokens/s", log)
    assert "so far" not in log
