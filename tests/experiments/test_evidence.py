"""Real experiments on a tiny model, and the verdicts that their files give."""

import json
import math
import os
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import solorl
from solorl.cli.main import app
from solorl.experiments.compare import run_experiment
from solorl.experiments.evidence import judge
from solorl.recipes.loading import load_recipe
from solorl.results import ExperimentResult
from solorl.training.run import Context
from solorl.training.stopping import Stop
from tests import runs

ARMS = {"groups": {"group_size": 4, "baseline.type": "group"}, "kernel": {}, "mean": {"baseline.type": "batch_mean"}}
TWO_ARMS = {"groups": ARMS["groups"], "kernel": {}}
STUDY = {
    "arms": ARMS,
    "experiment.seeds": [0, 1],
    "experiment.contrasts.single": {"kernel": 0.5, "mean": 0.5, "groups": -1},
    "evaluation": {"every": 2, "samples": 4, "by": ["size"]},
}


def read(path):
    return json.loads(path.read_text())


def values(path):
    return np.array([row["value"] for row in runs.rows(path)])


def area(run, unit, amount, steps):
    """Of the mean curve, on a fine grid."""
    spent = np.cumsum([0, *(row[unit] for row in runs.rows(run / "metrics.jsonl"))])[steps]
    curve = [values(run / f"evaluations/{step:06d}.jsonl").mean() for step in steps]
    return np.interp((np.arange(10**5) + 0.5) * amount / 10**5, spent, curve).mean()


@pytest.fixture(scope="module")
def compare(tiny_model):
    def run(folder, *layers, seconds=None):
        rows = [row | {"size": "small" if number < 12 else "large"} for number, row in enumerate(runs.problems())]
        recipe = runs.recipe(tiny_model, arms=TWO_ARMS, task__train=rows, experiment__preflight=False)
        recipe |= {"task.rewards": [runs.starts_low], "task.eval_size": 12, "optimizer.lr": 0.05}
        # Not through `solorl.compare`, which also draws a report.
        return ExperimentResult(folder, run_experiment(load_recipe(recipe, *layers), folder, Context(Stop(seconds))))

    return run


@pytest.fixture(scope="module")
def _study(compare, tmp_path_factory):
    return compare(tmp_path_factory.mktemp("study"), STUDY).folder


@pytest.fixture
def study(_study, tmp_path):
    """This test's own copy of three arms and two seeds."""
    return shutil.copytree(_study, tmp_path / "study")


def test_the_verdict_follows_from_the_plan_and_the_score_files_alone(study):
    verdict = read(study / "verdict.json")
    for path in [path for path in study.rglob("*") if path.is_file()]:
        if path.name not in ("plan.json", "summary.json", "eval.jsonl"):
            path.unlink()
    assert judge(study) == verdict


def test_solorl_verdict_gives_the_same_comparison_from_the_score_files(study):
    sides = {"control": "groups", "treatment": "kernel"}
    files = [f"--{side}={study / arm}/seed-{seed}/eval.jsonl" for side, arm in sides.items() for seed in (0, 1)]
    again = json.loads(CliRunner().invoke(app, ["verdict", *files, "--comparisons=3", "--json"]).stdout)
    stored = read(study / "verdict.json")["comparisons"][0]
    assert (stored["method"], stored["about"], stored["seeds"], stored["items"]) == ("seeds", "methods", 2, 12)
    for key in again.keys() - {"control", "treatment", "sentence"}:
        assert again[key] == pytest.approx(stored[key]), key


def test_each_arm_meets_the_control_and_contrasts_share_alpha(study):
    means = {arm: np.mean([values(file) for file in study.glob(f"{arm}/*/eval.jsonl")]) for arm in ARMS}
    assert len(set(means.values())) > 1
    kernel, mean, single = comparisons = read(study / "verdict.json")["comparisons"]
    assert [(each["treatment"], each["control"]) for each in comparisons] == [
        ("kernel", "groups"),
        ("mean", "groups"),
        ("kernel and mean", "groups"),
    ]
    assert kernel["difference"] == pytest.approx(means["kernel"] - means["groups"])
    assert mean["difference"] == pytest.approx(means["mean"] - means["groups"])
    assert single["difference"] == pytest.approx((means["kernel"] + means["mean"]) / 2 - means["groups"])
    assert sum(each["alpha"] for each in comparisons) == pytest.approx(0.05)


