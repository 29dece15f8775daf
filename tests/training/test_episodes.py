"""Episodes of several turns go through the one loop: in training, evaluation, `check`, `compare` and the report."""

import os
from pathlib import Path

import numpy as np
import pytest

import solorl
from solorl.errors import InputError, RewardError
from solorl.store.journal import Journal
from tests import runs, tiny
from tests.backends.tinker.conftest import proxy, server  # noqa: F401
from tests.tasks.agents import worlds
from tests.training.folders import ARMS, killed, read, results, train

DICE = {"environment": f"{worlds.__file__}:Dice", "train_size": 50, "eval_size": 4}


@pytest.fixture(scope="module")
def dice(recipe):
    def make(**overrides):
        return recipe(**overrides) | {"task": DICE}

    return make


@pytest.fixture(scope="module")
def whole(dice, tmp_path_factory):
    train(dice(), folder := tmp_path_factory.mktemp("whole") / "run")
    return folder


def test_the_sampler_and_a_plain_pass_agree_on_every_sampled_token_of_five_turns(whole):
    batch, model = Journal(whole).batch(1), tiny.model()
    for rollout, datum in zip(batch.rollouts, batch.datums, strict=True):
        plain = tiny.plain_logprobs(model, rollout.prompt_ids, rollout.sampled_ids).detach().numpy()
        chosen = np.array(rollout.action_mask, bool)
        assert rollout.turns == (np.diff([0, *rollout.action_mask]) == 1).sum() == 5
        assert abs(plain - rollout.sampler_logprobs)[chosen].max() < 1e-4
        assert not np.array([datum.advantages, datum.sampler_logprobs])[:, ~chosen].any()


def test_metrics_count_only_the_models_tokens_and_say_why_episodes_ended(whole):
    rollouts, rows = Journal(whole).batch(1).rollouts, runs.rows(whole / "metrics.jsonl")
    chosen, row = [p for rollout in rollouts for p in rollout.sampler_logprobs if p], rows[0]
    assert (row["sampled_tokens"], row["entropy"]) == (len(chosen), pytest.approx(-np.mean(chosen)))
    assert (row["turns_mean"], row["ended/done"], row["ended/turns"], row["tool_calls"]) == (5, 8, 0, 0)
    assert row["reward_mean"] == row["reward/environment"] == pytest.approx(np.mean([r.reward for r in rollouts]))
    assert all(each["logprob_gap"] < 1e-5 < each["gradient_norm"] for each in rows)


def test_evaluation_plays_whole_episodes_whose_problems_no_seed_changes(whole, dice, tmp_path):
    rows = runs.rows(whole / "eval.jsonl")
    assert [len(row["messages"]) for row in rows] == [9] * 4
    assert read(whole / "summary.json")["episodes"]["turns_mean"] == 5
    solorl.evaluate(dice(seed=5), tmp_path, quiet=True)
    assert runs.rows(tmp_path / "eval.jsonl") == runs.rows(whole / "evaluations/000000.jsonl")
    assert len({row["question"] for row in rows}) > 1


@pytest.mark.parametrize("cue", [("evaluate", 3), ("sample", 8), ("update", 2)])
def test_a_kill_samples_no_turn_again_and_changes_no_bit(cue, whole, dice, out, script):
    killed(script, cue, dice(), out)
    train(dice(), out)
    assert results(out) == results(whole)
    assert script.calls["sample"] == 15 - {"evaluate": 0, "sample": 7, "update": 10}[cue[0]]


def test_an_environment_that_stays_down_stops_the_run_with_nothing_lost(whole, dice, out, script, monkeypatch):
    monkeypatch.setenv(worlds.DOWN, str(flag := out.parent / "down"))
    script.after["sample", 8] = flag.touch
    with pytest.raises(RewardError, match=r"All 8 episodes failed.*Dice.step: ConnectionError: refused"):
        train(dice() | {"task.reward_retries": 1}, out)
    flag.unlink()
    summary = train(dice(), out)
    assert (results(out), summary["lost_rollouts"], script.calls["sample"]) == (results(whole), 0, 15)


