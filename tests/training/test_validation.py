"""The best weights, early stopping, named sets and lengths in epochs."""

import os
import random
import shutil

import pytest

import solorl
from solorl.errors import InputError
from solorl.recipes.loading import load_recipe
from solorl.training.lengths import in_steps
from tests import runs
from tests.training import folders

DEV = [{"question": f"Name {n} cats.", "answer": "1"} for n in range(5)]


def scripted(prompts, completion_ids, **_):
    """Validation scores are the next of SCORES, which no hash sees; all other replies get `low_ids`."""
    if "cats" not in prompts[0]:
        return runs.low_ids(completion_ids)
    score, *rest = os.environ["SCORES"].split()
    os.environ["SCORES"] = " ".join(rest)
    return [float(score)] * len(prompts)


@pytest.fixture
def scored(recipe, monkeypatch):
    def make(scores, **overrides):
        monkeypatch.setenv("SCORES", scores)
        keys = dict(task__validation=DEV, evaluation__keep_best=True, checkpoint_every=1)
        return recipe(task__rewards=[f"{__file__}:scripted"], **keys | overrides)

    return make


def adapter(folder):
    return (folder / "adapter_model.safetensors").read_bytes()


def test_best_holds_the_earliest_weights_with_the_highest_validation_score(scored, out, tmp_path):
    summary = folders.train(scored(".1 .2 .9 .9 .3", steps=4), out)
    folders.train(scored("0 0 0", steps=2), tmp_path / "short")
    assert summary["best_step"] == 2 and not summary["stopped_early"]
    assert summary["validation"]["scores"] == pytest.approx({"0": 0.1, "1": 0.2, "2": 0.9, "3": 0.9, "4": 0.3})
    assert adapter(out / "best") == adapter(tmp_path / "short/final") != adapter(out / "final")
    assert f"Its weights are in {out / 'best'}" in str(solorl.train(scored("", steps=4), out, quiet=True))

    kept = folders.files(out / "best")
    for spoil in (shutil.rmtree, lambda best: folders.flip_a_bit(best / "adapter_model.safetensors")):
        spoil(out / "best")
        with pytest.raises(InputError, match=r"damaged|keep_best"):
            solorl.export(out / "best", tmp_path / "model")
        assert folders.train(scored("", steps=4), out) == summary
        assert folders.files(out / "best") == kept


def test_patience_stops_a_run_and_more_of_it_goes_on(scored, out, script):
    recipe = scored(".1 .5 .4 .5 .6 .1 .1 .1", steps=20, evaluation__patience=2)
    summary = folders.train(recipe, out)
    assert (summary["steps"], summary["best_step"], summary["stopped_early"]) == (3, 1, True)
    before = folders.untouched(out)
    assert folders.train(recipe, out) == summary and folders.untouched(out) == before
    summary = folders.train(recipe | {"evaluation.patience": 3}, out)
    assert (summary["steps"], summary["best_step"]) == (7, 4)


def test_a_kill_at_any_validation_or_export_changes_nothing(recipe, script, tmp_path):
    keys = dict(steps=8, task__validation_size=4, evaluation__keep_best=True, evaluation__patience=2)
    own = recipe(task__eval_sets={"cats": DEV}, task__rewards=[f"{runs.__file__}:high_ids"], **keys)

    def outcome(run):
        return folders.results(run), folders.files(run / "best"), folders.files(run / "validations")

    folders.train(own, tmp_path / "whole")
    cues = [(method, n + 1) for method in ("evaluate", "export") for n in range(script.calls[method])]
    assert script.calls["export"] > 2
    for cue in random.Random(0).sample(cues, 5):
        script.reset()
        folders.killed(script, cue, own, run := tmp_path / str(cue))
        folders.train(own, run)
        assert outcome(run) == outcome(tmp_path / "whole"), cue


