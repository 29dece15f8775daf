import pytest

from tests.backends.tinker.proxy import Proxy
from tests.server.conftest import server  # noqa: F401


@pytest.fixture
def proxy(server, monkeypatch):  # noqa: F811
    with Proxy(server.url) as running:
        monkeypatch.setenv("TINKER_BASE_URL", running.url)
        monkeypatch.setenv("TINKER_API_KEY", "tml-dummy")
        yield running
