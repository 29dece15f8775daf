"""A Tinker run's weights, fetched from the server."""

import httpx
import pytest
import torch
from safetensors.torch import load_file

import solorl
from solorl.backends.tinker.connection import Connection
from solorl.backends.tinker.settings import TinkerSettings
from solorl.errors import InputError
from solorl.server import service
from tests import runs
from tests.backends.tinker.served import on_tinker
from tests.training.test_origin import replies


def test_every_kept_step_exports_as_that_of_a_local_run_does(tiny_model, proxy, tmp_path):
    keys = dict(task__validation_size=4, evaluation__keep_best=True)
    served = solorl.train(on_tinker(tiny_model, proxy, **keys), tmp_path / "served", quiet=True)
    local = solorl.train(runs.recipe(tiny_model, **keys), tmp_path / "local", quiet=True)
    for number, part in enumerate(("", "best", "checkpoints/000002")):
        models = [solorl.export(run.folder / part, tmp_path / f"{run.folder.name}-{number}") for run in (served, local)]
        torch.testing.assert_close(*(load_file(model / "model.safetensors") for model in models), atol=1e-3, rtol=0)
    wanted = replies(served.folder / "eval.jsonl")
    solorl.evaluate(runs.recipe(tiny_model), tmp_path / "here", weights=served.folder, quiet=True)
    assert replies(tmp_path / "here/eval.jsonl") == wanted
    assert served.generate(row["question"] for row in runs.rows(served.folder / "eval.jsonl")) == wanted


def test_a_server_that_keeps_its_weights_is_named_as_the_cause(tiny_model, proxy, tmp_path, monkeypatch):
    run = solorl.train(on_tinker(tiny_model, proxy, steps=1), tmp_path / "run", quiet=True).folder
    monkeypatch.setattr(service.Service, "_save", refuse_external(service.Service._save))
    with pytest.raises(InputError, match="does not hand out its weights"):
        solorl.export(run, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def refuse_external(save):
    def refusing(self, body, kind, *rest, **options):
        if kind == "external_weights":
            raise InputError("not supported")
        return save(self, body, kind, *rest, **options)

    return refusing


def test_the_key_is_not_sent_to_another_address(server, proxy, tmp_path, monkeypatch):
    sent, stream = [], httpx.stream
    monkeypatch.setattr(httpx, "stream", lambda *a, **options: sent.append(options["headers"]) or stream(*a, **options))
    connection = Connection(TinkerSettings(base_url=proxy.url))
    for url in (proxy.url, server.url):
        connection.download(f"{url}/api/v1/healthz", tmp_path / "file")
    connection.close("success")
    assert sent == [{"X-API-Key": "tml-dummy"}, {}]
