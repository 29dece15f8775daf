"""`benchmarks/gpu.py` at toy size on the CPU, so that it works the first time that it meets a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_it_runs_its_checks_and_times_both_trainers_on_both_shapes():
    command = [sys.executable, "-m", "benchmarks.gpu", "--toy"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    for shape in ("Qwen3-0.6B", "Qwen3.5-2B"):
        assert f"- {shape}, killed and resumed" in done.stdout
        assert f"| {shape} | TRL" in done.stdout and f"| {shape} | solorl" in done.stdout
