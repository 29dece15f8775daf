import pytest

from solorl.backends.tinker.settings import TinkerSettings
from tests.backends.contract import BackendContract


class TestTinker(BackendContract):
    @pytest.fixture
    def backend(self, proxy):
        return TinkerSettings(base_url=proxy.url)
