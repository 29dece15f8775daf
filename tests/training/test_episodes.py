"""Episodes of several turns go through the one loop, in training and in evaluation."""

import numpy as np
import pytest

from solorl.store.journal import Journal
from solorl.training.episodes import Episode, Limits, Turn
from solorl.training.setup import Setup
from tests import runs
from tests.training.folders import killed, results, train

ANSWER = (70, 2, 71)
"""With a stop id in its middle, as a chat template writes one."""


class Parity:
    """Pays for an even first token, and ends at a turn whose first token is a multiple of 3."""

    def step(self, reply):
        first = reply.sampled_ids[0]
        return Turn([{"role": "user", "content": "Again."}], ANSWER if first % 3 else (), float(first % 2 == 0))


@pytest.fixture
def limits(monkeypatch):
    limits = [Limits(turns=3, prompt_tokens=500)]

    def new_episode(setup, prompt, seed, group=0):
        setup.limits = limits[0]
        return Episode(prompt, seed, Parity(), group)

    monkeypatch.setattr(Setup, "new_episode", new_episode)
    return limits


def turns_of(rollout):
    starts = np.flatnonzero(np.diff([0, *rollout.action_mask]) == 1)
    return [rollout.sampled_ids[start] for start in starts]


def test_an_episode_is_one_list_of_ids_whose_answers_are_masked_everywhere(limits, recipe, out):
    train(recipe(steps=1, rollouts=24, baseline__type="probe"), out)
    batch, (row,) = Journal(out).batch(1), runs.rows(out / "metrics.jsonl")
    assert {len(turns_of(rollout)) for rollout in batch.rollouts} == {1, 2, 3}
    for rollout, datum in zip(batch.rollouts, batch.datums, strict=True):
        firsts, masked = turns_of(rollout), np.logical_not(rollout.action_mask)
        assert np.array(rollout.sampled_ids)[masked].tolist() == list(ANSWER) * (len(firsts) - 1)
        assert not np.array([datum.advantages, datum.sampler_logprobs])[:, masked].any()
        assert rollout.score.terms["environment"] == sum(first % 2 == 0 for first in firsts)
        assert rollout.reward == pytest.approx(sum(rollout.score.terms.values()))
        assert [message["role"] for message in rollout.messages] == (["assistant", "user"] * len(firsts))[:-1]
        assert (rollout.policy_step, rollout.text) == (0, rollout.messages[-1]["content"])
    chosen = [p for rollout in batch.rollouts for p in rollout.sampler_logprobs if p]
    assert (row["sampled_tokens"], row["entropy"]) == (len(chosen), pytest.approx(-np.mean(chosen)))
    assert row["logprob_gap"] < 1e-4
    assert row["gradient_norm"] > 0


def test_an_answer_that_does_not_fit_ends_the_episode_on_its_own_tokens(limits, recipe, out):
    limits[0] = Limits(turns=3, prompt_tokens=1)
    train(recipe(steps=1), out)
    rollouts = Journal(out).batch(1).rollouts
    assert all(all(rollout.action_mask) for rollout in rollouts)
    assert all(rollout.stop_reason == "length" for rollout in rollouts if rollout.sampled_ids[0] % 3)


def test_evaluation_plays_whole_episodes(limits, recipe, out, script):
    train(recipe(steps=1), out)
    assert script.calls["evaluate"] > 2


@pytest.mark.parametrize("cue", [("sample", 2), ("sample", 6), ("update", 2)])
def test_a_kill_between_turns_samples_no_turn_again_and_changes_no_bit(cue, limits, recipe, out, script, tmp_path):
    train(recipe(), tmp_path / "whole")
    calls = script.calls["sample"]
    script.reset()
    killed(script, cue, recipe(), out)
    train(recipe(), out)
    assert results(out) == results(tmp_path / "whole")
    assert script.calls["sample"] == calls - (cue[1] - 1 if cue[0] == "sample" else 6)
