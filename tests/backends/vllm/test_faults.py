"""Recipes that no server could serve, and servers that misbehave."""

import socket
import threading
from pathlib import Path

import pytest

from solorl.errors import BackendError, InputError
from solorl.recipes.loading import load_recipe
from solorl.store.journal import Journal
from solorl.training.setup import Setup
from tests import runs
from tests.backends.vllm.conftest import FLAGS
from tests.backends.vllm.standin import Engine, Refused
from tests.training import faulty
from tests.training.folders import files, results, train


@pytest.fixture
def short(recipe, standin, script):
    keys = dict(backend__type=faulty.Faulty, rollouts=4, task__eval_size=2, sampling__max_tokens=2)
    return lambda **overrides: recipe(standin, **keys | overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(sampler__type="learner", sampler__lag=1), "lag needs a sampler beside the learner"),
        (dict(sampler__type="sglang"), "'learner' or 'vllm'"),
        (dict(sampler__lag=-1), "sampler.lag"),
        (dict(sampler__lag=65), "at most 64"),
        (dict(sampler__base_url="ftp://127.0.0.1"), "give an address such as"),
        (dict(sampler__base_url="http://127.0.0.1:99999"), "give an address such as"),
        (dict(sampler__base_url="http://me:hunter2@127.0.0.1"), "VLLM_API_KEY"),
        (dict(model__lora_rank=0), "model.lora_rank = 32"),
        (dict(baseline__type="probe"), "no hidden states"),
        (dict(backend__type="tinker"), "cannot read this backend's weights"),
        (dict(sampling__temperature=0.001), "from 0.01 to 2"),
        (dict(sampling__temperature=2.5), "from 0.01 to 2"),
    ],
)
def test_a_recipe_that_no_server_could_serve_is_refused(model, overrides, message):
    with pytest.raises(InputError, match=message) as refused:
        Setup(load_recipe(runs.recipe(model, **{"sampler__type": "vllm"} | overrides)))
    assert "hunter2" not in str(refused.value)


def test_an_address_is_taken_as_people_write_it_but_not_without_a_type(model):
    for url in ("127.0.0.1:81", "http://127.0.0.1:81/", " http://127.0.0.1:81/v1/"):
        sampler = load_recipe(runs.recipe(model, sampler__type="vllm", sampler__base_url=url)).sampler
        assert sampler.base_url == "http://127.0.0.1:81"
    with pytest.raises(InputError, match=r'sampler\.type = "vllm"'):
        load_recipe(runs.recipe(model, sampler__base_url=url))


def test_no_server_or_another_kind_is_refused_before_the_model_loads(short, standin, script, tmp_path):
    with socket.socket() as closed, pytest.raises(InputError, match="no vLLM server answers"):
        closed.bind(("127.0.0.1", 0))
        train(short(sampler__base_url=f"127.0.0.1:{closed.getsockname()[1]}"), tmp_path / "run")
    with pytest.raises(InputError, match="does not list its models"):
        train(short(sampler__base_url=f"{standin.url}/docs"), tmp_path / "run")
    assert not script.calls
    assert not (tmp_path / "run").exists()


def test_a_key_reaches_the_server_and_no_file(short, standin, model, tmp_path, monkeypatch):
    standin.engine = Engine(model, [*FLAGS, "--api-key", "open-sesame"])
    with pytest.raises(InputError, match="VLLM_API_KEY"):
        train(short(), tmp_path)
    monkeypatch.setenv("VLLM_API_KEY", "open-sesame\n")
    train(short(steps=1), tmp_path)
    assert not any(b"open-sesame" in data for data in files(tmp_path).values())


def test_a_server_that_cannot_see_the_run_gets_a_folder_of_its_own(short, standin, tmp_path):
    def sees_only_shared(path, body):
        if "lora_path" in body and Path(body["lora_path"]).parent != tmp_path / "shared":
            body["lora_path"] = str(tmp_path / "absent")

    standin.before = sees_only_shared
    with pytest.raises(InputError, match=r"cannot see .* Set sampler\.folder"):
        train(short(), tmp_path / "run")
    train(short(steps=1, sampler__folder=tmp_path / "shared"), tmp_path / "run")
    assert not any((tmp_path / "shared").iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"return_token_ids": False}, "Upgrade vLLM"),
        ({"top_k": 5}, "from the learner's"),
        ({"max_tokens": 1}, "1 of 2"),
    ],
)
def test_a_server_that_overrides_a_field_is_refused(short, standin, tmp_path, change, message):
    standin.before = lambda path, body: "prompt" in body and body.update(change)
    with pytest.raises(InputError, match=message):
        train(short(), tmp_path)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_server_that_ignores_adapters_is_found_once_they_matter(short, standin, tmp_path, lag):
    standin.engine.adapted = lambda folder: standin.engine.model
    with pytest.raises(InputError, match="from the learner's"):
        train(short(steps=8, sampler__lag=lag, optimizer__lr=0.03), tmp_path)
    assert Journal(tmp_path).committed <= 3


def test_a_server_that_comes_back_with_other_flags_gives_no_rollout(short, standin, model, script, tmp_path):
    script.after["update", 1] = lambda: setattr(standin, "engine", Engine(model, ["--enable-lora"]))
    with pytest.raises(InputError, match="--logprobs-mode"):
        train(short(sampling__temperature=0.7), tmp_path)
    assert not Journal(tmp_path).begun(2)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_dead_or_silent_server_ends_the_run_which_then_resumes_unchanged(short, standin, script, tmp_path, lag):
    impatient = short(sampler__lag=lag, backend__busy_waits=[0.1], backend__deadline_seconds=0.3)
    train(short(sampler__lag=lag), tmp_path / "whole")
    script.reset()
    script.after["update", 1] = standin.kill
    with pytest.raises(BackendError, match=r"has not come back|lost 4 times"):
        train(impatient | {"backend.deadline_seconds": 60}, tmp_path / "run")
    standin.restart()

    woken = threading.Event()
    standin.before = lambda path, body: "prompt" in body and woken.wait()
    with pytest.raises(BackendError, match="deadline_seconds"):
        train(impatient, tmp_path / "run")
    woken.set()

    def busy_once(path, body):
        if "prompt" in body and (tmp_path / "run/journal/000003.sampling").exists() and not refused:
            refused.append(path)
            raise Refused(503, "busy")

    refused, standin.before = [], busy_once
    train(short(sampler__lag=lag), tmp_path / "run")
    assert refused
    assert results(tmp_path / "run") == results(tmp_path / "whole")
    assert not (tmp_path / "run/.adapters").exists()
