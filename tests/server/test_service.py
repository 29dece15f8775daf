"""Order, limits, expiry and the state folder, by plain HTTP."""

import json
import threading
import time

import pytest
import tinker

from tests import tiny
from tests.server.client import Raw, datum, folder_of, outputs, train_once
from tests.server.serving import in_thread
from tests.training.folders import flip_a_bit


@pytest.fixture
def raw(server):
    with Raw(server) as client:
        yield client


def test_operations_run_in_order_and_once_however_they_arrive(raw, server, monkeypatch):
    model, saved = raw.new_model(), []
    monkeypatch.setattr(server.service.store, "save", lambda path, *_: saved.append(path.rpartition("/")[2]))
    replies = [raw.save(model, number, f"n{number}") for number in (3, 2, 3, 5, 1, 2, 4, 1)]
    assert [raw.result(reply).json()["path"][-1] for reply in replies] == [*"32351241"]
    assert saved == ["n1", "n2", "n3", "n4", "n5"]


@pytest.mark.parametrize("name", ["../up", "..", "a/b", "a\\b", "/root", "", ".hidden", "x" * 200, "a\n", "a\0"])
def test_a_checkpoint_name_cannot_leave_the_state_folder(raw, server, name):
    session = raw.new_session()
    model, before = raw.new_model(session), set(server.state.parent.rglob("*"))
    assert raw.save(model, 1, name).status_code == 400
    path = f"tinker://{model}/weights/{name}"
    assert raw.ask("load_weights", session_id=session, model_seq_id=1, path=path, optimizer=False).status_code == 400
    assert set(server.state.parent.rglob("*")) <= before
    assert raw.result(raw.save(model, 2, "fine")).json()["path"].endswith("/weights/fine")
    raw.ask(f"sessions/{session}/finish", reason={"type": "success"})


def test_a_name_is_kept_once_unless_it_is_overwritten_or_deleted(sdk, server, tiny_model):
    trainer = sdk.create_lora_training_client(tiny_model, rank=2).result()
    path = trainer.save_state("same").result().path
    with pytest.raises(tinker.RequestFailedError, match="exists"):
        train_once(trainer).save_state("same").result()
    trainer.save_state("same", overwrite=True).result()
    assert (outputs(sdk.create_training_client_from_state(path).result()) == outputs(trainer)).all()
    tinker.RestClient(base_url=server.url, api_key="tml-dummy").delete_checkpoint_from_tinker_path(path).result()
    assert not folder_of(server, path).exists()


def test_a_damaged_checkpoint_is_not_loaded(sdk, server, tiny_model):
    path = sdk.create_lora_training_client(tiny_model, rank=2).result().save_state("state").result().path
    file = folder_of(server, path) / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"rot!")
    with pytest.raises(tinker.RequestFailedError, match="damaged"):
        sdk.create_training_client_from_state(path).result()


def test_damaged_weights_are_not_sampled_from(sdk, server, tiny_model):
    path = sdk.create_lora_training_client(tiny_model, rank=2).result().save_weights_for_sampler("w").result().path
    flip_a_bit(folder_of(server, path) / "adapter_model.safetensors")
    with pytest.raises(tinker.BadRequestError, match="damaged"):
        sdk.create_sampling_client(path).result()


def test_a_checkpoint_in_a_newer_format_is_refused_and_never_expired(raw, server):
    session = raw.new_session()
    path = raw.result(raw.save(raw.new_model(session), 1, "newer")).json()["path"]
    file = folder_of(server, path) / "checkpoint.json"
    assert json.loads(file.read_text())["format"] == 1
    file.write_text('{"format": 2, "expires": 1}')
    reply = raw.ask("load_weights", session_id=session, model_seq_id=1, path=path, optimizer=False)
    assert "is in format 2, which a newer solorl wrote" in reply.json()["detail"]
    server.service.store.expire()
    assert file.exists()
    raw.ask(f"sessions/{session}/finish", reason={"type": "success"})


def test_a_restart_keeps_saved_states_and_loses_models(tiny_model, tmp_path):
    def load(raw):
        return raw.ask("load_weights", session_id=raw.new_session(), model_seq_id=0, path=path, optimizer=True)

    with in_thread(tiny_model, tmp_path / "state") as server, Raw(server) as raw:
        model = raw.new_model()
        saving = raw.save(model, 1, "kept")
        path = raw.result(saving).json()["path"]
    with in_thread(tiny_model, tmp_path / "state") as server, Raw(server) as raw:
        for reply in (raw.save(model, 2, "next"), raw.result(saving)):
            assert (reply.status_code, reply.json()["error"]) == (410, "model_lost")
        assert raw.result(load(raw)).json()["type"] == "load_weights"
    with in_thread(tiny.save(tmp_path / "other", seed=1), tmp_path / "state") as server, Raw(server) as raw:
        assert "another base model" in load(raw).json()["detail"]


