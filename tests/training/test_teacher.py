"""On-policy distillation, held to plain passes of the student and the teacher."""

import numpy as np
import peft
import pytest
import torch
from tokenizers import AddedToken

import solorl
from solorl.store.journal import Journal
from tests import runs, tiny
from tests.training.folders import killed, results, train


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("teacher"), "mistral", seed=1)


def advantages(run, step=1):
    return np.concatenate(Journal(run).batch(step).advantages)


@pytest.mark.parametrize("native", [True, False])
def test_a_teacher_equal_to_the_student_gives_advantages_of_zero(native, recipe, tiny_model, out, script):
    keys = {"task__rewards": [], "sampling__temperature": 0.7, "backend__native_kernels": native}
    train(recipe(teacher__name=tiny_model, **keys), out)
    assert not any(advantages(out, step).any() for step in (1, 2, 3))
    assert all(abs(row["teacher_kl"]) < 1e-5 for row in runs.rows(out / "metrics.jsonl"))
    assert not script.calls["update"]


@torch.no_grad()
def test_the_gap_to_the_teacher_is_added_to_the_rewards_advantage(recipe, teacher, out, tmp_path):
    with torch.enable_grad():
        train(recipe(steps=1, sampling__temperature=0.7), tmp_path / "alone")
        train(recipe(steps=1, sampling__temperature=0.7, teacher={"name": teacher, "weight": 0.5}), out)
    batch, models = Journal(out).batch(1), (tiny.model(), tiny.model("mistral", seed=1))
    ours, theirs = (
        np.concatenate([tiny.plain_logprobs(model, r.prompt_ids, r.sampled_ids, 0.7) for r in batch.rollouts])
        for model in models
    )
    np.testing.assert_allclose(advantages(out), advantages(tmp_path / "alone") + 0.5 * (theirs - ours), atol=2e-4)
    np.testing.assert_allclose(np.concatenate(batch.source_state["teacher_logprobs"]), theirs, atol=1e-4)
    assert batch.metrics["teacher_kl"] == pytest.approx((ours - theirs).mean(), abs=1e-4)


def test_alone_it_draws_the_student_toward_itself_without_a_warning(recipe, teacher, out, caplog):
    alone = {"task__rewards": [], "task__eval_reward": "exact", "sampling__max_tokens": 1}
    summary = train(recipe(steps=12, rollouts=64, teacher__name=teacher, **alone), out)
    prompts = [torch.tensor([rollout.prompt_ids]) for rollout in Journal(out).batch(1).rollouts[:8]]
    before, after, wanted = (
        torch.stack([model(ids).logits[0, -1].log_softmax(-1) for ids in prompts])
        for model in (
            tiny.model(),
            peft.PeftModel.from_pretrained(tiny.model(), out / "final"),
            tiny.model("mistral", 1),
        )
    )
    assert (after.exp() * (after - wanted)).sum() < 0.75 * (before.exp() * (before - wanted)).sum()
    assert (summary["measure"], summary.get("ungraded_items")) == ("accuracy", None)
    assert not [message for message in caplog.messages if "reward" in message]


def test_a_kill_changes_no_bit_and_other_weights_are_refused(recipe, teacher, tiny_model, out, script, tmp_path):
    taught = recipe(teacher__name=teacher)
    train(taught, tmp_path / "whole")
    script.reset()
    killed(script, ("update", 2), taught, out)
    with pytest.raises(solorl.InputError, match=r"teacher\.name was"):
        train(recipe(teacher__name=tiny_model), out)
    train(taught, out)
    assert results(out) == results(tmp_path / "whole")


def test_an_earlier_run_can_teach_and_preflight_passes(recipe, finished, script):
    alone = {"task__rewards": [], "task__eval_reward": "first_integer"}
    assert solorl.check(recipe(teacher__name=str(finished), **alone), quiet=True).passed


def test_unused_embeddings_may_differ(recipe, teacher, out, tmp_path):
    padded = tiny.save(tmp_path / "padded", vocab_size=512)
    train(recipe(steps=1, model__name=padded, teacher__name=teacher, task__rewards=[]), out)
    ids = np.concatenate([rollout.sampled_ids for rollout in Journal(out).batch(1).rollouts])
    assert (ids >= len(tiny.VOCABULARY)).any()
    assert ((advantages(out) != 0) == (ids < len(tiny.VOCABULARY))).all()


def test_a_teacher_that_cannot_serve_is_refused_before_any_work(recipe, out, tmp_path, script):
    other, tokenizer = tiny.save(tmp_path / "other", vocab_size=300), tiny.tokenizer()
    tokenizer.add_tokens([AddedToken("<think>")])
    tokenizer.save_pretrained(other)
    short = tiny.save(tmp_path / "short", max_position_embeddings=8)
    for keys, message in [
        ({"teacher__name": other}, r"teacher\.name: .*other has another vocabulary .* token 264 is '<think>'"),
        ({"teacher__name": short}, r"teacher\.name: .*short reads at most 8 tokens"),
        ({"teacher__name": str(tmp_path / "gone")}, r"teacher\.name: there is no folder"),
        ({"teacher__weight": 2}, r"Set teacher\.name"),
        ({"task__rewards": []}, r"task\.rewards is empty"),
    ]:
        with pytest.raises(solorl.InputError, match=message):
            train(recipe(**keys), out)
    assert not script.calls
    assert not out.exists()
