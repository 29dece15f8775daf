from tests.experiments.conftest import _quick_collections  # noqa: F401