def test_what_is_not_supported_or_not_understood_gets_a_clear_400(raw):
    model = raw.new_model()
    for reply, detail in [
        (raw.get("training_runs"), "does not support GET /api/v1/training_runs"),
        (raw.post("asample", content=b"{not json"), "the body"),
        (raw.post("forward_backward", json={"model_id": model}), "protobuf"),
        (raw.ask("optim_step", model_id=model, seq_id=1, adam_params={"beta1": 2}), "adam_params.beta1"),
        (raw.ask("save_weights_external", model_id=model, seq_id=2), "path"),
    ]:
        assert (reply.status_code, detail in reply.json()["detail"]) == (400, True), reply.text
    assert "path" in raw.result(raw.save(model, 3, "after")).json()


def test_a_large_request_gets_413_and_uses_up_its_number(tiny_model, tmp_path):
    limits = dict(request_bytes=5000, request_tokens=100, sequence_tokens=40)
    with in_thread(tiny_model, tmp_path, **limits) as server, Raw(server) as raw:
        assert raw.ask("create_session", tags=["x" * 5000]).status_code == 413
        assert raw.post("create_session", content=iter([b" " * 3000] * 2)).status_code == 413
        with tinker.ServiceClient(base_url=server.url, api_key="tml-dummy") as sdk:
            trainer = sdk.create_lora_training_client(tiny_model, rank=2).result()
            for rows, length, limit in [(20, 30, "5,000"), (4, 30, "100"), (1, 50, "40")]:
                with pytest.raises(tinker.APIStatusError, match=f"413.*limit of {limit}\\."):
                    trainer.forward([datum(range(length))] * rows, "cross_entropy").result()
            assert len(outputs(trainer)) == 7


def test_a_full_server_answers_429_until_there_is_room(tiny_model, tmp_path):
    with in_thread(tiny_model, tmp_path, queued_requests=2, models=1, sessions=1) as server, Raw(server) as raw:
        session, release = raw.new_session(), threading.Event()
        model = raw.new_model(session)
        server.call(server.service.worker.run, lambda: release.wait(60))
        queued = [raw.save(model, number, f"n{number}") for number in (1, 2)]
        refused = [raw.save(model, 3, "n3"), raw.create(session, 1), raw.ask("create_session")]
        release.set()
        assert [(reply.status_code, reply.json()["error"]) for reply in refused] == [(429, "saturated")] * 3
        raw.result(queued[-1])
        assert raw.result(raw.save(model, 3, "n3")).json()["path"].endswith("n3")
        raw.ask(f"sessions/{session}/finish", reason={"type": "success"})
        assert raw.new_model() != model


def test_old_results_stalled_models_and_idle_sessions_expire(tiny_model, tmp_path):
    def after(seconds):
        server.call(server.service.expire, time.monotonic() + seconds)
        replies = raw.result(done), raw.ask("get_info", model_id=stalled), raw.ask("get_info", model_id=idle)
        return [reply.status_code for reply in replies]

    limits = dict(result_seconds=1000, gap_seconds=2000, session_seconds=3000)
    with in_thread(tiny_model, tmp_path, **limits) as server, Raw(server) as raw:
        idle, stalled = raw.new_model(), raw.new_model()
        raw.result(done := raw.save(idle, 1, "done"))
        raw.save(stalled, 2, "first-never-comes")
        assert after(0) == [200, 200, 200]
        assert after(1001) == [410, 200, 200]
        assert after(2001) == [410, 410, 200]
        assert after(3001) == [410, 410, 410]


def test_a_checkpoint_expires_with_its_ttl(raw, server, monkeypatch):
    model, now = raw.new_model(), time.time()
    brief = raw.result(raw.ask("save_weights", model_id=model, seq_id=1, path="brief", ttl_seconds=1000))
    lasting = raw.result(raw.save(model, 2, "lasting"))
    monkeypatch.setattr(time, "time", lambda: now + 5000)
    server.service.store.expire()
    assert [folder_of(server, reply.json()["path"]).exists() for reply in (brief, lasting)] == [False, True]
