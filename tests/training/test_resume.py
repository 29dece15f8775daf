import json
import shutil

import pytest

from solorl.errors import InputError, RewardError
from tests import runs, tiny
from tests.training.folders import Killed, files, killed, read, results, train, untouched


@pytest.mark.parametrize("step", [3, 4], ids=["at the epoch's boundary", "in the second epoch"])
def test_a_kill_after_the_first_epoch_changes_neither_problems_nor_weights(step, recipe, out, script, tmp_path):
    two_steps_an_epoch = recipe(steps=5, rollouts=9)
    train(two_steps_an_epoch, tmp_path / "whole")
    asked = set(script.sampled)
    script.reset()
    killed(script, ("sample", step), two_steps_an_epoch, out)
    train(two_steps_an_epoch, out)
    assert results(out) == results(tmp_path / "whole")
    assert script.calls["sample"] == 6 - step
    assert asked.issuperset(script.sampled)


def test_a_kill_while_a_checkpoint_is_written_resumes_from_the_one_before(recipe, out, script, expected):
    killed(script, ("save", 2), recipe(), out)
    (out / "checkpoints/000003.partial").mkdir()
    (out / "checkpoints/000003.partial/weights.safetensors").write_bytes(b"half")
    train(recipe(), out)
    (restore,) = read(out / "manifest.json")["restores"]
    assert (restore["checkpoint"], restore["replayed"], restore["largest_loss_gap"]) == (2, 1, 0)
    assert script.calls["sample"] == 0
    assert results(out) == expected


def test_a_kill_before_the_first_checkpoint_resumes_without_sampling_again(recipe, out, script, expected):
    killed(script, ("update", 2), recipe(), out)
    assert not (out / "checkpoints").exists()
    train(recipe(), out)
    assert script.calls["sample"] == 1
    assert results(out) == expected


def test_a_second_failure_during_recovery_is_recovered_again(recipe, out, script, expected):
    for cue in [("save", 2), ("load", 1), ("update", 1), ("export", 1)]:
        killed(script, cue, recipe(), out)
    train(recipe(), out)
    assert results(out) == expected


@pytest.mark.parametrize("name", ["metrics.jsonl", "eval.jsonl", "evaluations/000003.jsonl"])
def test_a_half_written_last_line_is_dropped(name, recipe, finished, script, expected):
    (finished / "summary.json").unlink()
    (finished / name).write_bytes((finished / name).read_bytes()[:-20])
    train(recipe(), finished)
    assert results(finished) == expected


def test_a_line_separator_in_a_problem_is_no_line_end(recipe, out, script, tmp_path):
    odd = recipe(task__train=[row | {"question": row["question"] + "\u2028so\x85?"} for row in runs.problems()])
    train(odd, tmp_path / "whole")
    script.reset()
    killed(script, ("export", 1), odd, out)
    train(odd, out)
    assert results(out) == results(tmp_path / "whole")
    assert all("\u2028" in row["question"] for row in runs.rows(out / "eval.jsonl"))


@pytest.mark.parametrize(
    "settings",
    [
        dict(model__lora_rank=0, optimizer__type="muon", optimizer__warmup_steps=2, optimizer__decay="cosine"),
        dict(baseline__type="probe", loss__type="ppo", loss__updates_per_batch=2, loss__kl_penalty=0.1),
        dict(baseline__window=8, backend__path="batched"),
        dict(
            task__rewards=[runs.starts_low],
            group_size=2,
            baseline__type="group",
            curriculum=dict(type="pass_rate", pool=6, samples=2, drop_uniform_groups=True),
        ),
    ],
    ids=["all weights", "probe", "a full window", "a curriculum that samples"],
)
def test_state_beside_the_weights_comes_back_too(settings, recipe, out, script, tmp_path):
    longer = recipe(steps=5, **settings)
    train(longer, tmp_path / "whole")
    calls = script.calls["sample"]
    script.reset()
    killed(script, ("sample", calls - 1), longer, out)
    train(longer, out)
    assert script.calls["sample"] == 2
    assert results(out) == results(tmp_path / "whole")


def test_a_complete_run_is_left_as_it_is(recipe, finished, script):
    before = untouched(finished)
    assert train(recipe(), finished) == read(finished / "summary.json")
    assert untouched(finished) == before
    assert not script.calls


@pytest.mark.parametrize("name", ["final", "summary.json", "metrics.jsonl", "eval.jsonl"])
def test_a_removed_result_is_made_again(name, recipe, finished, script, expected):
    shutil.rmtree(finished / name) if name == "final" else (finished / name).unlink()
    train(recipe(), finished)
    assert script.calls["sample"] == 0
    assert results(finished) == expected


CHANGES = {
    "optimizer.lr": 2e-2,
    "task.train": [*runs.problems()[:-1], {"question": "What is 1 + 1?", "answer": "2"}],
    "task.rewards": [runs.starts_low],
    "task.instruction": "Think.",
    "seed": 1,
    "rollouts": 4,
    "model.lora_rank": 2,
    "sampling.temperature": 0.5,
    "baseline.bandwidth": 0.5,
    "baseline.type": "batch_mean",
    "loss.type": "cispo",
    "curriculum.type": "pass_rate",
}


