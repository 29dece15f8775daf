"""What solorl 0.1.0 stored opens, resumes and keeps its verdict. If one fails, mend the code and not the files.

Another processor rounds differently, so numbers that are computed again are compared with a tolerance.
"""

import json
import sys

import pytest
import tinker
from safetensors.numpy import load_file

import solorl
from solorl.experiments.evidence import judge
from solorl.store.journal import Journal
from tests import runs
from tests.reporting.pages import Page
from tests.server import client, serving
from tests.training.folders import files, read

ARMS = ("groups", "kernel", "clipped")


def kept(folder):
    return {name: data for name, data in files(folder).items() if not name.endswith(("report.html", ".lock"))}


def rollouts(run):
    journal = Journal(run)
    steps = range(1, journal.committed + 1)
    return [(r.problem_id, r.sampled_ids, r.text, r.reward) for step in steps for r in journal.batch(step).rollouts]


def assert_ends_alike(run, released):
    assert rollouts(run) == rollouts(released)
    found, wanted = (load_file(folder / "final/adapter_model.safetensors") for folder in (run, released))
    assert found.keys() == wanted.keys()
    for name, weights in wanted.items():
        assert found[name] == pytest.approx(weights, abs=1e-4), name
    for name in ("eval.jsonl", "evaluations/sampled/000004.jsonl"):
        assert runs.rows(run / name) == runs.rows(released / name)
    assert read(run / "manifest.json")["identity"] == read(released / "manifest.json")["identity"]


def decided(verdict):
    """What the verdict says, without its prose and its timings."""
    keys = ("treatment", "control", "verdict", "method", "difference", "low", "high")
    rows = [row[key] for row in verdict["comparisons"] for key in keys]
    return [verdict["plan_hash"], *verdict["plan_changes"], *rows]


def test_a_finished_run_is_complete(stored):
    before = kept(stored / "run")
    assert solorl.train(stored / "recipe.toml", stored / "run", quiet=True).summary == read(stored / "run/summary.json")
    assert kept(stored / "run") == before


def test_a_finished_run_can_be_extended(stored):
    before = rollouts(stored / "run")
    assert solorl.train(stored / "recipe.toml", stored / "run", ["steps=5"], quiet=True).summary["steps"] == 5
    assert rollouts(stored / "run")[:-4] == before


