import functools
import gc
import shutil

import pytest

from tests import runs
from tests.training import faulty, folders


@pytest.fixture(autouse=True)
def _quick_collections():
    """Closing a learner collects garbage, and walking the libraries' objects takes longer than a tiny run."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def script(monkeypatch):
    """The cues and the call log of this test's backend."""
    monkeypatch.setattr(faulty.Faulty, "script", faulty.Script())
    return faulty.Faulty.script


@pytest.fixture(scope="session")
def recipe(tiny_model):
    """Makes the recipe of three steps that `finished` ran, with any overrides."""
    return functools.partial(runs.recipe, tiny_model, backend__type=faulty.Faulty)


@pytest.fixture(scope="session")
def _finished(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(faulty.Faulty, "script", faulty.Script())
        folders.train(recipe(), folder)
    return folder


@pytest.fixture
def finished(_finished, tmp_path):
    """This test's own copy of an uninterrupted run."""
    return shutil.copytree(_finished, tmp_path / "finished")


@pytest.fixture(scope="session")
def expected(_finished):
    return folders.results(_finished)


@pytest.fixture
def out(tmp_path, script):
    return tmp_path / "out"
