"""Whole runs on a tiny model: every algorithm learns and resumes, and awkward rewards do no harm."""

import json
import math
import os
import statistics
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import solorl
from solorl.algorithms.datums import make_datums
from solorl.algorithms.losses import BOUNDS, LossSettings
from solorl.backends.local.learner import LocalLearner
from solorl.backends.local.settings import LocalSettings
from solorl.backends.protocol import Update
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.errors import InputError, RunError
from solorl.models.settings import ModelSettings
from solorl.store.journal import Journal
from tests import runs, tiny
from tests.rollouts import BASELINE_TABLES, rollout

GROUPS = {"group_size": 4, "baseline": {"type": "group"}}
VARIANTS = {
    **{name: {"baseline": table, "group_size": 4 if "group" in name else 1} for name, table in BASELINE_TABLES.items()},
    "ppo": {"loss": {"type": "ppo", "clip_high": 1.28, "updates_per_batch": 2, "normalization": "token_mean"}},
    "cispo": {"loss": {"type": "cispo", "updates_per_batch": 2}},
    "gspo": {"loss": {"type": "gspo", "updates_per_batch": 2, "normalization": "rollout_mean"}},
    "kl-penalty": {"loss": {"kl_penalty": 0.01}},
    "muon": {"optimizer.type": "muon", "optimizer.lr": 0.1, "backend.offload_optimizer": True},
    "schedule": {"optimizer.warmup_steps": 2, "optimizer.decay": "cosine", "optimizer.decay_steps": 12},
    "own-optimizer": {"optimizer.type": "torch.optim:Adamax"},
    "refills": GROUPS | {"curriculum": {"drop_uniform_groups": True}},
    "filter": GROUPS | {"curriculum": {"type": "pass_rate", "pool": 6, "samples": 2, "high": 1.0}},
}


def breakable(completion_ids, trainer_state, **_):
    """`runs.low_ids`, except in step 5 while BREAK names a way to fail."""
    rewards, fault = runs.low_ids(completion_ids), trainer_state.global_step == 4 and os.environ.get("BREAK")
    if fault == "raise":
        raise KeyError("broken")
    return {"infinite": [math.inf] * len(rewards), "few": rewards[1:]}.get(fault, rewards)


def train(model, out, overrides=None, rewards=breakable, **keys):
    table = dict(steps=6, rollouts=32, checkpoint_every=3, model__lora_rank=0, optimizer__lr=0.04) | keys
    return solorl.train(runs.recipe(model, **table) | (overrides or {}), out, rewards=rewards, quiet=True)


def break_in_step_5(monkeypatch, fault, *arguments, **keys):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="breakable") as raised:
        patch.setenv("BREAK", fault)
        train(*arguments, **keys)
    return str(raised.value)


def test_every_built_in_loss_is_among_the_variants():
    assert {*BOUNDS} - {*VARIANTS} == {LossSettings().type}


@pytest.mark.parametrize("name", VARIANTS)
def test_it_raises_the_reward_and_resumes_bit_for_bit(tiny_model, tmp_path, monkeypatch, name):
    whole = train(tiny_model, tmp_path / "whole", VARIANTS[name])
    rewards = [row["reward_mean"] for row in whole.metrics]
    assert max(rewards[-2:]) > statistics.mean(rewards[:2]) + 0.2

    break_in_step_5(monkeypatch, "raise", tiny_model, tmp_path / "parts", VARIANTS[name])
    train(tiny_model, tmp_path / "parts", VARIANTS[name])
    restore = json.loads((tmp_path / "parts" / "manifest.json").read_text())["restores"][-1]
    assert (restore["checkpoint"], restore["replayed"]) == (3, 1)
    assert runs.outcome(tmp_path / "parts") == runs.outcome(tmp_path / "whole")


@pytest.mark.parametrize("fault", ["raise", "infinite", "few"])
def test_a_failing_reward_is_named_with_the_problem_and_no_rollout_is_lost(tiny_model, tmp_path, monkeypatch, fault):
    message = break_in_step_5(monkeypatch, fault, tiny_model, tmp_path, rollouts=4, steps=5)
    summary = train(tiny_model, tmp_path, rollouts=4, steps=5).summary
    assert f"problem {Journal(tmp_path).batch(5).rollouts[0].problem_id}" in message
    assert (summary["rollouts"], summary["lost_rollouts"]) == (20, 0)


