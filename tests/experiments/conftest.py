from tests.training.conftest import _quick_collections, out, recipe, script  # noqa: F401
