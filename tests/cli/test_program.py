"""The `solorl` program as a whole."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest
import typer
from typer.testing import CliRunner

from solorl.cli.main import COMMANDS, app
from tests import runs

SMALL = ["steps=2", "rollouts=4", "sampling.max_tokens=4"]


def solorl(*arguments, status=0, **environment):
    result = CliRunner().invoke(
        app, [*map(str, arguments)], prog_name="solorl", env=environment, catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def from_a_file(tiny_model, tmp_path_factory):
    """The arguments of a finished run that has no recipe."""
    folder = tmp_path_factory.mktemp("cli")
    data = folder / 'my "sums" = 1.csv'
    data.write_text("question,answer\n" + "".join(f"{row['question']},{row['answer']}\n" for row in runs.problems()))
    arguments = ["--model", tiny_model, "--data", data, *SMALL, "--out", folder / "run"]
    solorl("train", *arguments)
    return arguments


@pytest.fixture
def recipe(tiny_model, tmp_path):
    data, path = runs.write_problems(tmp_path / "problems.jsonl"), tmp_path / "recipe.toml"
    path.write_text(f"""
        steps = 2
        rollouts = 16
        model.name = "{tiny_model}"
        task = {{ train = "{data}", rewards = ["{runs.__file__}:low_ids"] }}
        sampling.max_tokens = 4
        baseline.type = "batch_mean"
        arms = {{ slow.optimizer.lr = 1e-3, fast.optimizer.lr = 1e-2 }}
    """)
    return path


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_that_parses(name):
    examples = re.findall(r"Example: solorl (.*)", solorl(name, "--help").stdout)
    assert examples
    for example in examples:
        first, *arguments = shlex.split(example.partition(" > ")[0])
        assert first == name
        typer.main.get_command(app).commands[name].make_context(name, arguments)


def test_help_describes_every_command_in_a_whole_line():
    listed = solorl("--help").stdout.partition("Commands:")[2]
    assert re.findall(r"^  (\w+) ", listed, re.MULTILINE) == list(COMMANDS) and "..." not in listed


def test_the_version_is_the_packages():
    assert solorl("--version").stdout == f"solorl {version('solorl')}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ex", "export"), ("train de", "demo"), ("compare demo optimizer.l", "optimizer.lr="), ("train --mo", "--model")],
)
def test_the_shell_completes_commands_recipes_keys_and_options(typed, offered):
    words = {"COMP_WORDS": f"solorl {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert solorl(_SOLORL_COMPLETE="complete_bash", **words).stdout.split() == [offered]


def test_a_file_and_a_model_are_enough_to_train_report_and_export(from_a_file, tmp_path):
    run = from_a_file[-1]
    assert json.loads(solorl("train", *from_a_file, "--json").stdout) == json.loads((run / "summary.json").read_text())
    assert solorl("report", run).stdout == f"{run / 'report.html'}\n"
    solorl("export", run, "--out", tmp_path)
    assert (tmp_path / "model.safetensors").is_file()


def test_json_is_all_that_stands_on_standard_output(recipe, tmp_path):
    out = tmp_path / "experiment"
    compared = solorl("compare", recipe, "--out", out, "--json", "experiment.preflight=false")
    assert json.loads(compared.stdout) == json.loads((out / "verdict.json").read_text())
    assert "fast/seed-0: step 2/2" in compared.stderr

    evaluated = solorl("eval", recipe, "--weights", out / "fast/seed-0", "--out", tmp_path / "eval", "--json")
    assert [json.loads(evaluated.stdout)["accuracy"]] == json.loads(compared.stdout)["arms"]["fast"]["accuracy"]
    assert "such as" in solorl("export", out, "--out", tmp_path / "model", status=2).stderr


def test_a_failed_check_exits_with_1_and_still_gives_json(recipe):
    checked = json.loads(solorl("check", recipe, "task.rewards=exact", "--json", status=1).stdout)
    assert not checked["passed"] and any(check["advice"] for check in checked["checks"])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --out run", "both --model and --data"),
        ("train --model m --out run", "both --model and --data"),
        ("train --model m --data absent.csv --out run", "absent.csv"),
        ("train demo optimizer.rl=1 --out run", "optimizer.lr"),
        ("train \x1b[2Jdemo --out run", "\\x1b[2Jdemo"),
        ("report absent", "absent is no folder"),
        ("export absent --out run", "absent is no folder"),
        ("recipe absent", "demo"),
    ],
)
def test_bad_input_exits_with_2_names_the_cause_and_leaves_nothing(tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    result = solorl(*command.split(), status=2, HF_HUB_OFFLINE="1")
    assert message in result.stderr and not result.stdout
    assert not list(tmp_path.iterdir())


def test_quiet_leaves_the_result_and_the_warnings(recipe, tmp_path):
    result = solorl("train", recipe, "--out", tmp_path / "run", "--quiet", "--json")
    assert "accuracy" in json.loads(result.stdout)
    assert {line.split()[0] for line in result.stderr.splitlines()} == {"Warning:"}


@pytest.mark.parametrize("name", ["--help", "data", "verdict", "report"])
def test_quick_commands_load_no_slow_library(from_a_file, name):
    data, run = from_a_file[3], from_a_file[-1]
    scores = ["--control", run / "evaluations/000000.jsonl", "--treatment", run / "eval.jsonl"]
    arguments = {"--help": [], "data": [data], "verdict": scores, "report": [run]}[name]
    command = [sys.executable, "-X", "importtime", "-m", "solorl", name, *arguments]
    loaded = set(re.findall(r"\| +(\S+)\n", subprocess.run(command, capture_output=True, text=True, check=True).stderr))
    assert "typer" in loaded
    assert not loaded & {"torch", "transformers", "scipy.stats", "sympy", "pandas", "ray", "tinker", "wandb", "fastapi"}


def on_a_terminal(script, **environment):
    ours, theirs = pty.openpty()
    inherited = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    with subprocess.Popen(
        [sys.executable, "-c", script], stderr=theirs, env=inherited | {"TERM": "xterm"} | environment
    ):
        os.close(theirs)
        shown = b""
        with (
            os.fdopen(ours, "rb", buffering=0) as terminal,
            suppress(OSError),
        ):  # Linux ends a terminal's output with EIO
            while part := terminal.read(4096):
                shown += part
    return shown.decode()


def test_no_color_takes_the_colour_out_of_the_progress_bar():
    script = """
from solorl import progress
from solorl.reporting.progress import Display
with Display(None).showing() as display, progress.phase("evaluating"):
    progress.reached(1, 2, "items")
    display.bars.add_task("run", total=2, completed=1, text="step 1/2")
    display.bars.refresh()
"""
    colour = re.compile(r"\x1b\[[\d;]*[349]\d(;[\d;]*)?m")
    coloured, plain = on_a_terminal(script), on_a_terminal(script, NO_COLOR="1")
    assert colour.search(coloured) and "1 of 2 items" in plain and not colour.search(plain)
