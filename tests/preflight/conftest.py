from tests.training.conftest import _quick_collections  # noqa: F401
