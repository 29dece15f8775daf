import gc

import pytest


@pytest.fixture(autouse=True)
def _quick_collections():
    """Closing a learner collects garbage, and walking the libraries' objects takes longer than a tiny run."""
    gc.freeze()
    yield
    gc.unfreeze()
