import pytest

from solorl.backends.local.settings import LocalSettings
from tests.backends.contract import BackendContract


class TestLocal(BackendContract):
    @pytest.fixture(params=["auto", "batched"])
    def backend(self, request):
        return LocalSettings(path=request.param, device="cpu")
