"""`push_to_hub`, with the hub's real client and a stand-in for its server on this machine."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import solorl
from tests import runs
from tests.training.folders import files

TOKEN = "hf_only_for_this_test"


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        status, reply = 200, {}
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status = 401
        elif self.path == "/api/repos/create":
            server.created, reply = json.loads(body), {"url": f"{server.url}/me/mine"}
        elif "/preupload/" in self.path:
            entry = {"uploadMode": "regular", "shouldIgnore": False}
            reply = {"files": [entry | {"path": file["path"]} for file in json.loads(body)["files"]]}
        elif self.path == "/api/models/me/mine/commit/main":
            sent = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            server.files |= {file["path"]: base64.b64decode(file["content"]) for file in sent}
            reply = {"commitUrl": f"{server.url}/me/mine/commit/1", "commitOid": "1" * 40}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.files = f"http://127.0.0.1:{server.server_port}", {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in {"ENDPOINT": server.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()


def test_the_exported_folder_reaches_a_private_repository_or_stays_for_another_try(
    hub, tiny_model, tmp_path, monkeypatch
):
    run = solorl.train(runs.recipe(tiny_model, steps=1), tmp_path / "run", quiet=True).folder
    with pytest.raises(solorl.InputError, match="owner/name"):
        solorl.export(run, tmp_path / "model", push_to_hub="me/my/model")
    exported = solorl.export(run, tmp_path / "model", push_to_hub="me/mine")
    assert hub.files == files(exported) and "model.safetensors" in hub.files
    assert hub.created.get("visibility") == "private" or hub.created["private"]
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    with pytest.raises(solorl.RunError, match="hf upload me/mine"):
        solorl.export(run, tmp_path / "again", push_to_hub="me/mine")
    assert files(tmp_path / "again") == files(exported)
