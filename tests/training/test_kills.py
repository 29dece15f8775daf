import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kills", "kinds"),
    [(18, ["train, LoRA", "train, all weights", "compare"]), (50, ["episodes"]), (12, ["warm start and teacher"])],
)
def test_real_kills_at_random_moments_change_no_result(pytestconfig, kills, kinds):
    command = [sys.executable, "-m", "benchmarks.kills", f"--kills={kills}", *(f"--only={kind}" for kind in kinds)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"{kills} kills")
    assert repr(kinds[-1]) in done.stdout
