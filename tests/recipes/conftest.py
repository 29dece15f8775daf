from tests.training.conftest import _finished, finished, out, recipe, script  # noqa: F401