def test_arms_get_equal_rollouts_and_every_cost_is_reported(study):
    arms = read(study / "verdict.json")["arms"]
    assert [arm["rollouts"] for arm in arms.values()] == [[24, 24]] * 3
    assert [arms[arm]["distinct_problems"] for arm in TWO_ARMS] == [[6, 6], [12, 12]]
    for key in ("computed_tokens", "seconds"):
        total = sum(row[key] for row in runs.rows(study / "kernel/seed-1/metrics.jsonl"))
        assert arms["kernel"][key][1] == pytest.approx(total)


def test_pass_at_k_and_accuracy_by_column_follow_from_the_rows(study):
    run = study / "groups/seed-0"
    summary, passes = (
        read(run / "summary.json"),
        [r["passes"] for r in runs.rows(run / "evaluations/sampled/000003.jsonl")],
    )
    assert any(0 < count < 4 for count in passes)
    expected = {str(k): np.mean([1 - math.comb(4 - count, k) / math.comb(4, k) for count in passes]) for k in (1, 2, 4)}
    assert summary["pass_at"] == pytest.approx(expected)
    small = [row["value"] for row in runs.rows(run / "eval.jsonl") if int(row["question"].split()[2]) < 12]
    assert summary["accuracy_by"]["size"]["small"] == {"accuracy": pytest.approx(np.mean(small)), "items": len(small)}
    assert summary["accuracy_by"]["size"]["large"]["items"] == 12 - len(small)


def test_the_area_is_that_under_the_learning_curves(compare, study):
    verdict = compare(study, STUDY, {"experiment.metric": "area"}).verdict
    areas = {arm: np.mean([area(run, "rollouts", 24, [0, 2, 3]) for run in (study / arm).iterdir()]) for arm in ARMS}
    first = verdict["comparisons"][0]
    assert (first["control_mean"], first["treatment_mean"]) == pytest.approx((areas["groups"], areas["kernel"]))
    assert verdict["plan_changes"] == ["metric was 'accuracy' and is now 'area'"]

    (study / "mean/seed-1/evaluations/000002.jsonl").unlink()
    with pytest.raises(solorl.RunError, match=r"mean/seed-1/evaluations/000002\.jsonl has 0 rows"):
        judge(study)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("summary.json", lambda lines: [], "is not complete"),
        ("eval.jsonl", lambda lines: lines[:-1], "11 of the 12 items"),
        ("eval.jsonl", lambda lines: [*lines, lines[0]], "13 rows"),
        (
            "eval.jsonl",
            lambda lines: [line.replace('tor_id": "', 'tor_id": "x') for line in lines],
            "another evaluator",
        ),
    ],
)
def test_no_verdict_comes_from_partial_evidence_even_if_all_runs_lack_the_same(study, name, damage, message):
    for path in study.glob(f"*/seed-*/{name}"):
        path.write_text("".join(damage(path.read_text().splitlines(keepends=True))))
    with pytest.raises(solorl.RunError, match=message):
        judge(study)


