from tests.training.conftest import _finished, _quick_collections, expected, finished, out, recipe, script  # noqa: F401
