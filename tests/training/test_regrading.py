"""An earlier solorl is played by patching one rule, and by taking the rules' number out of the manifest."""

import json
from contextlib import contextmanager
from dataclasses import replace

import pytest

import solorl
from solorl.errors import InputError
from solorl.tasks.chat import Chat
from solorl.tasks.files import load
from solorl.tasks.grading import extraction
from solorl.tasks.grading.boxes import last_box
from solorl.tasks.prepared import PreparedTask
from tests import runs
from tests.training.folders import ARMS, compare, files, killed, read, results, train

ROWS = [row | {"answer": "6"} for row in runs.problems()]
HEDGE, PLAIN = r"\boxed{5} or \boxed{6}", r"So \boxed{6}"


@pytest.fixture
def saying(recipe, monkeypatch):
    """Makes a recipe whose every reply reads `text`."""
    reply = PreparedTask.reply

    def make(text, **overrides):
        monkeypatch.setattr(PreparedTask, "reply", lambda *arguments: replace(reply(*arguments), text=text))
        return recipe(**{"task__train": ROWS, "task__rewards": ["math"], **overrides})

    return make


@contextmanager
def earlier(folder, owner=extraction, name="boxed_answer", rule=last_box):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, rule)
        yield
    for path in folder.rglob("manifest.json"):
        path.write_text(json.dumps({key: value for key, value in read(path).items() if key != "grading"}))


def test_a_run_whose_grades_all_stand_ends_as_a_new_one_does(saying, out, script, tmp_path):
    with earlier(out):
        killed(script, ("sample", 3), saying(PLAIN), out)
    train(saying(PLAIN), out)
    train(saying(PLAIN), tmp_path / "new")
    assert results(out) == results(tmp_path / "new")


def test_a_run_with_a_grade_that_changed_stays_complete_and_says_why_it_cannot_go_on(saying, out):
    with earlier(out):
        summary = train(saying(HEDGE), out)
    before = files(out)
    assert train(saying(HEDGE), out) == summary
    with pytest.raises(InputError, match=r"step 1, the reply .*boxed\{5\} or.* row \d+ got \S+ from math and now gets"):
        train(saying(HEDGE, steps=4), out)
    assert files(out) == before
    assert summary["accuracy"] == 1
    assert solorl.report(out).is_file()


def test_an_evaluation_is_not_finished_by_other_rules(saying, out):
    with earlier(out):
        solorl.evaluate(saying(HEDGE), out, quiet=True)
    assert solorl.evaluate(saying(HEDGE), out, quiet=True).accuracy == 1
    (out / "summary.json").unlink()
    (out / "eval.jsonl").write_text(json.dumps(runs.rows(out / "eval.jsonl")[0]) + "\n")
    with pytest.raises(InputError, match=r"in eval\.jsonl, the reply .* got 1 and now gets 0"):
        solorl.evaluate(saying(HEDGE), out, quiet=True)


def test_an_experiment_does_not_compare_runs_under_different_rules(saying, out):
    def experiment(*seeds):
        return saying(HEDGE, steps=1, arms=ARMS, experiment={"seeds": list(seeds), "preflight": False})

    with earlier(out):
        compare(experiment(0), out)
    before = files(out)
    with pytest.raises(InputError, match="seed-0 was graded by the rules of an earlier solorl"):
        compare(experiment(0, 1), out)
    assert files(out) == before


def test_a_reward_function_that_would_see_other_text_stops_the_run(recipe, out):
    with earlier(out, Chat, "decode", lambda *_: "no tags"):
        train(recipe(steps=1), out)
    with pytest.raises(InputError, match=r"'no tags' .* now reaches the reward functions as"):
        train(recipe(steps=2), out)


def test_an_answer_that_is_read_differently_is_named(recipe, out):
    rows = [row | {"answer": r"They are \boxed{5} and \boxed{6}."} for row in ROWS]
    with earlier(out, load, "final_answer"):
        train(recipe(steps=1, task__train=rows), out)
    with pytest.raises(InputError, match=r"the answer '6' for .*row \d+, which now reads '5, 6'"):
        train(recipe(steps=2, task__train=rows), out)
