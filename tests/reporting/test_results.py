"""Results as a terminal and a notebook show them."""

import html

from solorl.results import CheckResult, RunResult
from tests import runs
from tests.reporting.pages import HOSTILE


def test_an_experiment_shows_its_arms_and_its_verdict(finished_experiment):
    (comparison,), page = finished_experiment.comparisons, finished_experiment._repr_html_()
    assert comparison.sentence in repr(finished_experiment) == str(finished_experiment)
    assert html.escape(comparison.sentence) in page
    assert "<th>by seed</th>" in page and "<td>kernel</td>" in page


def test_a_run_shows_its_accuracy_and_escapes_a_column(run):
    summary = {"accuracy": 0.5, "accuracy_before": 0.25, "eval_items": 4, "steps": 3, "rollouts": 24, "seconds": 1234.5}
    summary["measure"] = "accuracy"
    result = RunResult(run, summary | {"accuracy_by": {"topic": {HOSTILE: {"accuracy": 0.5, "items": 4}}}})
    assert repr(result).startswith("Accuracy 50.0% on 4 items, from 25.0%, after 3 steps, 24 rollouts and 1,234 s")
    assert html.escape(HOSTILE) in result._repr_html_() and "<script" not in result._repr_html_()
    assert result.metrics == runs.rows(run / "metrics.jsonl")


def test_a_failed_check_shows_its_advice():
    check = {"arm": "a", "name": "gap", "value": None, "threshold": "<= 1", "status": "fail", "detail": ""}
    shown = str(CheckResult(False, [check | {"advice": "Lower it."}], {"a": 90}))
    assert "not finite" in shown and "a, gap: Lower it." in shown and "1.5 minutes" in shown
