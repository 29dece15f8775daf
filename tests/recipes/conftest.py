from tests.training.conftest import out, recipe, script  # noqa: F401