def test_episodes_that_fail_are_counted_and_left_out(dice, out):
    class Patchy(worlds.Dice):
        def reset(self, problem, seed):
            return super().reset(problem, seed) if seed % 3 else 1 / 0

    train(dice(steps=1, rollouts=12, loss__kl_penalty=0.1, baseline__type="probe") | {"task.environment": Patchy}, out)
    batch, (row,) = Journal(out).batch(1), runs.rows(out / "metrics.jsonl")
    failed = [datum for datum, r in zip(batch.datums, batch.rollouts, strict=True) if r.ended == "error"]
    assert 0 < len(failed) == row["ungraded"] == row["ended/error"] < 12
    assert not any(any(datum.advantages) for datum in failed) and row["gradient_norm"] > 0


def test_finished_episodes_are_not_played_again_after_a_reward_fails(dice, out, script, monkeypatch):
    class Clock(solorl.Environment):
        def step(self, message):
            return solorl.Step(worlds.user(os.urandom(4).hex()))

    def reward(completions, trainer_state):
        assert not (trainer_state.max_steps and os.environ.get(worlds.DOWN))
        return [len(each) for each in completions]

    recipe = dice(steps=1) | {"task.environment": Clock, "task.max_turns": 3, "task.rewards": [reward]}
    monkeypatch.setenv(worlds.DOWN, "yes")
    with pytest.raises(RewardError):
        train(recipe, out)
    monkeypatch.delenv(worlds.DOWN)
    assert (train(recipe, out)["lost_rollouts"], script.calls["sample"]) == (0, 3)


def test_an_edited_environment_is_refused_unless_it_had_failed(dice, out, tmp_path):
    source, file = Path(worlds.__file__).read_text(), tmp_path / "game.py"
    recipe = dice() | {"task.environment": f"{file}:Dice", "task.reward_retries": 0}
    file.write_text(source.replace("self.turns += 1", "self.turns += 1 // (seen := 1 - self.turns)"))
    with pytest.raises(RewardError, match="ZeroDivisionError"):
        train(recipe, out)
    file.write_text(source)
    train(recipe, out)
    for change, key in (({"task.max_turns": 4}, "task.max_turns"), ({}, "task.environment")):
        with pytest.raises(InputError, match=f"{key} was"):
            train(recipe | change, out)
        file.write_text(source.replace("paid / 5", "paid"))


def test_check_and_compare_play_episodes_and_the_report_shows_them(dice, out):
    solorl.compare(dice(steps=1, rollouts=16, arms=ARMS), out, quiet=True)
    checks = {check["name"]: check["status"] for check in read(out / "preflight.json")["checks"]}
    assert checks["episodes repeat"] == checks["sampler and learner agree"] == "pass"
    groups = Journal(out / "groups/seed-0").batch(1).rollouts
    assert len({(r.group, r.prompt_ids) for r in groups}) == 4 < len({r.sampled_ids for r in groups})
    assert '["user","\\u003c|im_end|>' in (page := (out / "report.html").read_text())
    first = groups[4]
    advantage = first.reward - sum(r.reward for r in groups if r.group == first.group) / 4
    assert advantage and not all(first.action_mask) and f'"advantage":{advantage:.4g},' in page


def test_check_says_when_the_same_moves_give_another_episode(dice):
    class Clock(worlds.Dice):
        def step(self, message):
            return solorl.Step(worlds.user(os.urandom(4).hex()), len(message["content"]))

    result = solorl.check(dice() | {"task.environment": Clock, "task.max_turns": 2}, quiet=True)
    assert {check["name"]: check["status"] for check in result.checks}["episodes repeat"] == "warn"


def test_tinker_plays_the_local_backends_episodes(whole, dice, proxy, tmp_path):  # noqa: F811
    recipe = {key: value for key, value in dice(steps=2).items() if key != "backend.type"}
    solorl.train(recipe | {"backend": {"type": "tinker", "base_url": proxy.url}}, tmp_path, quiet=True)
    for step in (1, 2):
        served, local = ([r.messages for r in Journal(run).batch(step).rollouts] for run in (tmp_path, whole))
        assert served == local
    assert all(row["logprob_gap"] < 1e-4 for row in runs.rows(tmp_path / "metrics.jsonl"))
