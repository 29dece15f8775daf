import pytest
import tinker

from tests.server.serving import in_thread


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    with in_thread(tiny_model, tmp_path_factory.mktemp("state")) as running:
        yield running


@pytest.fixture
def sdk(server, monkeypatch):
    monkeypatch.setenv("TINKER_BASE_URL", server.url)
    with tinker.ServiceClient(base_url=server.url, api_key="tml-dummy") as client:
        yield client