def test_a_group_baseline_with_one_rollout_a_prompt_is_refused_at_the_start(tiny_model, tmp_path):
    with pytest.raises(InputError, match="group_size = 8"):
        train(tiny_model, tmp_path / "out", baseline__type="group")
    assert not (tmp_path / "out").exists()


def test_a_missing_reward_is_counted_and_not_trained_on(tiny_model, tmp_path):
    def partly(completions, **_):
        return ([1, None, 0] * len(completions))[: len(completions)]

    (row,) = train(tiny_model, tmp_path, GROUPS | {"group_size": 3}, partly, steps=1, rollouts=3).metrics
    assert [set(values) for values in Journal(tmp_path).batch(1).advantages] == [{0.5}, {0}, {-0.5}]
    assert (row["ungraded"], row["updated_rollouts"], row["reward_mean"]) == (1, 2, 0.5)


def constant(completions, **_):
    return [-0.0137] * len(completions)


@pytest.mark.parametrize(
    ("reward", "overrides", "warning"),
    [
        (runs.low_ids, {"loss.mask_truncated": True}, "out of the update. Unless replies need no ending, raise sampl"),
        (constant, {"baseline": BASELINE_TABLES["group-std"], "group_size": 8}, "check the reward"),
    ],
)
def test_a_step_with_nothing_to_learn_leaves_the_weights_and_says_what_to_change(
    tiny_model, tmp_path, caplog, reward, overrides, warning
):
    keys = dict(steps=2, rollouts=8, sampling__max_tokens=1, loss__normalization="token_mean")
    train(tiny_model, tmp_path, overrides, reward, optimizer__weight_decay=0.1, **keys)
    start = load_file(f"{tiny_model}/model.safetensors")
    assert runs.weights(tmp_path) == {name: tensor.tobytes() for name, tensor in start.items()}
    assert warning in caplog.text


def test_an_arm_gives_each_warning_once_for_all_its_seeds(tiny_model, tmp_path, caplog):
    keys = dict(steps=2, experiment={"seeds": [0, 1], "preflight": False}, arms={"a": {}, "b": {"optimizer.lr": 1e-3}})
    solorl.compare(runs.recipe(tiny_model, **keys), tmp_path, rewards=[constant])
    assert caplog.text.count("every advantage is zero") == 2


def test_a_loss_that_is_no_function_is_refused_before_any_work(tiny_model, tmp_path):
    with pytest.raises(solorl.InputError, match=r"loss\.type: math:pi is not a function"):
        solorl.train(runs.recipe(tiny_model, loss__type="math:pi"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_step_may_be_larger_than_the_kernels_window(tiny_model, tmp_path):
    rows = train(tiny_model, tmp_path, steps=2, rollouts=512, sampling__max_tokens=1, baseline__type="kernel").metrics
    assert all(row["updated_rollouts"] == 512 and row["effective_neighbors"] > 100 for row in rows)


@pytest.mark.parametrize("path", ["auto", "batched"])
@pytest.mark.parametrize("token_budget", [4, 1024])
def test_a_token_mean_has_the_same_loss_and_gradient_for_any_split(path, token_budget):
    model, settings = tiny.model(), LossSettings(normalization="token_mean")
    plain = [tiny.plain_logprobs(model, (7,) * prompt, range(length)) for prompt, length in [(3, 2), (1, 8)]]
    rollouts = [rollout(0, prompt=3, sampled=2), rollout(0, prompt=1, sampled=8)]
    rollouts = [replace(one, sampler_logprobs=(*p.tolist(),)) for one, p in zip(rollouts, plain, strict=True)]
    expected = torch.autograd.grad((3 * plain[0].sum() + plain[1].sum()) / 10, list(model.parameters()))

    blueprint = Blueprint(ModelSettings(name="tiny", lora_rank=0), OptimizerSettings(), 0)
    learner = LocalLearner(blueprint, LocalSettings(device="cpu", path=path, token_budget=token_budget), model)
    datums = make_datums(rollouts, [np.full(2, -3), np.full(8, -1)], settings)
    assert learner.backward(Update(datums, settings.spec, 1.0, 0.0))[0] == pytest.approx(1.4, abs=1e-5)
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected), atol=1e-5, rtol=1e-4)