def test_a_plan_that_was_edited_by_hand_is_noticed(compare, study):
    plan = read(study / "plan.json")
    plan["terms"]["margin"] = 0.5
    (study / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(solorl.InputError, match="no longer matches its hash"):
        judge(study)
    assert compare(study, STUDY, {"experiment.margin": 0.5}).verdict["plan_changes"] == ["plan.json was edited"]


def test_later_changes_of_plan_show_in_the_verdict_even_when_undone(compare, tmp_path):
    first = compare(tmp_path, {"steps": 1}).verdict
    assert (first["plan_changes"], first["comparisons"][0]["about"]) == ([], "checkpoints")
    more = compare(tmp_path, {"steps": 1, "experiment.seeds": [0, 1]})
    assert more.verdict["plan_hash"] != first["plan_hash"]
    assert "The plan changed after training began (seeds was [0] and is now [0, 1])" in str(more)
    undone = compare(tmp_path, {"steps": 1}).verdict
    assert (undone["plan_hash"], len(undone["plan_changes"])) == (first["plan_hash"], 2)


def test_the_plan_is_hashed_before_training_and_is_free_to_change_until_then(compare, tmp_path):
    with pytest.raises(solorl.Stopped):
        compare(tmp_path, {"steps": 1, "experiment.margin": 0.5}, seconds=1e-6)
    assert read(tmp_path / "plan.json")["terms"]["margin"] == 0.5
    assert compare(tmp_path, {"steps": 1}).verdict["plan_changes"] == []


def test_a_budget_in_tokens_stops_each_arm_as_it_is_spent_and_bounds_the_area(compare, tmp_path):
    settings = {"budget": {"unit": "tokens", "amount": 700}, "experiment.metric": "area", "evaluation.every": 1}
    comparison, steps = compare(tmp_path, settings).verdict["comparisons"][0], {}
    for side, arm in (("control", "groups"), ("treatment", "kernel")):
        tokens = [row["computed_tokens"] for row in runs.rows(tmp_path / arm / "seed-0/metrics.jsonl")]
        assert sum(tokens[:-1]) < 700 <= sum(tokens)
        steps[arm] = list(range(len(tokens) + 1))
        expected = area(tmp_path / arm / "seed-0", "computed_tokens", 700, steps[arm])
        assert comparison[f"{side}_mean"] == pytest.approx(expected)
    assert len(steps["groups"]) > len(steps["kernel"])
    assert comparison["method"] == "betting"


def test_a_budget_in_seconds_stops_each_arm_as_it_is_spent(compare, tmp_path):
    compare(tmp_path, {"budget": {"unit": "seconds", "amount": 0.1}, "steps": 1})
    for arm in TWO_ARMS:
        seconds = [row["seconds"] for row in runs.rows(tmp_path / arm / "seed-0/metrics.jsonl")]
        assert sum(seconds[:-1]) < 0.1 <= sum(seconds)


def test_rollouts_that_a_filter_spends_count_against_the_budget(compare, tmp_path):
    compare(tmp_path, {"arms.kernel.curriculum": {"type": "pass_rate", "pool": 8, "samples": 4, "low": 0, "high": 1}})
    plain, filtered = (runs.rows(tmp_path / arm / "seed-0/metrics.jsonl") for arm in TWO_ARMS)
    assert [[row["rollouts"] for row in rows] for rows in (plain, filtered)] == [[8, 8, 8], [8 * 4 + 8]]


def test_scores_outside_the_bounds_still_get_a_verdict_that_says_so(compare, tmp_path):
    def wide(**columns):
        return [10 * value - 3 for value in runs.starts_low(**columns)]

    (comparison,) = compare(tmp_path, {"steps": 1, "task.rewards": [wide]}).comparisons
    assert comparison.bounds == (-3, 7)
    assert "outside experiment.bounds" in comparison.sentence


class Fragile(solorl.Baseline):
    def predict(self, rollouts):
        if os.environ.get("CRITIC_IS_DOWN"):
            raise ConnectionError("the critic is down")
        return [0.5] * len(rollouts)


def test_one_failed_run_costs_the_others_nothing_and_gives_no_verdict(compare, tmp_path, monkeypatch):
    settings, other = {"steps": 1, "arms.groups.baseline.type": Fragile}, tmp_path / "kernel/seed-0"
    monkeypatch.setenv("CRITIC_IS_DOWN", "1")
    with pytest.raises(solorl.RunError, match=r"1 of 2 runs failed.*groups/seed-0: the critic is down"):
        compare(tmp_path, settings)
    assert not (tmp_path / "verdict.json").exists()
    with pytest.raises(solorl.RunError, match="groups/seed-0 is not complete"):
        judge(tmp_path)
    written = (other / "summary.json").stat().st_mtime_ns

    monkeypatch.undo()
    assert compare(tmp_path, settings).verdict["plan_changes"] == []
    assert (other / "summary.json").stat().st_mtime_ns == written
