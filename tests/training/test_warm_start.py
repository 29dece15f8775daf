"""Supervised training before RL: what it computes, what it hands on, and that nothing interrupts it."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import solorl
from solorl.store.journal import Journal
from tests import runs, tiny
from tests.training.folders import compare, files, flip_a_bit, killed, read, results, train
from tests.training.test_every_write import sweep

PAIRS = [(f"Say {n}{' now' * n}.", f"sunset {n * n}") for n in range(5)]
ROWS = [{"prompt": asked, "completion": answer} for asked, answer in PAIRS]


@pytest.fixture(scope="module")
def warm(recipe):
    """Three steps of a warm start, and two of RL."""
    table = {"data": ROWS, "batch_size": 2, "lr": 1e-2}
    return lambda **overrides: recipe(**{"steps": 2, "warm_start": table, "loss__kl_penalty": 0.1} | overrides)


def test_a_step_has_the_loss_and_the_gradient_of_a_plain_pass(warm, tiny_model, out):
    plain = {"model__lora_rank": 0, "optimizer__type": "torch.optim:SGD"}
    summary = train(warm(steps=0, warm_start__batch_size=5, warm_start__lr=1.0, **plain), out)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(tiny_model), tiny.tokenizer()
    ids, labels = torch.full((5, 64), 2), torch.full((5, 64), -100)
    for row, (asked, answer) in enumerate(PAIRS):
        prompt = tokenizer.encode(f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n")
        whole = torch.tensor(prompt + tokenizer.encode(f"{answer}<|im_end|>"))
        ids[row, : len(whole)], labels[row, len(prompt) : len(whole)] = whole, whole[len(prompt) :]
    loss = model(input_ids=ids, labels=labels).loss
    loss.backward()
    assert summary["warm_start"]["first_loss"] == pytest.approx(loss.item(), rel=1e-5)
    trained = load_file(out / "final/model.safetensors")
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight.detach() - trained[name], weight.grad, atol=1e-5, rtol=1e-3)


def test_each_epoch_has_every_demonstration_once_in_a_new_order(warm, out):
    train(warm(steps=0, warm_start__epochs=2, warm_start__decay="linear"), out)
    batches = [Journal(out / "warm-start").batch(step) for step in range(1, 7)]
    first, second = (
        [datum.prompt_ids for batch in half for datum in batch.datums] for half in (batches[:3], batches[3:])
    )
    assert first != second
    assert sorted(first) == sorted(second) == sorted(set(first))
    rows = runs.rows(out / "warm-start/metrics.jsonl")
    assert [row["demonstrations"] for row in rows] == [2, 2, 1] * 2
    assert [row["lr"] for row in rows] == pytest.approx([1e-2 * left / 6 for left in range(6, 0, -1)])


def test_a_model_learns_its_demonstrations_and_says_so_outside_solorl(tiny_model, tmp_path):
    rows = [{"question": f"Say {n}.", "answer": "sunset"} for n in range(12)]
    table = {"train": rows, "eval_size": 4, "rewards": ["exact"]}
    recipe = runs.recipe(tiny_model, steps=0, task=table, warm_start={"data": rows[:4], "epochs": 25, "lr": 1e-2})
    result = solorl.train(recipe, tmp_path / "run", quiet=True)
    assert (result.accuracy_before, result.accuracy, result.metrics) == (0, 1, [])
    assert (result.folder / "report.html").exists()
    model = peft.PeftModel.from_pretrained(tiny.model(), result.folder / "final")
    ids = tiny.tokenizer().encode("<|im_start|>user\nSay 9.<|im_end|>\n<|im_start|>assistant\n")
    said = model.generate(torch.tensor([ids]), max_new_tokens=4, do_sample=False)[0, len(ids) :]
    assert tiny.tokenizer().decode(said) == "sunset<|im_end|>"
    assert "4 demonstrations" in (solorl.export(result.folder, tmp_path / "model") / "README.md").read_text()


@pytest.mark.parametrize("rank", [4, 0])
def test_rl_goes_on_as_from_an_earlier_run_with_a_new_optimizer_and_reference(rank, warm, recipe, out, tmp_path):
    train(warm(model__lora_rank=rank), out)
    train(warm(model__lora_rank=rank, steps=0), alone := tmp_path / "alone")
    train(recipe(steps=2, loss__kl_penalty=0.1, model__lora_rank=rank, model__adapter=str(alone)), tmp_path / "then")
    assert runs.weights(out) == runs.weights(tmp_path / "then") != runs.weights(alone)
    assert not read(out / "manifest.json")["restores"]
    train(warm(model__lora_rank=rank), alone)
    assert results(alone).keys() == results(out).keys()
    assert runs.outcome(alone) == runs.outcome(out)


@pytest.fixture(scope="module")
def whole(warm, tmp_path_factory):
    train(warm(), folder := tmp_path_factory.mktemp("whole"))
    return folder


@pytest.mark.parametrize("cue", [("update", 3), ("export", 1), ("open", 3), ("update", 5)])
def test_a_kill_in_or_between_phases_changes_no_bit(cue, warm, whole, out, script):
    killed(script, cue, warm(), out)
    train(warm(), out)
    assert results(out) == results(whole)
    assert script.calls["update"] <= {"update": 3, "export": 3, "open": 2}[cue[0]]


@pytest.mark.slow
def test_a_stop_at_any_write_changes_no_bit(warm, out, script):
    assert sweep(train, warm(steps=1), out, script, every=2)[0] >= 25


def test_damaged_weights_are_made_again_from_the_journal(warm, whole, out, tmp_path):
    train(warm(steps=1), out)
    flip_a_bit(out / "warm-start/weights/adapter_model.safetensors")
    train(warm(), out)
    assert runs.outcome(out) == runs.outcome(whole)


@pytest.mark.parametrize("key", [{"warm_start__data": ROWS[1:]}, {"warm_start__lr": 1}, {"warm_start__epochs": 0}])
def test_a_run_does_not_resume_with_another_warm_start(key, warm, whole, out):
    shutil.copytree(whole, out)
    with pytest.raises(solorl.InputError, match=r"warm_start\.\w+ was"):
        train(warm(**key), out)


def test_arms_that_share_a_warm_start_train_it_once(warm, whole, out, script):
    arms = {"a": {}, "b": {"optimizer.lr": 3e-2}, "alone": {"steps": 0}, "cold": {"warm_start.epochs": 0}}
    verdict = compare(warm(arms=arms, experiment__preflight=False), out)
    assert script.calls["update"] == 3 + 2 * 3
    assert [arm["rollouts"] for arm in verdict["arms"].values()] == [[16], [16], [0], [16]]
    assert len({arm["accuracy_before"][0] for arm in verdict["arms"].values()}) == 1
    assert runs.outcome(out / "a/seed-0") == runs.outcome(whole)
    assert files(out / "a/seed-0/warm-start") == files(out / "b/seed-0/warm-start")
    assert "alone" in solorl.report(out).read_text()


@pytest.mark.slow
def test_warm_starts_alone_can_be_compared_swept_and_checked(warm, out, tmp_path, script):
    arms = {"slow": {"warm_start.lr": 1e-4}, "fast": {}}
    assert solorl.compare(warm(steps=0, arms=arms), out, quiet=True).comparisons
    assert runs.weights(out / "slow/seed-0") != runs.weights(out / "fast/seed-0")
    swept = solorl.sweep(warm(steps=0, sweep={"warm_start.lr": [1e-2, 1e30]}), tmp_path / "sweep", quiet=True)
    assert swept.best == {"warm_start.lr": 1e-2}
    assert solorl.check(warm(), quiet=True).passed


def test_a_runs_right_episodes_are_demonstrations(recipe, out, tmp_path):
    rewarded = {"task__rewards": [f"{runs.__file__}:starts_low"], "sampling__stop": list("aeiou0123456789")}
    train(recipe(**rewarded, sampling__max_tokens=32), earlier := tmp_path / "earlier")
    train(recipe(steps=0, warm_start={"data": str(earlier), "batch_size": 24}), out)
    rollouts = [each for step in (1, 2, 3) for each in Journal(earlier).batch(step).rollouts]
    right = {(r.prompt_ids, r.sampled_ids) for r in rollouts if r.reward and r.stop_reason == "stop"}
    assert {(d.prompt_ids, d.sampled_ids) for d in Journal(out / "warm-start").batch(1).datums} == right
    assert 0 < len(right) < len(rollouts)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"steps": 0}, "steps is 0, and there is no warm_start.data"),
        ({"warm_start__epochs": 2}, "Set warm_start.data"),
        ({"warm_start": "rows.jsonl"}, "Set warm_start.data"),
        ({"warm_start__data": "nowhere.jsonl"}, "nowhere.jsonl"),
        ({"warm_start__data": [*ROWS, {"prompt": "?", "completion": " "}]}, "row 6: .* nothing to train on"),
    ],
)
def test_bad_input_is_refused_before_any_work(keys, message, recipe, out, script):
    with pytest.raises(solorl.InputError, match=message):
        train(recipe(**keys), out)
    assert not script.calls
    assert not out.exists()
