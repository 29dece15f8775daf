"""Steps that overlap. The stand-in's samples do not depend on the batch, so whole runs can be compared."""

import copy
import shutil
import threading
import time

import numpy as np
import peft
import pytest
import torch
import transformers

from solorl.durable import Damaged
from solorl.errors import InputError, ModelLost, RewardError, Stopped
from solorl.records import fingerprint
from solorl.store.journal import Journal
from solorl.training.run import Context
from tests import runs, tiny
from tests.training import faulty
from tests.training.folders import killed, read, results, train
from tests.training.test_every_write import lay_out


@pytest.fixture
def lagging(recipe, standin, script):
    def make(**overrides):
        keys = dict(steps=4, rollouts=4, checkpoint_every=1, evaluation__every=2, task__eval_size=2, sampler__lag=1)
        return recipe(standin, backend__type=faulty.Faulty, sampling__max_tokens=2, **keys | overrides)

    return make


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("lag", [1, 2])
@torch.no_grad()
def test_each_rollout_is_from_the_weights_that_its_journal_names(lagging, standin, model, tmp_path, lag):
    policies = {}

    def keep(path, body):
        if path == "/v1/load_lora_adapter":
            base = transformers.AutoModelForCausalLM.from_pretrained(model)
            policies[int(body["lora_name"].split("-")[2])] = peft.PeftModel.from_pretrained(base, body["lora_path"])

    standin.before = keep
    with torch.enable_grad():
        train(lagging(sampler__lag=lag, steps=5), tmp_path)
    for step in range(1, 6):
        batch = Journal(tmp_path).batch(step)
        assert (batch.loss.type, batch.loss.high) == ("cispo", 4)
        for rollout in batch.rollouts:
            ids, version = (rollout.prompt_ids, rollout.sampled_ids), max(0, step - 1 - lag)
            assert rollout.policy_step == version
            np.testing.assert_allclose(
                rollout.sampler_logprobs, tiny.plain_logprobs(policies[version], *ids), atol=1e-4
            )
            scored = tiny.plain_logprobs(policies.get(step - 1, policies[0]), ids[0][:1], ids[0][1:]).mean()
            assert step - 1 not in policies or rollout.features.prompt_logprob == pytest.approx(float(scored), abs=1e-4)
    rows = runs.rows(tmp_path / "metrics.jsonl")
    assert rows[0]["sampler_kl"] < 1e-8 < 1e-5 < min(row["sampler_kl"] for row in rows[1:])
    assert len([*(tmp_path / "versions").iterdir()]) == lag


def test_a_step_that_is_sampled_early_has_the_temperature_of_its_turn(lagging, script, tmp_path):
    steered = lagging(sampling__target_entropy=100)
    train(steered, tmp_path / "whole")
    assert [row["temperature"] for row in runs.rows(tmp_path / "whole/metrics.jsonl")] == [0.6, 0.75, 0.9375, 1]
    script.reset()
    killed(script, ("update", 2), steered, tmp_path / "killed")
    train(steered, tmp_path / "killed")
    assert results(tmp_path / "killed") == results(tmp_path / "whole")


def test_the_next_step_is_sampled_during_the_update_and_none_after_the_last(lagging, script, tmp_path):
    for step in (1, 2):
        script.before["update", step] = lambda n=step: wait_for(lambda: Journal(tmp_path).sampling(n + 1).calls)
    train(lagging(steps=3), tmp_path)
    assert not [*tmp_path.glob("journal/*.sampling")]


def test_a_budget_leaves_no_step_sampled_in_vain(lagging, tmp_path):
    assert train(lagging(budget__amount=12), tmp_path)["steps"] == 3
    assert not [*tmp_path.glob("journal/*.sampling")]


def test_kills_a_lost_model_a_stop_and_an_extension_change_nothing(lagging, script, standin, tmp_path):
    train(lagging(steps=6), tmp_path / "whole")
    script.reset()
    out, context = tmp_path / "broken", Context()
    killed(script, ("update", 2), lagging(steps=6), out)
    killed(script, ("save", 1), lagging(steps=6), out)
    script.before["update", 1] = ModelLost("gone")
    train(lagging(steps=3), out)
    script.reset()

    lost, standin.seconds = read(out / "summary.json")["lost_rollouts"], 0.2
    script.after["update", 1] = lambda: setattr(context.stop, "reason", "SIGTERM")
    with pytest.raises(Stopped):
        train(lagging(steps=6), out, context)
    assert (len(Journal(out).sampling(5).calls), Journal(out).sampling(5).in_flight) == (1, 0)
    standin.seconds = 0
    assert train(lagging(steps=6, strict=True), out)["lost_rollouts"] == lost
    assert results(out) == results(tmp_path / "whole")


@pytest.mark.slow
def test_the_folder_at_any_request_resumes_to_the_same_end_and_samples_nothing_twice(lagging, standin, tmp_path):
    out, states, asked = tmp_path / "run", {}, set()

    def copy_folder(path, body):
        try:
            state = {file.relative_to(out).as_posix(): file.read_bytes() for file in out.rglob("*") if file.is_file()}
        except FileNotFoundError:  # the run's own thread is writing
            return
        if state.keys() == {file.relative_to(out).as_posix() for file in out.rglob("*") if file.is_file()}:
            states[frozenset(name for name in state if name.startswith(("journal", "versions", "manifest")))] = state

    standin.before = copy_folder
    train(lagging(), out)
    expected, standin.before = results(out), lambda path, body: asked.add(fingerprint(body.get("seed")))
    assert len(states) >= 6
    for state in copy.copy(states).values():
        lay_out(state, out)
        seeds = {mark.partition(":")[2] for mark in faulty.journalled(out)}
        asked.clear()
        train(lagging(), out)
        assert results(out) == expected, sorted(state)
        assert asked.isdisjoint(fingerprint(int(seed)) for seed in seeds if seed.isdecimal())


FAILING = threading.Event()


def fails_on_cue(completion_ids, **_):
    if FAILING.is_set():
        raise ValueError("not now")
    return runs.low_ids(completion_ids)


def test_a_reward_that_fails_ahead_loses_neither_the_update_nor_the_samples(lagging, standin, tmp_path):
    standin.before = lambda path, body: (tmp_path / "journal/000002.sampling").exists() and FAILING.set()
    with pytest.raises(RewardError):
        train(lagging(task__rewards=[fails_on_cue], task__reward_retries=0), tmp_path)
    FAILING.clear()
    assert (Journal(tmp_path).committed, len(Journal(tmp_path).sampling(2).calls)) == (1, 1)


def test_a_run_keeps_its_lag_and_names_old_weights_that_are_gone(lagging, tmp_path):
    train(lagging(steps=1), tmp_path)
    with pytest.raises(InputError, match=r"sampler\.lag was 1 and is now 2"):
        train(lagging(sampler__lag=2), tmp_path)
    shutil.rmtree(tmp_path / "versions")
    with pytest.raises(Damaged, match="versions/000000 is missing"):
        train(lagging(), tmp_path)
