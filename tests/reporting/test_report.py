import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import solorl
from solorl import durable
from solorl.reporting import rollouts
from solorl.reporting.axes import Axis
from solorl.reporting.recipe_text import dotted
from solorl.store.formats import read_rollouts
from tests import runs
from tests.reporting.pages import HOSTILE, Page


def test_an_experiment_opens_with_its_verdict_and_has_every_part(experiment, finished_experiment):
    page = Page(experiment)
    assert [name for name in page.sections() if name != "diagnosis"] == [
        "verdict",
        "learning",
        "baseline",
        "health",
        "time",
        "checks",
        "items",
        "rollouts",
        "recipe",
    ]
    (comparison,) = finished_experiment.comparisons
    assert comparison.sentence in page.text
    assert f"[{100 * comparison.low:+.2f}, {100 * comparison.high:+.2f}]" in page.text
    assert "preflight checks passed" in page.text and "pass@2" in page.text


def test_training_leaves_the_reports_that_the_files_alone_give_anywhere(experiment, finished_experiment):
    written = sorted(finished_experiment.folder.rglob("report.html"))
    assert len(written) == 5
    for page in written:
        copy = experiment / page.relative_to(finished_experiment.folder)
        copy.unlink()
        assert solorl.report(copy.parent).read_bytes() == page.read_bytes()
        assert str(finished_experiment.folder) not in page.read_text()


@pytest.mark.parametrize("measure", ["Training reward", "Held-out score"])
@pytest.mark.parametrize("against", ["rollouts", "seconds"])
def test_every_seed_has_a_curve_and_every_arm_their_mean(experiment, measure, against):
    lines = Page(experiment).lines(f"{measure} against {against}")
    assert len(lines) == 6
    for arm in ("grpo", "kernel"):
        seeds = [lines[f"{arm}, seed {seed}"] for seed in (0, 1)]
        np.testing.assert_allclose(lines[f"{arm}, mean of 2 seeds"], np.mean(seeds, axis=0), atol=0.11)


def test_a_curve_stands_where_its_axis_says(run):
    page = Page(run)
    svg = page.source.partition('aria-label="Training reward against rollouts"')[2].partition("</svg>")[0]
    ticks = np.array(re.findall(r'd="M\S+ (\S+)H[^>]*><text[^>]*>(.*?)<', svg), float)
    (points,) = page.lines("Training reward against rollouts").values()
    drawn = np.polyval(np.polyfit(*ticks.T, 1), [y for _, y in points])
    np.testing.assert_allclose(drawn, [row["reward_mean"] for row in runs.rows(run / "metrics.jsonl")], atol=1e-3)


def test_the_viewer_holds_exactly_the_items_on_which_arms_disagree(experiment):
    def totals(arm):
        seeds = [runs.rows(path) for path in (experiment / arm).glob("*/eval.jsonl")]
        return {rows[0]["item_id"]: sum(row["value"] for row in rows) for rows in zip(*seeds, strict=True)}

    grpo, kernel = totals("grpo"), totals("kernel")
    differing = {item for item in grpo if grpo[item] != kernel[item]}
    assert differing and {item["id"] for item in Page(experiment).data["items"]} == differing


def test_markup_stays_text_and_nothing_is_loaded(experiment, run):
    (run / "summary.json").unlink()
    durable.write_json(run / "failure.json", {"error": "RewardError", "message": HOSTILE})
    for page in (Page(experiment), Page(run)):
        assert HOSTILE in page.text
        assert all(rollout["text"].startswith(HOSTILE) for rollout in page.data["rollouts"])
        assert [tag for tag, _ in page.tags if tag in ("script", "img")] == ["script", "script"]
        links = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
        assert [link for link in links if not link.startswith("#")] == ["data:,"]


def test_a_run_can_be_reported_while_it_trains(tiny_model, tmp_path):
    pages = []

    def reporting(completion_ids, **_):
        pages.append(Page(tmp_path))
        return runs.low_ids(completion_ids)

    solorl.train(runs.recipe(tiny_model), tmp_path, rewards=reporting, quiet=True)
    assert [len(page.data["rollouts"]) for page in pages] == [0, 0, 8, 16, 24]
    assert all("Not finished" in page.text for page in pages)
    assert "The mean score went from" in (tmp_path / "report.html").read_text()


def test_a_failed_run_leaves_a_report_with_the_cause(tiny_model, tmp_path):
    def broken(completions, **_):
        raise KeyError("the column is gone")

    with pytest.raises(solorl.RunError):
        solorl.train(runs.recipe(tiny_model), tmp_path, rewards=broken, quiet=True)
    assert "the column is gone" in (tmp_path / "report.html").read_text()


def test_a_report_that_cannot_be_written_costs_the_run_nothing(tiny_model, tmp_path, capsys):
    def blocking(completion_ids, **_):
        (tmp_path / "report.html").mkdir(exist_ok=True)
        return runs.low_ids(completion_ids)

    assert solorl.train(runs.recipe(tiny_model), tmp_path, rewards=blocking, quiet=True).summary["steps"] == 3
    assert "was not written" in capsys.readouterr().err


