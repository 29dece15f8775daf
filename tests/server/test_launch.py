import pytest
from typer.testing import CliRunner

from solorl.cli.main import app
from solorl.errors import InputError
from solorl.server import launch
from tests.server.client import Raw
from tests.server.serving import in_thread


def test_any_address_but_loopback_needs_a_key(monkeypatch):
    monkeypatch.delenv("SOLORL_API_KEY", raising=False)
    assert [launch.required_key(address) for address in ("127.0.0.1", "::1", "localhost")] == [None] * 3
    for address in ("0.0.0.0", "::", ""):
        with pytest.raises(InputError, match="SOLORL_API_KEY"):
            launch.required_key(address)
    monkeypatch.setenv("SOLORL_API_KEY", "tml-secret")
    assert launch.required_key("0.0.0.0") == "tml-secret"


def test_a_server_with_a_key_answers_only_to_it_and_never_to_a_web_page(tiny_model, tmp_path):
    tried = [{}, {"x-api-key": "tml-wrong"}, {"x-api-key": "tml-right"}, {"x-api-key": "tml-right", "origin": "null"}]
    with in_thread(tiny_model, tmp_path, key="tml-right") as server, Raw(server) as raw:
        assert [raw.post("create_session", headers=headers).status_code for headers in tried] == [401, 401, 200, 403]


def test_bad_options_exit_2_and_name_the_way_out(server, tiny_model, tmp_path):
    (tmp_path / "file").touch()
    for options, message in [
        (["--model", tiny_model, "--port", server.url.rpartition(":")[2]], "Change --port"),
        (["--model", str(tmp_path / "missing"), "--port", "0"], "--model: "),
        (["--model", tiny_model, "--port", "0", "--state", str(tmp_path / "file/state")], "--state: "),
    ]:
        result = CliRunner().invoke(app, ["serve", *options])
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
