import subprocess
import sys

import pytest


@pytest.mark.slow
def test_real_kills_at_random_moments_change_no_result(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.kills", "--kills", "18"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("18 kills")
    assert "'compare'" in done.stdout
