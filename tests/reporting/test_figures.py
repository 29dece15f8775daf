"""A figure is named for what it is, wherever it is shown."""

import json
import re

import pytest

import solorl
from solorl import durable
from solorl.experiments.scores import read_scores
from solorl.experiments.verdict import decide
from solorl.results import RunResult
from tests import runs
from tests.reporting.pages import Page
from tests.training.folders import ARMS

ROWS = [{"question": f"Name {n}.", "answer": str(n), "number": n, "odd": n % 2} for n in range(8)]


def tidy(number):
    return [0.5] * len(number)


def small(number):
    return [float(n < 2) for n in number]


def small_if_even(number):
    return [None if n % 2 else float(n < 2) for n in number]


@pytest.fixture
def recipe(tiny_model):
    rows = {"task__eval": ROWS, "task__train": [row | {"question": f"Say {row['number']}."} for row in ROWS]}
    return lambda **keys: runs.recipe(tiny_model, steps=1, **rows, task__eval_size=8, **keys)


def test_a_sum_of_terms_is_a_score_and_each_term_has_its_mean(recipe, tmp_path, capsys):
    result = solorl.train(recipe(evaluation__samples=2), tmp_path / "run", rewards=[small, tidy])
    assert result.summary["terms"] == {"small": {"mean": 0.25, "items": 8}, "tidy": {"mean": 0.5, "items": 8}}
    assert (result.summary["measure"], result.accuracy, result.summary["sampled_score"]) == ("score", 0.75, 0.75)
    card = (solorl.export(result.folder, tmp_path / "model") / "README.md").read_text().partition("## Recipe")[0]
    for text in (str(result), card, Page(result.folder).text.partition("Every key")[0]):
        assert "0.75" in text and "tidy" in text
        assert re.findall(r".{0,40}(?:ccuracy|pass@|75\.0%).{0,40}", text) == []
    assert "score 0.75 at step 1" in capsys.readouterr().err

    before_measures = {key: value for key, value in result.summary.items() if key != "measure"}
    text = str(RunResult(result.folder, before_measures | {"pass_at": {"1": 0.25}}))
    assert text.startswith("Mean score 0.75") and "pass@" not in text


@pytest.mark.parametrize(("judge", "shown"), [("small", "Accuracy 25.0% on 8"), ("tidy", "Mean score 0.5 on 8")])
def test_only_a_judge_of_right_and_wrong_gives_an_accuracy(judge, shown, recipe, tmp_path):
    result = solorl.evaluate(recipe(task__eval_reward=judge), tmp_path, rewards=[small, tidy], quiet=True)
    assert str(result).startswith(shown)


def test_items_without_a_score_are_counted_apart(recipe, tmp_path):
    keys = dict(task__eval_reward="small_if_even", evaluation__samples=2, evaluation__by=["odd"])
    result = solorl.evaluate(recipe(**keys), tmp_path, rewards=[small_if_even, tidy], quiet=True)
    summary = result.summary
    assert (summary["accuracy"], summary["ungraded_items"], summary["pass_at"]["2"]) == (0.25, 4, 0.25)
    assert summary["terms"]["small_if_even"] == {"mean": 0.25, "items": 4}
    assert summary["accuracy_by"]["odd"] == {"0": {"accuracy": 0.25, "items": 4}}
    assert "25.0% on 4 items (4 more got no score)" in str(result)
    assert "(4 more got no score)" in Page(tmp_path).text


def test_an_evaluation_that_is_resumed_has_each_items_terms_once(recipe, tmp_path):
    whole = solorl.evaluate(recipe(), tmp_path, rewards=[small, tidy], quiet=True).summary
    terms = runs.rows(tmp_path / "eval-terms.jsonl")
    (tmp_path / "eval.jsonl").write_bytes(durable.encode_rows(runs.rows(tmp_path / "eval.jsonl")[:3]))
    assert solorl.evaluate(recipe(), tmp_path, rewards=[small, tidy], quiet=True).summary == whole
    assert runs.rows(tmp_path / "eval-terms.jsonl") == terms


def test_a_verdict_leaves_out_items_without_a_score(recipe, tmp_path):
    result = solorl.compare(recipe(arms=ARMS, experiment__preflight=False), tmp_path, rewards=small_if_even, quiet=True)
    (comparison,) = result.comparisons
    assert (comparison.items, comparison.control_mean) == (4, 0.25)
    assert "leaves out 4 more" in comparison.sentence and "leaves out 4 more" in Page(tmp_path).text


def test_so_does_one_from_files(tmp_path):
    values = {"a": [1, 0, None, 1], "b": [None, 1, 1, 1]}
    for name, side in values.items():
        rows = [{"item_id": n, "value": v or 0, "ungraded": v is None} for n, v in enumerate(side)]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arms = {name: [read_scores(tmp_path / f"{name}.jsonl")] for name in values}
    comparison = decide(arms, {"b": 1, "a": -1}, control="a", treatment="b")
    assert (comparison.items, comparison.difference) == (2, 0.5)
