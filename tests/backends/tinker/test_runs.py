"""Whole runs through the real SDK, against `solorl serve`."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import solorl
from solorl.engine.tape import Tape
from solorl.errors import RunError, Stopped
from solorl.server.hosting import host
from tests import runs
from tests.backends.tinker.served import on_tinker, served_weights


@pytest.mark.parametrize(
    "overrides",
    [
        dict(baseline__type="kernel", optimizer__max_gradient_norm=0.5, optimizer__weight_decay=0.1),
        dict(
            baseline__type="group",
            group_size=4,
            sampling__temperature=0.7,
            loss={"type": "gspo", "updates_per_batch": 2, "kl_penalty": 0.1},
        ),
        dict(baseline__type="kernel", sampling__stop=[*"abcdefghijklmnopqrstuvwxyz"]),
        dict(baseline__type="kernel", optimizer__lr="auto", sampling__target_entropy=0.3, steps=6),
        pytest.param(dict(baseline__type="group", group_size=50, rollouts=600, steps=2), marks=pytest.mark.slow),
    ],
    ids=["kernel", "gspo", "stop strings", "auto", "more rollouts than can be in flight"],
)
def test_a_run_ends_with_the_local_backends_weights(proxy, server, tiny_model, tmp_path, overrides):
    solorl.train(runs.recipe(tiny_model, **overrides), tmp_path / "local", quiet=True)
    solorl.train(on_tinker(tiny_model, proxy, **overrides), tmp_path / "served", quiet=True)
    local, served = (
        load_file(tmp_path / "local/final/adapter_model.safetensors"),
        served_weights(tmp_path / "served", server.state),
    )
    assert served.keys() == local.keys()
    assert max(np.abs(weight).max() for name, weight in local.items() if "lora_B" in name) > 5e-3
    assert max(np.abs(served[name] - local[name]).max() for name in local) <= 1e-5
    assert proxy.endings() == ["success"]
    asked = any(call.json.get("prompt_logprobs") for call in proxy.sent("asample"))
    assert asked == (overrides["baseline__type"] == "kernel")


def test_a_step_is_one_batch_whose_activations_the_update_reuses(proxy, server, tiny_model, tmp_path, monkeypatch):
    batches, found, generate, locate = [], [], host.generate, Tape.locate
    monkeypatch.setattr(host, "generate", lambda *a, **k: batches.append(len(a[1])) or generate(*a, **k))
    monkeypatch.setattr(Tape, "locate", lambda *a: found.append(locate(*a)) or found[-1])
    solorl.train(on_tinker(tiny_model, proxy), tmp_path, quiet=True)
    assert batches == [6, 8, 8, 8, 6]
    assert [rows is not None for rows in found[-3:]] == [True] * 3


def test_arms_start_from_one_saved_state_and_train_side_by_side(proxy, tiny_model, tmp_path):
    arms = {"mean": {"baseline": {"type": "batch_mean"}}, "kernel": {"baseline": {"type": "kernel"}}}
    recipe = on_tinker(tiny_model, proxy, steps=2, arms=arms, experiment={"control": "mean"})
    solorl.compare(recipe, tmp_path, quiet=True)
    assert len(json.loads((tmp_path / "verdict.json").read_text())["comparisons"]) == 1
    assert len(proxy.sent("create_model")) == 1
    lifecycle = [call.route.split("/")[-1] for call in proxy.calls if call.route.endswith(("create_session", "finish"))]
    assert lifecycle[-4:] == ["create_session", "create_session", "finish", "finish"]
    assert len({call.json["path"] for call in proxy.sent("load_weights")[-2:]}) == 1


def test_eval_takes_a_tinker_path_or_the_run_that_recorded_it(proxy, tiny_model, tmp_path):
    def predictions(folder):
        return [(row["value"], row["prediction"]) for row in runs.rows(folder / "eval.jsonl")]

    recipe, run = on_tinker(tiny_model, proxy, optimizer__lr=0.1), tmp_path / "run"
    solorl.train(recipe, run, quiet=True)
    paths = json.loads((run / "final/tinker_config.json").read_text())
    for number, weights in enumerate([paths["sampler_path"], paths["state_path"], run, None]):
        solorl.evaluate(recipe, tmp_path / str(number), weights=weights, quiet=True)
        assert (predictions(tmp_path / str(number)) == predictions(run)) == (weights is not None)


def test_a_crashed_run_closes_its_session_as_errored(proxy, tiny_model, tmp_path):
    def crashing(completions, **_):
        raise ZeroDivisionError

    with pytest.raises(RunError, match="crashing"):
        solorl.train(on_tinker(tiny_model, proxy), tmp_path, rewards=crashing, quiet=True)
    assert proxy.endings() == ["errored"]


def test_an_interrupted_run_closes_its_session_as_interrupted(proxy, tiny_model, tmp_path):
    with pytest.raises(Stopped):
        solorl.train(on_tinker(tiny_model, proxy, max_seconds=1e-6), tmp_path, quiet=True)
    assert proxy.endings() == ["interrupted"]
