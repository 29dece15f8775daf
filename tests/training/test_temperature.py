"""`sampling.target_entropy` in whole runs."""

import pytest

import solorl
from tests import runs
from tests.training.folders import assert_a_kill_changes_nothing


def test_sampler_learner_teacher_and_start_share_each_steps_temperature(tiny_model, tmp_path):
    keys = dict(sampling__target_entropy=0.3, optimizer__lr=0, teacher__name=tiny_model, loss__kl_penalty=0.1)
    rows = solorl.train(runs.recipe(tiny_model, **keys), tmp_path, quiet=True).metrics
    assert [row["temperature"] for row in rows] == pytest.approx([0.6, 0.48, 0.4])
    assert max(abs(row[key]) for row in rows for key in ("logprob_gap", "teacher_kl", "kl")) < 1e-4


@pytest.mark.parametrize(("lowest", "expected"), [(0.5, [0.6, 0.5, 0.5]), (0.8, [0.8] * 3), (2, [1] * 3)])
def test_it_cools_no_further_than_asked_and_is_never_above_the_recipes(tiny_model, tmp_path, lowest, expected):
    recipe = runs.recipe(tiny_model, sampling__target_entropy=0.3, sampling__min_temperature=lowest)
    assert [row["temperature"] for row in solorl.train(recipe, tmp_path, quiet=True).metrics] == pytest.approx(expected)


@pytest.mark.parametrize("call", [("sample", 3), ("update", 2), ("update", 3)], ids=str)
def test_a_kill_changes_no_bit(recipe, out, script, tmp_path, call):
    steered = recipe(steps=5, sampling__target_entropy=5, optimizer__lr="auto")
    assert_a_kill_changes_nothing(script, call, steered, out, tmp_path / "whole")
    assert len({row["temperature"] for row in runs.rows(out / "metrics.jsonl")}) > 2
