import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from solorl.cli.verdict import verdict
from solorl.errors import InputError


def run(*arguments):
    app = typer.Typer()
    app.command()(verdict)
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write(folder, seed=0, scale=1):
    """The options for one seed: a JSONL control, and a CSV treatment in reverse order with 119 wins and 79 losses."""
    control, treatment = folder / f"control-{seed}.jsonl", folder / f"treatment-{seed}.csv"
    rows = [{"item_id": item, "value": scale * (item >= 119 + seed)} for item in range(1319)]
    control.write_text("".join(json.dumps(row) + "\n" for row in rows))
    lines = [f"{item},{scale * (item < 1240)}\n" for item in reversed(range(1319))]
    treatment.write_text("item_id,value\n" + "".join(lines))
    return ["--control", control, "--treatment", treatment]


def test_files_of_different_tools_give_one_comparison_as_json(tmp_path):
    result = json.loads(run(*write(tmp_path), "--json"))
    assert [result[key] for key in ("difference", "low", "high")] == pytest.approx([0.0303, 0.0095, 0.0515], abs=5e-5)
    expected = {"control": "control", "treatment": "treatment", "method": "tango", "seeds": 1, "items": 1319}
    assert result.items() >= (expected | {"verdict": "better", "non_inferior": True}).items()


def test_repeated_options_are_seeds(tmp_path):
    output = run(*write(tmp_path, 0), *write(tmp_path, 1), *write(tmp_path, 2))
    assert "treatment is better than control" in output
    assert "about the methods, over 3 seeds and 1,319 items" in output


def test_percentages_need_their_bounds_and_every_option_reaches_the_verdict(tmp_path):
    files = write(tmp_path, scale=100)
    with pytest.raises(InputError, match="--bounds 0 100"):
        run(*files)
    options = "--bounds 0 100 --margin 20 --alpha 0.1 --comparisons 2 --method hoeffding --json"
    result = json.loads(run(*files, *options.split()))
    assert (result["verdict"], result["alpha"]) == ("equivalent", 0.05)
    assert result["high"] - result["difference"] == pytest.approx(7.48, abs=0.01)


def test_a_verdict_loads_no_heavy_library(tmp_path):
    script = """
import atexit, sys, typer
from solorl.cli.verdict import verdict
atexit.register(lambda: print(sorted({"torch", "scipy.stats", "pyarrow", "sympy", "pandas"} & set(sys.modules))))
typer.run(verdict)
"""
    command = [sys.executable, "-c", script, *write(tmp_path, 0), *write(tmp_path, 1)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1] == "[]"


def test_an_absurd_number_of_comparisons_is_refused(tmp_path):
    with pytest.raises(InputError, match="1 to 1,000,000"):
        run(*write(tmp_path), "--comparisons", str(10**500))