def test_a_step_logs_its_entropy_clipping_gradient_and_the_gap_between_sampler_and_learner(tiny_model, tmp_path):
    (once,), (twice,) = (
        train(tiny_model, tmp_path / str(n), steps=1, loss={"type": "ppo", "updates_per_batch": n}).metrics
        for n in (1, 2)
    )
    assert once["clipped_share"] == 0 < twice["clipped_share"] <= 0.5
    assert once["gradient_norm"] == twice["gradient_norm"] > 0
    assert twice["logprob_gap"] < 1e-5
    assert once["entropy"] == pytest.approx(math.log(len(tiny.VOCABULARY)), abs=0.7)


@pytest.mark.parametrize("rank", [0, 4])
def test_a_kl_penalty_alone_pulls_toward_the_starting_model(tiny_model, tmp_path, rank):
    """With no reward to gain, an advantage is the penalty times how much likelier the starting model found a token."""

    def first_step_only(completion_ids, trainer_state, **_):
        return [reward * (trainer_state.global_step == 0) for reward in runs.low_ids(completion_ids)]

    keys = dict(steps=2, rollouts=8, baseline__type="batch_mean", loss__kl_penalty=0.5, model__lora_rank=rank)
    train(tiny_model, tmp_path, None, first_step_only, **keys)
    batch, start = Journal(tmp_path).batch(2), tiny.model()
    assert abs(np.concatenate(batch.advantages)).max() > 0.05
    for one, advantages in zip(batch.rollouts, batch.advantages, strict=True):
        initial = tiny.plain_logprobs(start, one.prompt_ids, one.sampled_ids).detach().numpy()
        assert advantages == pytest.approx(0.5 * (initial - one.sampler_logprobs), abs=1e-4)


OWN_BASELINE = """
import solorl

class RunningMean(solorl.Baseline):
    def __init__(self, rate=0.5):
        self.rate, self.mean = rate, 0.0

    def predict(self, rollouts):
        return [self.mean] * len(rollouts)

    def observe(self, rollouts):
        self.mean += self.rate * (sum(r.reward for r in rollouts) / len(rollouts) - self.mean)
"""


def test_a_baseline_of_ones_own_gets_its_keys_and_is_rebuilt_on_resuming(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_BASELINE)
    table = {"type": f"{tmp_path}/mine.py:RunningMean", "rate": 0.25}
    for steps in (2, 3):
        rows = train(tiny_model, tmp_path / "run", steps=steps, rollouts=8, baseline=table).metrics
    first, second, third = (row["reward_mean"] for row in rows)
    assert rows[-1]["advantage_mean"] == pytest.approx(third - 0.25 * second - 0.25 * 0.75 * first)


@pytest.mark.parametrize("kernel", ["kernel", "tfidf"])
def test_the_gsm8k_recipes_compare_their_three_arms(tiny_model, shared, tmp_path, kernel):
    small = {"model.name": tiny_model, "steps": 1, "rollouts": 8, "sampling.max_tokens": 2, "task.eval_size": 2}
    data = {"task.train": str(shared / "data" / "gsm8k"), "experiment.preflight": False}
    solorl.compare(f"gsm8k-{kernel}", tmp_path, small | data, quiet=True)
    comparisons = json.loads((tmp_path / "verdict.json").read_text())["comparisons"]
    assert {("grpo", "batch_mean"), ("grpo", kernel)} <= {(each["control"], each["treatment"]) for each in comparisons}
    arms = ("grpo", "batch_mean", kernel)
    assert [runs.rows(tmp_path / arm / "seed-0" / "metrics.jsonl")[0]["prompts"] for arm in arms] == [1, 8, 8]