def test_a_finished_run_can_be_exported_and_evaluated_again(stored):
    solorl.evaluate(stored / "recipe.toml", stored / "again", weights=stored / "run", quiet=True)
    for name in ("eval.jsonl", "eval-sampled.jsonl"):
        assert runs.rows(stored / "again" / name) == runs.rows(stored / "evaluation" / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(stored)  # the stored paths are relative
        merged = solorl.export("run", stored / "merged")
    solorl.evaluate(stored / "recipe.toml", stored / "whole", weights=merged, quiet=True)
    found, wanted = (runs.rows(stored / name / "eval.jsonl") for name in ("whole", "evaluation"))
    assert [row["completion"] for row in found] == [row["completion"] for row in wanted]


def test_an_evaluation_goes_on_from_its_rows(stored):
    folder = stored / "evaluation"
    before = kept(folder)
    (folder / "eval.jsonl").write_bytes(before["eval.jsonl"].splitlines(keepends=True)[0])
    result = solorl.evaluate(stored / "recipe.toml", folder, weights=stored / "run", quiet=True)
    assert result.summary.items() >= json.loads(before["summary.json"]).items()
    assert (folder / "eval.jsonl").read_bytes() == before["eval.jsonl"]


def test_a_finished_experiment_keeps_its_verdict(stored):
    folder = stored / "experiment"
    released, before = read(folder / "verdict.json"), [kept(folder / arm) for arm in ARMS]
    assert decided(judge(folder)) == pytest.approx(decided(released))
    assert decided(solorl.compare(stored / "recipe.toml", folder, quiet=True).verdict) == pytest.approx(
        decided(released)
    )
    assert [kept(folder / arm) for arm in ARMS] == before


def test_a_half_run_experiment_ends_as_the_release_ended_it(stored):
    folder, released = stored / "half-experiment", stored / "experiment"
    preflight = read(folder / "preflight.json")
    verdict = solorl.compare(stored / "recipe.toml", folder, quiet=True).verdict
    assert verdict["plan_changes"] == []
    assert decided(verdict) == pytest.approx(decided(read(released / "verdict.json")))
    assert read(folder / "preflight.json") == preflight
    for arm in ARMS:
        assert_ends_alike(folder / arm / "seed-0", released / arm / "seed-0")
    assert [read(folder / arm / "seed-0/manifest.json")["format"] for arm in ARMS] == [1, 2, 2]
    (restore,) = read(folder / "kernel/seed-0/manifest.json")["restores"]
    assert (restore["checkpoint"], restore["replayed"]) == (2, 1)
    assert restore["largest_loss_gap"] < 1e-4


@pytest.mark.parametrize("override", ["arms.groups.baseline.mean_scaling=true", "sampling.stop=</answer>"])
def test_a_stored_experiment_refuses_a_later_key_at_a_new_value(stored, override):
    key, before = override.partition("=")[0].removeprefix("arms.groups."), kept(stored / "half-experiment")
    with pytest.raises(solorl.InputError, match=f"{key} was"):
        solorl.compare(stored / "recipe.toml", stored / "half-experiment", [override], quiet=True)
    assert kept(stored / "half-experiment") == before


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="0.1.0 hashed a dataclass by its Python's bytecode")
def test_folders_whose_reward_is_a_dataclass_resume(stored):
    recipe, folder = stored / "dataclass.toml", stored / "dataclass-experiment"
    planned, rows = read(folder / "plan.json")["hash"], runs.rows(stored / "dataclass-evaluation/eval.jsonl")
    verdict = solorl.compare(recipe, folder, quiet=True).verdict
    assert (verdict["plan_hash"], verdict["plan_changes"]) == (planned, [])
    assert solorl.train(recipe, folder / "kernel/seed-0", ["steps=2"], quiet=True).summary["steps"] == 2
    evaluated = solorl.evaluate(recipe, stored / "dataclass-evaluation", quiet=True)
    assert evaluated.summary["evaluator_id"] == rows[0]["evaluator_id"]

    code = stored / "rewards.py"
    code.write_text(code.read_text().replace("StartsBelow()", "StartsBelow(7)"))
    with pytest.raises(solorl.InputError, match=r"task\.rewards was"):
        solorl.compare(recipe, folder, quiet=True)


def test_a_new_folder_whose_reward_is_a_dataclass_has_a_hash_of_its_own_and_resumes(stored):
    recipe, folder = stored / "dataclass.toml", stored / "new"
    verdict = solorl.compare(recipe, folder, quiet=True).verdict
    assert verdict["plan_hash"] != read(stored / "dataclass-experiment/plan.json")["hash"]
    assert solorl.compare(recipe, folder, quiet=True).verdict == verdict
    assert solorl.train(recipe, folder / "mean/seed-0", ["baseline.type=batch_mean"], quiet=True).summary["steps"] == 1


@pytest.mark.parametrize(("name", "shown"), [("run", 16), ("experiment", 48), ("half-experiment", 28)])
def test_a_report_shows_every_stored_rollout(stored, name, shown):
    assert len(Page(stored / name).data["rollouts"]) == shown


def test_a_servers_saved_state_trains_on_and_samples(stored):
    record, model = read(stored / "state.json"), str(stored / "model")
    with (
        serving.in_thread(model, stored / "state") as server,
        tinker.ServiceClient(base_url=server.url, api_key="tml-dummy") as sdk,
    ):
        trainer = sdk.create_training_client_from_state_with_optimizer(record["state_path"]).result()
        assert client.outputs(trainer) == pytest.approx(record["logprobs"], abs=1e-4)
        assert client.outputs(client.train_once(trainer)) == pytest.approx(record["logprobs_after_a_step"], abs=1e-3)
        sampler = sdk.create_sampling_client(record["sampler_path"]).result()
        scored = sampler.compute_logprobs(tinker.ModelInput.from_ints(list(client.SEQUENCES[0]))).result()
        assert scored[1:] == pytest.approx(record["logprobs"][:4], abs=1e-4)
