"""Real sweeps on a tiny model."""

import json
import shlex

import pytest
import tomlkit
from typer.testing import CliRunner

import solorl
from solorl.backends.local import learner
from solorl.cli.main import app
from solorl.errors import InputError, RunError
from solorl.experiments.sweep import run_sweep
from solorl.experiments.trials import round_shares
from solorl.recipes.loading import load_recipe
from solorl.training.run import Context
from solorl.training.setup import prepare_task
from tests import runs
from tests.training import folders

RATES = [0.0, 0.03, 1e-6, 0.01]
SWEEP = {
    "steps": 6,
    "rollouts": 16,
    "task__rewards": [runs.high_ids],
    "task__validation_size": 6,
    "optimizer__decay": "linear",
    "sweep": {"optimizer.lr": RATES},
}


def sweep(table, folder):
    return run_sweep(load_recipe(table), folder, Context())


def ids(path):
    return {row["item_id"] for row in runs.rows(path)}


@pytest.fixture(scope="module")
def swept(tiny_model, tmp_path_factory):
    loads, load = [], learner.load_policy
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learner, "load_policy", lambda *given: loads.append(given) or load(*given))
        result = solorl.sweep(runs.recipe(tiny_model, **SWEEP), tmp_path_factory.mktemp("sweep"), quiet=True)
    return result, len(loads)


def test_poor_trials_are_dropped_early_and_the_model_is_loaded_once(swept):
    result, loads = swept
    assert result.summary == folders.read(result.folder / "sweep.json")
    assert [trial["settings"] for trial in result.trials] == [{"optimizer.lr": rate} for rate in RATES]
    assert [(trial["steps"], trial["status"]) for trial in result.trials] == [(3, "dropped"), (6, "finished")] * 2
    assert result.best == max(result.trials[1::2], key=lambda trial: trial["score"])["settings"]
    assert loads == 1
    assert "Best settings" in (result.folder / "report.html").read_text()


def test_the_winner_is_the_run_that_train_gives_but_scored_on_other_problems(swept, tiny_model, tmp_path):
    result, _ = swept
    overrides = shlex.split(str(result).partition("add: ")[2].partition("\n")[0])
    solorl.train(runs.recipe(tiny_model, **SWEEP), tmp_path, overrides, quiet=True)
    winner = result.folder / result.summary["best_trial"]
    assert runs.weights(winner) == runs.weights(tmp_path)
    assert runs.outcome(winner)["metrics"] == runs.outcome(tmp_path)["metrics"]
    assert ids(winner / "eval.jsonl").isdisjoint(ids(tmp_path / "eval.jsonl"))


def test_a_finished_sweep_stays_as_it_is_and_refuses_other_values(swept, tiny_model):
    result, _ = swept
    before = folders.untouched(result.folder)
    assert solorl.sweep(runs.recipe(tiny_model, **SWEEP), result.folder, quiet=True).summary == result.summary
    with pytest.raises(InputError, match="other values"):
        solorl.sweep(runs.recipe(tiny_model, **SWEEP), result.folder, ["sweep.optimizer.lr=0.1,0.2"], quiet=True)
    with pytest.raises(InputError, match="output of `solorl sweep`"):
        solorl.train(runs.recipe(tiny_model), result.folder)
    assert folders.untouched(result.folder) == before


def test_kills_in_any_round_change_nothing(swept, recipe, script, out):
    for cue in [("update", 2), ("evaluate", 3), ("export", 2), ("update", 5), ("export", 1)]:
        folders.killed(script, cue, recipe(**SWEEP), out, sweep)
        assert folders.read(out / "sweep.json")["best"] is None
    assert "No choice" in solorl.report(out).read_text()
    assert sweep(recipe(**SWEEP), out) == swept[0].summary
    for trial in swept[0].trials:
        assert runs.weights(out / trial["name"]) == runs.weights(swept[0].folder / trial["name"])