def flip_scores(run):
    rows = [row | {"value": row["value"] / 2 + 0.01} for row in runs.rows(run / "eval.jsonl")]
    durable.write_bytes(run / "eval.jsonl", durable.encode_rows(rows))


DAMAGE = {
    "a run is missing": shutil.rmtree,
    "a run is not finished": lambda run: (run / "summary.json").unlink(),
    "an evaluation is cut short": lambda run: (run / "eval.jsonl").write_text('{"item_id": "1", "val'),
    "scores were edited": flip_scores,
    "metrics are damaged": lambda run: (run / "metrics.jsonl").write_text("\0\0\n"),
    "the verdict is damaged": lambda run: (run.parents[1] / "verdict.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_no_verdict_is_shown_that_the_files_do_not_bear_out(experiment, run, finished_experiment, damage):
    DAMAGE[damage](run)
    page = Page(experiment)
    assert "No verdict" in page.text and finished_experiment.comparisons[0].sentence not in page.text
    assert "grpo, seed 1" in page.lines("Training reward against rollouts")


def test_a_torn_line_and_a_damaged_journal_leave_the_rest_readable(run):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    (run / "journal/000002.prepare").write_text("?")
    page = Page(run)
    assert {rollout["step"] for rollout in page.data["rollouts"]} == {1, 3}
    assert "damaged at step 2" in page.text


def test_scores_beyond_one_are_not_percentages(tiny_model, tmp_path):
    result = solorl.evaluate(runs.recipe(tiny_model), tmp_path, rewards=lambda completions: [2.5] * len(completions))
    assert "The mean score is 2.5 on 6 held-out items" in Page(tmp_path).text
    assert "Mean score 2.5 on 6 items" in str(result)


def test_ten_thousand_steps_of_long_replies_stay_under_ten_megabytes(run, monkeypatch):
    row, batch = runs.rows(run / "metrics.jsonl")[0], durable.read_sealed(run / "journal/000001.prepare")
    rows = [row | {"step": step, "reward_mean": step % 97 / 97} for step in range(1, 10_001)]
    durable.write_bytes(run / "metrics.jsonl", durable.encode_rows(rows))
    # These characters take 6 and 4 bytes in the page.
    long = "<\N{GRINNING FACE}" * 4000
    batch["rollouts"] = [rollout | {"text": long, "question": long} for rollout in batch["rollouts"]]
    durable.write_sealed(run / "journal/000001.prepare", batch)
    monkeypatch.setattr(rollouts, "read_rollouts", lambda folder, step: read_rollouts(folder, 1))
    item, summary = runs.rows(run / "eval.jsonl")[0], json.loads((run / "summary.json").read_text())
    for name, value in (("evaluations/000000.jsonl", 0), ("eval.jsonl", 1)):
        items = [item | {"item_id": str(n), "value": value, "completion": long[:1000]} for n in range(1319)]
        durable.write_bytes(run / name, durable.encode_rows(items))
    durable.write_json(run / "summary.json", summary | {"eval_items": 1319})

    page = Page(run)
    assert (run / "report.html").stat().st_size < 10_000_000
    assert len(page.data["rollouts"]) >= 40 and len(page.data["items"]) >= 100
    assert "1,319 held-out items, of which" in page.text and "the mean of 50 steps" in page.text


@pytest.mark.parametrize("name", ["missing", "empty", "foreign"])
def test_a_folder_without_a_run_is_refused_and_left_alone(tmp_path, name):
    (tmp_path / "empty").mkdir()
    durable.write_json(tmp_path / "foreign/manifest.json", {"name": "a web app"})
    with pytest.raises(solorl.InputError, match=name):
        solorl.report(tmp_path / name)
    assert not list(tmp_path.rglob("report.html*"))


def test_a_recipe_is_shown_without_folders_servers_or_credentials():
    recipe = {
        "task": {"train": "/home/ada/train.csv", "rewards": ["math", "/home/ada/judge.py:judge"]},
        "backend": {"base_url": "http://ada:word@127.0.0.1"},
        "baseline": {"api_key": "abc", "max_tokens": 5},
    }
    assert dotted(recipe) == {
        "task.train": "train.csv",
        "task.rewards": ["math", "judge.py:judge"],
        "baseline.max_tokens": 5,
    }


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=3))
@example([1.0, 1.0000001])
@example([0.0, 1.4e-4])
@example([5e-324])
def test_an_axis_holds_any_values_between_distinct_labels(values):
    axis = Axis.around("", values, 0, 100)
    labels = [label for _, label in axis.ticks]
    assert all(0 <= axis.place(value) <= 100 for value in values)
    assert 2 <= len(set(labels)) == len(labels) <= 12
