"""Whatever the network and the server do to a run, it ends as it would have without."""

import json
import logging
import socket
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

import solorl
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.backends.tinker.settings import TinkerSettings
from solorl.errors import BackendBusy, BackendError, ModelLost, RunError
from solorl.models.settings import ModelSettings
from solorl.records import Decoding, Request
from solorl.training.session import Session, closing
from solorl.training.stopping import Stop
from tests import runs
from tests.backends.contract import datums_from, update_of
from tests.backends.tinker.proxy import Proxy, drop, fail, refuse
from tests.backends.tinker.served import on_tinker, served_weights
from tests.server.serving import Process

SATURATED, UNREACHABLE, LOST = refuse(429, "saturated"), refuse(503, "engine_unreachable"), refuse(410, "model_lost")
EVALUATION, STEP = 6, 8


def train(model, proxy, state, folder, **overrides):
    solorl.train(on_tinker(model, proxy, steps=4, baseline__type="kernel", **overrides), folder, quiet=True)
    assert not proxy.faults, "a fault was never injected"
    asked = {
        (c.json["sampling_session_id"], c.json["seq_id"]): c.json["sampling_params"] for c in proxy.sent("asample")
    }
    return SimpleNamespace(
        weights={name: weight.tobytes() for name, weight in served_weights(folder, state).items()},
        rewards=[row["reward_mean"] for row in runs.rows(folder / "metrics.jsonl")],
        seeds=Counter(params["seed"] for params in asked.values() if params["temperature"]),
        restores=json.loads((folder / "manifest.json").read_text()).get("restores", []),
    )


@pytest.fixture(scope="module")
def undisturbed(tiny_model, server, tmp_path_factory):
    with Proxy(server.url) as proxy:
        return train(tiny_model, proxy, server.state, tmp_path_factory.mktemp("undisturbed"))


def assert_same(found, undisturbed):
    assert found.weights == undisturbed.weights
    assert found.rewards == undisturbed.rewards
    assert found.seeds == undisturbed.seeds, "a journalled batch was sampled again"


def test_refusals_and_dropped_replies_change_nothing(proxy, server, tiny_model, tmp_path, undisturbed):
    proxy.spoil("asample", EVALUATION + 3, SATURATED)
    proxy.spoil("asample", EVALUATION + 5, drop)
    proxy.spoil("asample result", EVALUATION + STEP + 1, UNREACHABLE)
    proxy.spoil("forward_backward", 1, UNREACHABLE)
    proxy.spoil("forward_backward", 3, drop)
    proxy.spoil("forward_backward result", 3, fail("capacity exhausted"))
    proxy.spoil("optim_step", 1, SATURATED)
    proxy.spoil("optim_step", 3, drop)
    proxy.spoil("optim_step result", 3, drop)
    proxy.spoil("save_weights", 2, drop)
    found = train(tiny_model, proxy, server.state, tmp_path)
    assert_same(found, undisturbed)
    assert (found.restores, proxy.endings()) == ([], ["success"])


@pytest.mark.parametrize("fault", [SATURATED, UNREACHABLE, refuse(402, "billing")], ids=["429", "503", "402"])
def test_samples_that_are_turned_away_past_the_deadline_cost_no_model(fault, proxy, blueprint, monkeypatch, caplog):
    def sample(learner):
        return learner.sample([Request((5, 6), 0)], Decoding(2, 1.0, ()))

    settings, stop = TinkerSettings(base_url=proxy.url), Stop()
    with closing(Session(settings, blueprint, stop)) as session:
        expected = session.call(sample)
        session.backend = settings.model_copy(update={"deadline_seconds": 3.0, "busy_waits": (60.0,)})
        proxy.always["asample"] = fault
        monkeypatch.setattr(stop, "check", proxy.always.clear)  # the server recovers once the wait begins
        assert session.call(sample) == expected
        assert "is busy (Tinker answers" in caplog.text and "was lost" not in caplog.text

        session.backend = settings.model_copy(update={"deadline_seconds": 3.0, "busy_waits": ()})
        proxy.always["asample"] = fault
        with pytest.raises(BackendError, match=r"still busy.*busy_waits"):
            session.call(sample)
        session.backend = settings


def test_a_lost_model_is_restored_and_replayed(proxy, server, tiny_model, tmp_path, undisturbed):
    proxy.spoil("optim_step result", 2, LOST)  # the step was taken
    proxy.spoil("forward_backward", 3, LOST)  # while step 1 is replayed
    proxy.spoil("optim_step result", 6, fail("checkpoint recovery required"))  # in step 4, after a checkpoint
    found = train(tiny_model, proxy, server.state, tmp_path)
    assert_same(found, undisturbed)
    assert [(restore["checkpoint"], restore["replayed"]) for restore in found.restores] == [(0, 1), (2, 1)]
    assert proxy.endings() == ["errored"] * 3 + ["success"]