@pytest.mark.parametrize("steps", [4, 16])
def test_a_trial_that_diverges_is_recorded_and_the_sweep_goes_on(steps, tiny_model, tmp_path):
    table = runs.recipe(tiny_model, steps=steps, sweep={"optimizer.lr": [1e30, 0.01, 0.0]})
    result = solorl.sweep(table, tmp_path, quiet=True)
    assert [trial["status"] for trial in result.trials] == ["failed", "finished", "finished"]
    assert result.trials[0]["score"] is None and "not finite" in result.trials[0]["error"]
    assert "failed" in str(result) and result.best["optimizer.lr"] < 1


def test_a_sweep_in_which_all_diverge_fails(tiny_model, tmp_path):
    with pytest.raises(RunError, match="Every trial diverged"):
        solorl.sweep(runs.recipe(tiny_model, sweep={"optimizer.lr": [1e30]}), tmp_path, quiet=True)


def test_the_command_cuts_validation_problems_and_says_so(tiny_model, tmp_path):
    table = runs.recipe(tiny_model, steps=1, budget={"unit": "tokens", "amount": 900})
    (tmp_path / "recipe.toml").write_text(tomlkit.dumps(table) + "[sweep]\nsampling.max_tokens = [2, 3]\n")
    arguments = [str(tmp_path / "recipe.toml"), "--out", str(tmp_path / "out"), "sweep.seed=3,4", "--json"]
    done = CliRunner().invoke(app, ["sweep", *arguments])
    assert "were cut from task.train" in done.stderr
    settings = [trial["settings"] for trial in json.loads(done.stdout)["trials"]]
    assert settings == [{"sampling.max_tokens": tokens, "seed": seed} for tokens in (2, 3) for seed in (3, 4)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "sweep needs values"),
        ({"optimizer.lr": []}, "optimizer.lr has no values"),
        ({"optimizer.lr": 0.1}, "sweep.optimizer.lr is 0.1"),
        ({"optimizer.lr": [0.1, -1]}, "trial with optimizer.lr = -1"),
        ({"learning_rate": [0.1]}, "Did you mean 'optimizer.lr'"),
        ({"experiment.margin": [0.1]}, "no setting of one run"),
        ({"task.validation_size": [2, 3]}, "scored on other problems"),
        ({"seed": list(range(40)), "steps": list(range(1, 40))}, "over 1,000 trials"),
    ],
)
def test_bad_values_are_refused_before_anything_is_written(values, message, tiny_model, tmp_path):
    with pytest.raises(InputError, match=message):
        solorl.sweep(runs.recipe(tiny_model, sweep=values), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_rounds_double_up_to_the_full_length():
    assert [round_shares(trials)[0] for trials in (1, 2, 3, 4, 5, 8, 9, 1000)] == [
        1,
        1,
        0.5,
        0.5,
        0.25,
        0.25,
        0.125,
        0.125,
    ]


def test_validation_is_cut_from_train_and_leaves_the_evaluation_set_as_it_was(tiny_model):
    plain, cut = (prepare_task(load_recipe(runs.recipe(tiny_model, task__validation_size=n))) for n in (None, 5))
    assert plain.validation is None and list(plain.eval) == list(cut.eval) and len(cut.validation) == 5
    assert sorted(p.id for p in [*cut.train, *cut.validation]) == sorted(p.id for p in plain.train)


def test_a_validation_file_lies_beside_its_recipe_and_its_overlaps_are_named(tiny_model, tmp_path):
    runs.write_problems(tmp_path / "dev.jsonl", runs.problems(30)[20:])
    table = runs.recipe(tiny_model)
    table["task"]["validation"] = "dev.jsonl"
    (tmp_path / "recipe.toml").write_text(tomlkit.dumps(table))
    task = prepare_task(load_recipe(tmp_path / "recipe.toml"))
    assert (len(task.train), len(task.validation)) == (18, 10)
    assert any("validation problems are also training problems" in note for note in task.notes)
