"""The Ray backend on two real nodes, which cannot see the driver's folders."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import solorl
from solorl.backends.local.settings import LocalSettings
from solorl.backends.ray.group import end_idle
from solorl.backends.ray.settings import RaySettings
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.errors import BackendBusy, BackendError, InputError, ModelLost
from solorl.models.settings import ModelSettings
from solorl.records import Loss
from tests import runs
from tests.backends import contract
from tests.backends.ray.nodes import wait_until

pytestmark = pytest.mark.slow

SABOTEUR = f"{Path(__file__).with_name('saboteur.py')}:AdamW"


@pytest.fixture
def out(cluster, request):
    folder = cluster.private / request.node.name.replace("[", "-").strip("]")
    folder.mkdir()
    return folder


def on_ray(cluster, model, **overrides):
    return runs.recipe(model, backend={"type": "ray", "address": cluster.address}, **overrides)


def blueprint(model):
    return Blueprint(ModelSettings(name=model, lora_rank=4), OptimizerSettings(), 0)


def gap(first, second):
    ours, theirs = (load_file(next((run / "final").glob("*.safetensors"))) for run in (first, second))
    assert ours.keys() == theirs.keys()
    return max(abs(ours[name] - theirs[name]).max() for name in ours)


def causes(run):
    return [restore["cause"] for restore in json.loads((run / "manifest.json").read_text())["restores"]]


class TestRay(contract.BackendContract):
    @pytest.fixture
    def backend(self, cluster):
        return RaySettings(address=cluster.address, cpus_per_worker=0.5)

    def test_a_worker_without_a_shard_takes_the_same_step(self, learner, tiny_model):
        local = LocalSettings(device="cpu").open(blueprint(tiny_model))
        datums = contract.datums_from(local)
        ours, theirs = (each.update(contract.update_of(datums[:1])) for each in (learner, local))
        assert ours.gradient_norm == pytest.approx(theirs.gradient_norm, rel=1e-5)
        assert contract.outputs(learner, datums) == pytest.approx(contract.outputs(local, datums), abs=1e-4)

    def test_a_full_cluster_is_busy_and_says_what_is_free(self, backend, open_learner, tiny_model):
        open_learner(), open_learner()
        with pytest.raises(BackendBusy, match=r"2 workers with 0.5 CPUs and 0 GPUs each, and Ray has .* free"):
            backend.model_copy(update={"deadline_seconds": 2}).open(blueprint(tiny_model))

    def test_a_loss_that_raises_is_an_error_and_not_a_lost_model(self, learner, out):
        (out / "mine.py").write_text("def loss(logprobs, sampler_logprobs, advantages):\n    raise KeyError('oops')\n")
        update = replace(contract.update_of(contract.datums_from(learner)[:1]), loss=Loss(f"{out}/mine.py:loss"))
        with pytest.raises(BackendError, match="KeyError: 'oops'") as raised:
            learner.update(update)
        assert not isinstance(raised.value, ModelLost)

    def test_a_file_whose_neighbour_stays_behind_says_what_to_share(self, learner, out):
        (out / "next_door.py").write_text("def loss(logprobs, sampler_logprobs, advantages):\n    return logprobs\n")
        (out / "mine.py").write_text("from next_door import loss\n")
        update = replace(contract.update_of(contract.datums_from(learner)), loss=Loss(f"{out}/mine.py:loss"))
        with pytest.raises(InputError, match=r"No module named 'next_door'.*share its folder"):
            learner.update(update)


def test_too_few_resources_are_named_at_once(cluster, tiny_model, out):
    with pytest.raises(InputError, match="3 workers with 1 CPU and 0 GPUs each, but Ray has 2 CPUs and 0 GPUs on 2"):
        solorl.train(on_ray(cluster, tiny_model), out, {"backend.workers": 3}, quiet=True)


def test_a_model_that_the_nodes_lack_says_what_to_share(cluster, tiny_model, out):
    shutil.copytree(tiny_model, out / "model")
    with pytest.raises(InputError, match=r"model\.name: worker \d on .* has no .*model\. Put the same folder"):
        solorl.train(on_ray(cluster, str(out / "model")), out / "run", quiet=True)


@pytest.mark.parametrize(
    "keys",
    [
        {"baseline__type": "kernel"},
        {"baseline__type": "probe"},
        {"baseline__type": "group", "group_size": 4, "loss__kl_penalty": 0.1, "loss__updates_per_batch": 2},
        {"baseline__type": "batch_mean", "model__lora_rank": 0},
    ],
    ids=lambda keys: keys["baseline__type"],
)
def test_five_steps_end_at_the_local_backends_weights(cluster, tiny_model, out, keys):
    keys = keys | {"steps": 5, "optimizer__lr": 1e-3}
    solorl.train(runs.recipe(tiny_model, **keys), out / "local", quiet=True)
    solorl.train(on_ray(cluster, tiny_model, **keys), out / "ray", quiet=True)
    assert gap(out / "local", out / "ray") < 1e-4
    assert runs.rows(out / "ray" / "eval.jsonl") == runs.rows(out / "local" / "eval.jsonl")


def test_the_users_files_and_weights_need_only_be_on_the_driver(cluster, tiny_model, out):
    (out / "mine.py").write_text(
        "import torch\n"
        "class Plain(torch.optim.SGD): ...\n"
        "def loss(logprobs, sampler_logprobs, advantages): return -advantages * logprobs\n"
        "def reward(completion_ids, **_): return [ids[0] % 2 for ids in completion_ids]\n"
    )
    own = {"loss__type": f"{out}/mine.py:loss", "optimizer__type": f"{out}/mine.py:Plain"}
    own["task__rewards"] = [f"{out}/mine.py:reward"]
    solorl.train(runs.recipe(tiny_model, **own), out / "local", quiet=True)
    solorl.train(on_ray(cluster, tiny_model, **own), out / "ray", quiet=True)
    assert gap(out / "local", out / "ray") < 1e-5
    solorl.evaluate(on_ray(cluster, tiny_model, **own), out / "again", weights=out / "ray", quiet=True)
    again, trained = (runs.rows(out / name / "eval.jsonl") for name in ("again", "ray"))
    assert [row["prediction"] for row in again] == [row["prediction"] for row in trained]


class TestFaults:
    @pytest.fixture(scope="class")
    @classmethod
    def recipe(cls, cluster, tiny_model):
        return on_ray(cluster, tiny_model, steps=5, optimizer__type=SABOTEUR)

    @pytest.fixture(scope="class")
    @classmethod
    def undisturbed(cls, cluster, recipe):
        solorl.train(recipe, cluster.private / "undisturbed", quiet=True)
        assert len({worker.ppid() for worker in cluster.workers()}) == 2, "a worker on each node"
        return runs.weights(cluster.private / "undisturbed")

    @pytest.mark.parametrize("place", ["sample", "backward", "all_reduce"])
    def test_a_killed_worker_changes_no_bit(self, cluster, recipe, undisturbed, out, place):
        (cluster.faults / f"{place}-4-self-SIGKILL").touch()
        solorl.train(recipe, out, quiet=True)
        assert [cause.partition(":")[0] for cause in causes(out)] == ["model lost"]
        assert runs.weights(out) == undisturbed

    def test_a_killed_driver_frees_the_cluster_and_changes_no_bit(self, cluster, recipe, undisturbed, out):
        code = "import json, sys, solorl; solorl.train(json.loads(sys.stdin.read()), sys.argv[1], quiet=True)"
        end_idle()  # this process's waiting workers would leave the other driver no room
        driver = subprocess.Popen([sys.executable, "-c", code, out], stdin=subprocess.PIPE, text=True)
        try:
            (cluster.faults / f"backward-4-{driver.pid}-SIGKILL").touch()
            driver.communicate(json.dumps(recipe), timeout=300)
        finally:
            driver.kill()
        assert driver.returncode == -signal.SIGKILL
        wait_until(lambda: not cluster.workers())
        solorl.train(recipe, out, quiet=True)
        assert causes(out) == ["resumed"]
        assert runs.weights(out) == undisturbed

    def test_a_frozen_worker_does_not_hold_the_all_reduce_past_its_deadline(self, cluster, tiny_model):
        learner = RaySettings(address=cluster.address).open(
            replace(blueprint(tiny_model), optimizer=OptimizerSettings(type=SABOTEUR))
        )
        update = contract.update_of(contract.datums_from(learner))
        (cluster.faults / "all_reduce-1-self-SIGSTOP").touch()
        learner.group.deadline = 3  # only now, since starting takes longer
        with pytest.raises(ModelLost, match="no answer"):
            learner.update(update)
        learner.close("errored")
        wait_until(lambda: not cluster.workers())


def test_a_run_resumes_with_other_workers_and_on_the_local_backend(cluster, tiny_model, out):
    keys = {"optimizer__lr": 1e-3, "steps": 5}
    solorl.train(runs.recipe(tiny_model, **keys), out / "local", quiet=True)
    for steps, workers in ((1, 2), (3, 1)):
        changes = {"steps": steps, "backend.workers": workers}
        solorl.train(on_ray(cluster, tiny_model, optimizer__lr=1e-3), out / "moved", changes, quiet=True)
    solorl.train(runs.recipe(tiny_model, **keys), out / "moved", quiet=True)
    assert gap(out / "local", out / "moved") < 1e-4


def test_compare_trains_as_many_runs_at_once_as_fit(cluster, tiny_model, out):
    arms = {"plain": {"baseline.type": "batch_mean"}, "kernel": {"baseline.type": "kernel"}}
    recipe = on_ray(cluster, tiny_model, arms=arms, experiment={"seeds": [0, 1], "control": "plain"})
    meeting, calls, met = threading.Barrier(2, timeout=120), itertools.count(), []

    def reward(completion_ids, **_):
        """The first two runs can only get past their first step together."""
        training = len(completion_ids) == recipe["rollouts"]
        if training and threading.current_thread() is not threading.main_thread() and next(calls) < 2:
            met.append(meeting.wait())
        return runs.low_ids(completion_ids)

    solorl.compare(recipe, out, {"backend.workers": 1}, rewards=reward, quiet=True)
    assert sorted(met) == [0, 1]
    assert json.loads((out / "verdict.json").read_text())["comparisons"][0]["seeds"] == 2


def test_what_other_jobs_hold_does_not_count_as_room(cluster, tiny_model):
    backend = RaySettings(address=cluster.address, workers=1)
    assert (backend.side_by_side(1), backend.side_by_side(6)) == (1, 2)
    other = backend.open(blueprint(tiny_model))
    try:
        wait_until(lambda: backend.side_by_side(6) == 1)
    finally:
        other.close("success")
