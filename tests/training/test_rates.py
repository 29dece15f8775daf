"""`optimizer.lr = "auto"` and `optimizer.evidence` in whole runs."""

import statistics

import pytest

import solorl
from solorl.algorithms.rate import first_rate
from solorl.errors import ModelLost
from solorl.store.journal import Journal
from tests import runs
from tests.training.folders import killed, results, train


@pytest.mark.parametrize("keys", [{}, {"model__lora_rank": 0}], ids=str)
def test_it_learns_with_a_tiny_model(tiny_model, tmp_path, keys):
    table = runs.recipe(tiny_model, steps=24, rollouts=32, checkpoint_every=99, optimizer__lr="auto", **keys)
    rewards = [row["reward_mean"] for row in solorl.train(table, tmp_path / "run", quiet=True).metrics]
    assert statistics.mean(rewards[-4:]) > statistics.mean(rewards[:4]) + 0.1


@pytest.mark.parametrize("keys", [{}, {"optimizer__evidence": 3, "optimizer__target_kl": 1}], ids=str)
def test_a_kill_or_a_lost_model_while_measuring_changes_no_bit(recipe, out, script, tmp_path, keys):
    auto = recipe(steps=7, optimizer__lr="auto", **keys)
    train(auto, tmp_path / "whole")
    script.reset()
    killed(script, ("logprobs", 2), auto, out)
    script.reset()
    script.before["logprobs", 2] = ModelLost("gone")
    train(auto, out)
    assert results(out) == results(tmp_path / "whole")
    assert len({row["lr"] for row in runs.rows(out / "metrics.jsonl")}) > 2


def test_it_waits_for_the_warm_up(tiny_model, tmp_path):
    table = runs.recipe(tiny_model, steps=4, optimizer__lr="auto", optimizer__warmup_steps=3)
    rows = solorl.train(table, tmp_path / "run", quiet=True).metrics
    assert ["policy_kl" in row for row in rows] == [False, False, True, True]
    assert [row["lr"] for row in rows[:3]] == pytest.approx([first_rate(4, 32) * n / 3 for n in (1, 2, 3)])


def test_each_rate_follows_the_wrong_replies_of_mixed_groups(tiny_model, tmp_path):
    keys = dict(group_size=4, baseline__type="group", task__rewards=[f"{runs.__file__}:starts_low"])
    rows = solorl.train(runs.recipe(tiny_model, steps=6, optimizer__evidence=8, **keys), tmp_path, quiet=True).metrics
    for row in rows:
        rewards = [rollout.score.reward for rollout in Journal(tmp_path).batch(row["step"]).rollouts]
        wrong = sum(group.count(0) for group in (rewards[:4], rewards[4:]) if any(group))
        assert row["lr"] == pytest.approx(1e-2 * max(wrong, 1) / 8)
    assert len({row["lr"] for row in rows}) > 1