def test_rollouts_lost_in_flight_are_sampled_again_and_counted(proxy, server, tiny_model, tmp_path, undisturbed):
    proxy.spoil("asample result", EVALUATION + 2 * STEP, LOST)
    found = train(tiny_model, proxy, server.state, tmp_path)
    assert found.weights == undisturbed.weights
    assert (found.seeds - undisturbed.seeds).total() == STEP
    assert json.loads((tmp_path / "summary.json").read_text())["lost_rollouts"] == STEP


@pytest.mark.slow
def test_a_call_that_is_never_answered_ends_at_the_deadline(proxy, server, tiny_model, tmp_path, undisturbed):
    over = threading.Event()
    proxy.spoil("optim_step result", 2, lambda call: over.wait() and None)
    found = train(tiny_model, proxy, server.state, tmp_path, backend__deadline_seconds=20)
    over.set()
    assert_same(found, undisturbed)
    assert "no answer within 20 s" in found.restores[0]["cause"]


@pytest.mark.slow
def test_a_run_survives_a_server_that_is_killed_in_mid_step(tiny_model, tmp_path, undisturbed):
    def restart(call):
        process.kill()
        process.start()

    with Process(tiny_model, tmp_path / "state") as process, Proxy(process.url) as proxy:
        proxy.spoil("optim_step", 4, restart)
        found = train(tiny_model, proxy, process.state, tmp_path / "run")
    assert_same(found, undisturbed)
    (restore,) = found.restores
    assert (restore["checkpoint"], restore["replayed"]) == (2, 1)
    assert "model_lost" in restore["cause"]


@pytest.fixture
def blueprint(tiny_model):
    return Blueprint(ModelSettings(name=tiny_model, lora_rank=4), OptimizerSettings(), 0)


@pytest.fixture
def learner(proxy, blueprint):
    opened = TinkerSettings(base_url=proxy.url).open(blueprint)
    yield opened
    opened.close("success")


@pytest.mark.parametrize(
    ("name", "fault", "kind"),
    [
        ("asample", refuse(400, "bad_request", "prompt has 4290 tokens"), None),
        ("asample result", fail("prompt has 4290 tokens, and 410 are allowed", "user"), None),
        ("asample", refuse(401, "unauthorized"), None),
        ("asample", LOST, ModelLost),
        ("create_sampling_session", SATURATED, BackendBusy),
        ("forward_backward result", fail("capacity exhausted"), BackendBusy),
        ("forward_backward result", refuse(409, "conflict"), ModelLost),
        ("forward_backward", refuse(413, "too_large", "429 datums"), None),
    ],
)
def test_errors_are_classed_by_type_and_status_and_stop_the_step(proxy, learner, name, fault, kind):
    proxy.always[name] = fault
    with pytest.raises(BackendError) as raised:
        learner.update(update_of(datums_from(learner)))
    assert next((each for each in (BackendBusy, ModelLost) if isinstance(raised.value, each)), None) is kind
    assert not proxy.sent("optim_step")


def test_an_address_where_nothing_listens_is_named(blueprint):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(BackendError, match=f"Nothing answers at {url}"):
            TinkerSettings(base_url=url, deadline_seconds=0.1).open(blueprint)


def test_no_secret_reaches_the_run_folder_or_a_log(proxy, tiny_model, tmp_path, monkeypatch, caplog, capfd):
    """The variables' names do not look secret, and the server repeats the headers in its errors."""
    secrets = {"FIRST": "tml-hunter-one", "SECOND": "wk-hunter-two", "THIRD": "ws-hunter-three"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    for name in (None, "solorl", "tinker"):
        caplog.set_level(logging.DEBUG, name)
    proxy.spoil("optim_step", 1, lambda call: (410, {"error": "model_lost", "detail": call.headers}))
    proxy.spoil("optim_step result", 1, lambda call: fail(f"capacity exhausted: {call.headers}")(call))
    proxy.spoil("optim_step", 4, lambda call: (403, {"detail": call.headers}))
    headers = {"Modal-Key": "SECOND", "Modal-Secret": "THIRD"}
    with pytest.raises(RunError, match=r"backend\.headers_env") as raised:
        solorl.train(on_tinker(tiny_model, proxy, backend__api_key_env="FIRST", backend__headers_env=headers), tmp_path)

    sent = proxy.sent("optim_step")[0].headers
    assert [sent["x-api-key"], sent["modal-key"], sent["modal-secret"]] == [*secrets.values()]
    assert "[secret]" in (tmp_path / "failure.json").read_text()
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()] == []
    assert "hunter" not in str(raised.value) + caplog.text + "".join(capfd.readouterr())
