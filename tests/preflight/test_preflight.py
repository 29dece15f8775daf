"""Each check passes on a sound run, and fails when the fault that it is for is planted in the real code."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import solorl
from solorl.algorithms import curricula
from solorl.algorithms.baselines import Prediction
from solorl.backends.local import learner, optimizers
from solorl.backends.local.learner import LocalLearner
from solorl.cli.main import app
from solorl.training import rollout_source
from tests import runs

ARMS = {"groups": {"group_size": 4, "baseline.type": "group"}, "kernel": {}}


@pytest.fixture
def check(tiny_model):
    return lambda **overrides: solorl.check(runs.recipe(tiny_model, **overrides), quiet=True)


@pytest.fixture
def plant(monkeypatch):
    """Replace a function by a faulty one, which gets the sound one as its first argument."""

    def replace_with(owner, name, faulty):
        sound = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **options: faulty(sound, *args, **options))

    return replace_with


def failed(result):
    failures = [check for check in result.checks if check["status"] == "fail"]
    assert result.passed == (not failures)
    assert all(check["advice"] and check["threshold"] for check in failures)
    return {check["name"] for check in failures}


def test_a_sound_experiment_passes_every_check_and_leaves_no_files(check, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    result = check(arms=ARMS, sampling__temperature=0.7)
    assert not failed(result)
    by_name = {check["name"]: check for check in result.checks}
    assert "reported by the backend" in by_name["restored next update"]["detail"]
    for name in ("advantages", "gradient"):
        assert all(figure in by_name[name]["detail"] for figure in ("largest error", "relative L2", "cosine 1.0000"))
    assert {"same starting weights", "kernel has neighbours", "kernel differs from batch mean"} < set(by_name)
    assert list(result.estimated_seconds) == list(ARMS)
    assert min(result.estimated_seconds.values()) > 0
    assert not list(tmp_path.glob("solorl*"))


class Scaled(solorl.Baseline):
    def predict(self, rollouts):
        return Prediction([[0.1 * place for place in range(len(r.sampled_ids))] for r in rollouts], [2] * len(rollouts))


@pytest.mark.parametrize(
    "settings",
    [
        {"baseline.type": "tfidf", "loss.type": "gspo", "loss.normalization": "token_mean"},
        {"baseline.shrinkage": 4, "loss.type": "cispo", "loss.kl_penalty": 0.1, "optimizer.type": "muon"},
        {"baseline.type": Scaled, "loss.type": "ppo", "loss.normalization": "rollout_mean", "model.lora_rank": 0},
        {"baseline": {"type": "group", "leave_one_out": True, "std_scaling": True}, "group_size": 4},
        {"baseline": {"type": "group", "mean_scaling": True}, "group_size": 4},
        {"baseline.type": "probe", "model.dtype": "bfloat16"},
    ],
    ids=["tfidf", "shrinkage", "own", "rloo", "mean scaling", "probe"],
)
def test_other_sound_settings_raise_no_false_alarm(check, settings):
    assert not failed(check(**settings))


def test_an_arm_that_starts_from_other_weights_is_caught(check, plant):
    def load_and_drift(sound, self, folder):
        sound(self, folder)
        if self.blueprint.optimizer.lr == 0.5 and "saved" not in folder.name:
            for weight in self.weights.values():
                weight.data += 0.01
            self.engine.weights_changed()

    plant(LocalLearner, "load", load_and_drift)
    assert failed(check(arms={"a": {}, "b": {"optimizer.lr": 0.5, "model.lora_rank": 2}})) == {"same starting weights"}


def test_weights_that_are_not_restored_are_caught(check, plant):
    plant(LocalLearner, "load", lambda sound, self, folder: None)
    assert failed(check()) == {"restored outputs", "restored next update"}


@pytest.mark.parametrize("loss", ["forgotten", "not restored"])
def test_a_lost_optimizer_state_is_caught(check, plant, loss):
    plant(optimizers, "load_state", lambda sound, optimizer, *_: loss == "forgotten" and optimizer.state.clear())
    assert failed(check()) == {"restored next update"}


def test_optimizer_settings_that_a_backend_does_not_report_are_said_to_be_declared(check, plant):
    plant(LocalLearner, "describe", lambda sound, self: sound(self) | {"optimizer": {"declared": {}}})
    assert "optimizer settings only declared" in str(check())


def test_a_sampler_at_the_wrong_temperature_is_caught(check, plant):
    plant(LocalLearner, "sample", lambda sound, self, asked, how: sound(self, asked, replace(how, temperature=1.0)))
    assert failed(check(sampling__temperature=0.7)) == {"sampler and learner agree"}


@pytest.mark.parametrize("loss", ["importance_sampling", "ppo", "cispo", "gspo"])
def test_a_flipped_sign_in_the_loss_is_caught(check, plant, loss):
    plant(learner, "datum_loss", lambda sound, *args: -sound(*args))
    assert failed(check(loss__type=loss)) == {"loss", "gradient", "update goes downhill"}


@pytest.mark.parametrize("loss", ["ppo", "cispo", "gspo"])
def test_a_missing_clip_is_caught(check, plant, loss):
    plant(learner, "datum_loss", lambda sound, spec, *args: sound(replace(spec, low=0, high=1e9), *args))
    assert failed(check(loss__type=loss)) >= {"loss", "gradient"}


def test_a_right_loss_with_a_wrong_gradient_is_caught(check, plant):
    plant(learner, "datum_loss", lambda sound, *args: 2 * sound(*args) - sound(*args).detach())
    assert failed(check()) == {"gradient"}


def test_an_optimizer_that_climbs_is_caught(check, plant):
    plant(LocalLearner, "step", lambda sound, self, loss, lr: sound(self, loss, -lr))
    assert failed(check()) == {"update goes downhill"}


def test_a_flipped_sign_in_the_advantages_is_caught(check, plant):
    plant(rollout_source, "make_datums", lambda sound, each, rows, *rest: sound(each, [-row for row in rows], *rest))
    assert failed(check()) == {"advantages"}


@pytest.mark.parametrize("baseline", ["batch_mean", "kernel", "tfidf"])
def test_a_baseline_that_reads_its_own_reward_is_caught(check, plant, baseline):
    def leaking(sound, self, rollouts):
        prediction = sound(self, rollouts)
        return replace(prediction, values=0.99 * prediction.values + [0.01 * r.reward for r in rollouts])

    settings = solorl.Recipe(model={"name": "any"}, task={"name": "largest"}, baseline={"type": baseline}).baseline
    plant(type(settings.build([])), "predict", leaking)
    assert failed(check(baseline__type=baseline)) == {"advantages"}


def test_a_baseline_whose_predict_changes_it_is_caught(check):
    class Restless(solorl.Baseline):
        calls = 0

        def predict(self, rollouts):
            self.calls += 1
            return [0.1 * self.calls] * len(rollouts)

    assert failed(check(baseline__type=Restless)) == {"advantages"}


@pytest.mark.parametrize(("answer", "faults"), [("7", set()), ("1/2", {"grader accepts references"})])
def test_a_grader_that_refuses_the_references_is_caught(check, answer, faults):
    rows = [row | {"answer": answer} for row in runs.problems()]
    assert failed(check(task__train=rows, task__rewards=["first_integer", runs.low_ids])) == faults


def test_groups_and_steps_of_the_wrong_size_are_caught(check, plant):
    plant(curricula.CurriculumSettings, "collect", lambda sound, *args: sound(*args)[:-1])
    assert failed(check(**ARMS["groups"])) == {"groups of another size", "share of a step filled"}


def test_a_gradient_that_overflows_is_caught(check):
    def huge(**columns):
        return [1e30 * value for value in runs.low_ids(**columns)]

    assert failed(check(task__rewards=[huge])) == {"updates that were not finite"}


@pytest.mark.parametrize("baseline", ["kernel", Scaled])
def test_rewards_that_never_vary_are_caught(check, baseline):
    result = check(task__rewards=[lambda completions: [0.5] * len(completions)], baseline__type=baseline)
    assert "rewards vary" in failed(result)


def test_rewards_that_vary_only_between_groups_are_caught(check):
    result = check(task__rewards=[lambda prompts: [len(prompt) / 100 for prompt in prompts]], **ARMS["groups"])
    assert failed(result) == {"rewards vary"}


@pytest.mark.parametrize("settings", [{"task.rewards": ["math", runs.low_ids]}, {"loss.mask_truncated": True}])
def test_replies_that_are_cut_off_before_their_answer_are_caught(check, settings):
    assert "truncated share" in failed(check(**settings))


def test_a_generated_task_is_not_blamed_for_reaching_max_tokens(check):
    result = check(task={"name": "largest", "train_size": 24, "eval_size": 4})
    assert "truncated share" not in {check["name"] for check in result.checks}


@pytest.mark.parametrize(
    ("baseline", "fault"),
    [
        ({"bandwidth": 0.01}, "kernel has neighbours"),
        ({"bandwidth": 100}, "kernel differs from batch mean"),
        ({"type": "tfidf", "tau": 0.001}, "kernel has neighbours"),
        ({"type": "tfidf", "tau": 100}, "kernel differs from batch mean"),
    ],
)
def test_a_kernel_that_is_empty_or_flat_is_caught(check, baseline, fault):
    assert failed(check(baseline=baseline)) == {fault}


def test_the_command_exits_with_1_and_says_what_to_change(tiny_model, tmp_path):
    data = runs.write_problems(tmp_path / "data.jsonl")
    task = [f"task.train={data}", f"task.rewards={runs.__file__}:low_ids", "sampling.max_tokens=4", "rollouts=8"]
    (tmp_path / "recipe.toml").write_text(f"model.name = '{tiny_model}'\nbaseline.bandwidth = 100")
    done = CliRunner().invoke(app, ["check", str(tmp_path / "recipe.toml"), *task])
    assert done.exit_code == 1
    assert "Lower baseline.bandwidth" in done.stdout


def test_compare_trains_nothing_after_a_failed_check(tiny_model, tmp_path, plant):
    plant(learner, "datum_loss", lambda sound, *args: -sound(*args))
    with pytest.raises(solorl.RunError, match=r"(?s)Preflight failed.*groups: 'gradient'"):
        solorl.compare(runs.recipe(tiny_model, arms=ARMS), tmp_path, quiet=True)
    assert not json.loads((tmp_path / "preflight.json").read_text())["passed"]
    assert not [*tmp_path.glob("*/seed-*"), *tmp_path.glob("verdict.json")]


def test_the_pilot_leaves_the_real_runs_untouched_and_doubts_only_warn(tiny_model, tmp_path, caplog):
    recipe = runs.recipe(tiny_model, arms=ARMS, steps=1, baseline__bandwidth=100)
    for preflight in (True, False):
        solorl.compare(recipe, tmp_path / str(preflight), {"experiment.preflight": preflight}, quiet=True)
    assert "kernel differs from batch mean" in caplog.text
    for arm in ARMS:
        assert runs.outcome(tmp_path / "True" / arm / "seed-0") == runs.outcome(tmp_path / "False" / arm / "seed-0")
