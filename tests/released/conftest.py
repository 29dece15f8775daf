import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path):
    """This test's own copy of what solorl 0.1.0 wrote."""
    return shutil.copytree(Path(__file__).with_name("files"), tmp_path / "stored")
