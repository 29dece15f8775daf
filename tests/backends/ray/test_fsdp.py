"""Two sharded workers on two real nodes, held to the local backend."""

import json
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import solorl
from solorl.backends.local.settings import LocalSettings
from solorl.backends.ray.settings import RaySettings
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.errors import BackendError
from solorl.models.settings import ModelSettings
from tests import runs, tiny
from tests.backends import contract
from tests.backends.ray.test_cluster import SABOTEUR, causes, gap, on_ray

pytestmark = pytest.mark.slow

EXPERTS = dict(tiny.TUNED["llama"], num_local_experts=3)


@pytest.fixture
def pair(cluster):
    """Opens a sharded learner and a local one. A pass holds a sequence or two, so the workers have unequally many."""
    with ExitStack() as stack:

        def open_both(blueprint):
            backends = RaySettings(address=cluster.address, shard=True, token_budget=12), LocalSettings(device="cpu")
            learners = [backend.open(blueprint) for backend in backends]
            for learner in learners:
                stack.callback(learner.close, "success")
            return learners

        yield open_both


def blueprint(name, optimizer="adamw", **model):
    optimizer = OptimizerSettings(type=optimizer, max_gradient_norm=1.0, eps=1e-5)
    return Blueprint(ModelSettings(name=str(name), **model), optimizer, 0)


def written(method, folder):
    folder.mkdir()
    method(folder)
    return folder


def assert_alike(ours, theirs, tolerance):
    assert sorted(file.name for file in ours.iterdir()) == sorted(file.name for file in theirs.iterdir())
    for file in theirs.glob("*.json"):
        assert json.loads((ours / file.name).read_text()) == json.loads(file.read_text())
    for file in theirs.glob("*.safetensors"):
        torch.testing.assert_close(load_file(ours / file.name), load_file(file), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "config", "keys"),
    [
        ("llama", {"tie_word_embeddings": True, "vocab_size": 265}, {"lora_rank": 0}),
        ("cohere", {}, {"lora_rank": 1, "optimizer": "muon"}),  # one worker has no row of a factor
        ("qwen3_5_text", {}, {"lora_rank": 4}),
        ("mixtral", {}, {"lora_rank": 0}),
    ],
    ids=["tied-and-uneven", "scaled-logits", "recurrent", "experts"],
)
def test_unequal_and_empty_shares_give_the_local_backends_files(
    pair, tmp_path, monkeypatch, architecture, config, keys
):
    monkeypatch.setitem(tiny.BATCHED, "mixtral", EXPERTS)
    sharded, local = pair(blueprint(tiny.save(tmp_path / "model", architecture, **config), **keys))
    datums, sampled = contract.datums_from(local), contract.datums_from(sharded)
    assert [datum.sampled_ids for datum in sampled] == [datum.sampled_ids for datum in datums]
    for batch in datums, datums[:1]:
        ours, theirs = (learner.update(contract.update_of(batch)) for learner in (sharded, local))
        assert (ours.loss, ours.gradient_norm) == pytest.approx((theirs.loss, theirs.gradient_norm), rel=1e-4)
    for initial in True, False:
        ours, theirs = (contract.outputs(learner, datums[:1], initial=initial) for learner in (sharded, local))
        assert ours == pytest.approx(theirs, abs=1e-4)
    for method in "export", "save":
        ours, theirs = (written(getattr(each, method), tmp_path / f"{method}{id(each)}") for each in (sharded, local))
        assert_alike(ours, theirs, 1e-5)
    sharded.load(theirs)
    assert_alike(written(sharded.save, tmp_path / "again"), theirs, 0)


def test_steps_in_bfloat16_reach_weights_that_it_would_round(pair, tiny_model, tmp_path):
    learners = pair(blueprint(tiny_model, lora_rank=0, dtype="bfloat16"))
    update = replace(contract.update_of(contract.datums_from(learners[1])), lr=1e-6)
    before = load_file(written(learners[1].export, tmp_path / "before") / "model.safetensors")
    ours, theirs = (learner.update(update).gradient_norm for learner in learners)
    assert ours == pytest.approx(theirs, rel=0.05)
    after = load_file(written(learners[0].export, tmp_path / "after") / "model.safetensors")
    moves = torch.cat([(after[name] - before[name]).abs().flatten() for name in before if "proj" in name])
    assert moves.max() < 2e-6
    assert (moves > 0).float().mean() > 0.9


def test_an_adapter_goes_on_training_and_stays_the_reference(pair, tiny_model, tmp_path):
    first = LocalSettings(device="cpu").open(blueprint(tiny_model, lora_rank=4))
    datums = contract.datums_from(first)
    first.update(contract.update_of(datums))
    sharded, local = pair(blueprint(tiny_model, adapter=str(written(first.export, tmp_path / "adapter")), lora_rank=4))
    poisoned = replace(datums[0], sampler_logprobs=(-1e4,) * len(datums[0].advantages))
    assert not sharded.update(contract.update_of([poisoned, datums[1]])).finite
    for learner in sharded, local:
        learner.update(contract.update_of(datums))
    assert contract.outputs(sharded, datums, initial=True) == pytest.approx(contract.outputs(first, datums), abs=1e-4)
    assert contract.outputs(sharded, datums) == pytest.approx(contract.outputs(local, datums), abs=1e-4)


def test_a_run_survives_a_killed_worker_and_moves_between_backends(cluster, tiny_model, tmp_path):
    keys = {"model__lora_rank": 0, "optimizer__type": SABOTEUR, "optimizer__lr": 1e-3, "rollouts": 5, "steps": 4}
    sharded = on_ray(cluster, tiny_model, backend__shard=True, **keys)
    solorl.train(runs.recipe(tiny_model, **keys), tmp_path / "local", quiet=True)
    solorl.train(sharded, tmp_path / "undisturbed", quiet=True)
    assert gap(tmp_path / "local", tmp_path / "undisturbed") < 1e-4

    (cluster.faults / "backward-4-self-SIGKILL").touch()
    solorl.train(sharded, tmp_path / "killed", quiet=True)
    assert [cause.partition(":")[0] for cause in causes(tmp_path / "killed")] == ["model lost"]
    assert runs.weights(tmp_path / "killed") == runs.weights(tmp_path / "undisturbed")

    for run in "local", "killed":
        solorl.train(runs.recipe(tiny_model, **keys), tmp_path / run, {"steps": 5}, quiet=True)
    assert gap(tmp_path / "local", tmp_path / "killed") < 1e-4


def test_the_checkpoint_of_another_adapter_is_refused(pair, tiny_model, tmp_path):
    other = LocalSettings(device="cpu").open(blueprint(tiny_model, lora_rank=2))
    with pytest.raises(BackendError, match="other holds the weights of another model or adapter"):
        pair(blueprint(tiny_model, lora_rank=4))[0].load(written(other.save, tmp_path / "other"))