def test_validation_problems_are_cut_from_train_and_may_not_change(recipe, scored, out, tmp_path):
    folders.train(recipe(steps=1, evaluation__keep_best=True), out)
    validated, evaluated = (
        {row["question"] for row in runs.rows(out / name / "000001.jsonl")} for name in ("validations", "evaluations")
    )
    assert validated and validated.isdisjoint(evaluated)
    assert "were cut from task.train" in str(folders.read(out / "manifest.json")["notes"])
    folders.train(scored("0 0", steps=1), tmp_path / "run")
    with pytest.raises(InputError, match=r"task\.validation was"):
        folders.train(scored("0", steps=2, task__validation=DEV[1:]), tmp_path / "run")


def test_arms_keep_their_best_and_may_not_stop_early(recipe, out):
    own = recipe(arms=folders.ARMS, experiment__preflight=False, evaluation__keep_best=True, epochs=0.5)
    del own["steps"]
    with pytest.raises(InputError, match=r"evaluation\.patience"):
        folders.compare(own | {"evaluation.patience": 1}, out)
    assert [arm["rollouts"] for arm in folders.compare(own, out)["arms"].values()] == [[16], [16]]
    assert len(list(out.glob("*/seed-0/best/adapter_config.json"))) == 2


def test_named_sets_score_as_they_would_alone_and_can_be_added_later(recipe, finished, script, tmp_path):
    sets = {"cats": runs.write_problems(tmp_path / "cats.jsonl", DEV), "few": DEV[:2]}
    whole = solorl.train(recipe(task__eval_sets=sets), tmp_path / "run", quiet=True)
    later = folders.train(recipe(task__eval_sets=sets), finished)["sets"]
    alone = solorl.evaluate(recipe(task__eval=DEV, task__eval_sets=sets), tmp_path / "e", weights=finished, quiet=True)
    cats = whole.summary["sets"]["cats"]
    assert cats["accuracy"] == later["cats"]["accuracy"] == alone.accuracy == alone.summary["sets"]["cats"]["accuracy"]
    assert cats["accuracy_before"] not in (None, cats["accuracy"]) and later["cats"]["accuracy_before"] is None
    assert "cats" in str(whole) and "few" in str(alone) and runs.outcome(finished) == runs.outcome(whole.folder)
    assert folders.train(recipe(task__eval_sets={"few": DEV[:3]}), finished)["sets"]["few"]["eval_items"] == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.eval_sets": {"../up": DEV}}, "cannot name a folder"),
        ({"task.eval_sets": {"a": DEV, "A": DEV}}, "cannot name a folder"),
        ({"task.eval": {"easy": "a.jsonl", "hard": "b.jsonl"}}, r"\[task.eval_sets\]"),
        ({"epochs": 1}, "in place of steps"),
        ({"optimizer": {"warmup_steps": 1, "warmup_ratio": 0.1}}, "in place of"),
        ({"task.train": None, "task.eval": DEV}, "Set task.train too"),
    ],
)
def test_settings_that_cannot_work_are_refused(recipe, out, overrides, message):
    with pytest.raises(InputError, match=message):
        folders.train(recipe() | overrides, out)


def test_an_epoch_draws_each_problem_once_and_more_epochs_extend_the_run(recipe, out):
    own = recipe(rollouts=12, group_size=2)
    summary = folders.train(load_recipe(own, ["epochs=1"]), out)
    assert (summary["steps"], summary["distinct_problems"], summary["rollouts"]) == (3, 18, 36)
    assert folders.train(load_recipe(own, ["epochs=1.5"]), out)["steps"] == 5
    assert load_recipe(own, ["epochs=1"], ["steps=7"]).epochs is None


def test_a_share_of_warm_up_becomes_steps_without_rounding_up_by_error(recipe):
    for percent in range(1, 101):
        own = load_recipe(recipe(steps=100, optimizer__warmup_ratio=percent / 100))
        assert in_steps(own, 10).optimizer.warmup_steps == percent