@pytest.mark.parametrize("key", CHANGES)
def test_a_resume_with_other_settings_or_data_is_refused_by_name(key, recipe, finished):
    before = untouched(finished)
    with pytest.raises(InputError, match=f"{key} was .* and is now"):
        train(recipe() | {key: CHANGES[key]}, finished)
    assert untouched(finished) == before


@pytest.mark.parametrize(
    ("key", "difference"), [("model.name", dict(seed=1)), ("model.chat_template", dict(template=tiny.TEMPLATE + "\t"))]
)
def test_a_resume_with_another_model_or_template_is_refused_by_name(key, difference, recipe, finished, tmp_path):
    with pytest.raises(InputError, match=f"{key} was"):
        train(recipe(model__name=tiny.save(tmp_path / "model", **difference)), finished)


def test_a_run_resumes_when_its_files_move_and_its_housekeeping_changes(recipe, out, script, expected, tiny_model):
    killed(script, ("update", 3), recipe(), out)
    moved = recipe(
        model__name=str(shutil.copytree(tiny_model, out.parent / "model")),
        task__rewards=[f"{shutil.copy(runs.__file__, out.parent / 'rewards.py')}:low_ids"],
        checkpoint_every=1,
        max_seconds=1e6,
        strict=True,
        trackers=["tensorboard"],
        backend__type="local",
        backend__deadline_seconds=5,
    )
    train(moved, out := out.rename(out.parent / "elsewhere"))
    assert results(out) == expected


@pytest.mark.parametrize("native", [True, False])
def test_a_resume_on_other_kernels_goes_on_and_says_so(native, recipe, out, script, caplog):
    killed(script, ("update", 3), recipe(), out)
    train(recipe(backend__type="local", backend__native_kernels=native), out)
    assert read(out / "summary.json")["steps"] == 3
    assert ("began on native kernels and goes on with torch" in caplog.text) != native


def test_raising_steps_ends_as_a_longer_run_does_and_is_recorded(recipe, finished, out):
    train(recipe(steps=5), finished)
    train(recipe(steps=5), out)
    assert results(finished) == results(out)
    (extension,) = read(finished / "manifest.json")["extensions"]
    assert (extension["before"]["steps"], extension["after"]["steps"]) == (3, 5)
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["000004", "000005"]


def test_lowering_steps_below_those_trained_is_refused(recipe, finished):
    with pytest.raises(InputError, match="has trained 3 steps"):
        train(recipe(steps=2), finished)


def test_raising_steps_under_a_decay_says_how_to_keep_the_schedule(recipe, out):
    train(recipe(steps=1, optimizer__decay="linear"), out)
    with pytest.raises(InputError, match=r"decay_steps was 1 .* set it to its old value"):
        train(recipe(steps=2, optimizer__decay="linear"), out)
    assert train(recipe(steps=2, optimizer__decay="linear", optimizer__decay_steps=1), out)["steps"] == 2


REWARD = """
def low_ids(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 1 and len(completion_ids) != 6:
        {}
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]
"""


def test_a_reward_that_failed_can_be_mended_and_grades_the_kept_rollouts(recipe, out, script, expected):
    file = out.parent / "mine.py"
    mine = recipe(task__rewards=[f"{file}:low_ids"])
    file.write_text(REWARD.format("raise KeyError('oops')"))
    with pytest.raises(RewardError, match="low_ids raised KeyError"):
        train(mine, out)
    with pytest.raises(InputError, match=r"optimizer\.lr was"):
        train(mine | {"optimizer.lr": 1.0}, out)
    file.write_text(REWARD.format("pass"))
    assert train(mine, out)["lost_rollouts"] == 0
    assert script.calls["sample"] == 3
    assert runs.weights(out) == expected["."]["weights"]
    assert [change["step"] for change in read(out / "manifest.json")["reward_changes"]] == [2]
    file.write_text(REWARD.format("print('edited')"))
    with pytest.raises(InputError, match=r"task\.rewards was"):
        train(mine, out)


def test_a_run_that_failed_before_its_first_rollout_takes_any_new_settings(recipe, out, script, expected):
    script.before["open", 1] = MemoryError()
    with pytest.raises(MemoryError):
        train(recipe(model__lora_rank=64), out)
    train(recipe(), out)
    assert results(out) == expected


def test_a_batch_is_on_the_disk_before_its_update(recipe, out, script):
    script.before["update", 2] = Killed()
    with pytest.raises(Killed):
        train(recipe(), out)
    journal = {name: json.loads(data.split(b"\n")[1]) for name, data in files(out / "journal").items()}
    assert len(journal["000002.prepare"]["rollouts"]) == len(journal["000002.prepare"]["datums"]) == 8
    assert "000002.commit" not in journal
    (update,) = journal["000001.commit"]["updates"]
    assert update["gradient_norm"] > 0
    assert update["loss"] == runs.rows(out / "metrics.jsonl")[0]["loss"]
