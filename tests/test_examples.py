"""Every command of examples/README.md, on a tiny model."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

from solorl.cli.main import app
from solorl.recipes.loading import known_fields
from tests import runs

ROOT = Path(__file__).parents[1]
COMMANDS = [
    shlex.split(text) for text in re.findall(r"\| `(.+) --out \S+` \|", (ROOT / "examples/README.md").read_text())
]


@pytest.fixture
def example(tiny_model, tmp_path, monkeypatch):
    """Runs the README's command that names a path, and returns its output folder."""
    monkeypatch.chdir(ROOT)

    def run(name, *overrides):
        ((program, *arguments),) = [command for command in COMMANDS if name in command[-1]]
        arguments += ["--out", str(tmp_path)]
        if program == "solorl":
            small = [f"model.name={tiny_model}", "steps=2", "rollouts=8", *overrides]
            result = CliRunner().invoke(app, [*arguments, *small], catch_exceptions=False)
            assert result.exit_code == 0, result.output
            return tmp_path
        arguments += ["--model", tiny_model, "--steps", "2"]
        if name == "with_trl":
            subprocess.run([sys.executable, *arguments], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
        else:
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        return tmp_path

    return run


def has_trained(run):
    adapter = load_file(run / "final/adapter_model.safetensors")
    return all(tensor.any() for name, tensor in adapter.items() if "lora_B" in name)


def test_own_data_gives_accuracy_by_its_column(example):
    summary = json.loads((example("own_data") / "summary.json").read_text())
    assert set(summary["accuracy_by"]["skill"]) == {"add", "subtract", "multiply"}


def test_own_rewards_are_weighted_and_trained_on(example):
    run = example("own_reward")
    for row in runs.rows(run / "metrics.jsonl"):
        assert row["reward_mean"] == pytest.approx(row["reward/uses_the_word"] + 0.5 * row["reward/is_short"])
    assert has_trained(run)


def test_the_code_example_runs_its_replies(example):
    run = example("code/", "steps=1", "rollouts=2", "task.eval_size=1", "sampling.max_tokens=8")
    assert runs.rows(run / "metrics.jsonl")[0]["reward_mean"] == 0
    assert runs.rows(run / "eval.jsonl")[0]["prediction"]


@pytest.mark.parametrize(("name", "turns"), [("tool/", 1), ("game/", 2)])
def test_the_agents_play_episodes(example, name, turns):
    run = example(name, "steps=1", "task.eval_size=2", "sampling.max_tokens=2")
    assert runs.rows(run / "metrics.jsonl")[0]["turns_mean"] >= turns


def test_text_to_json_learns_from_its_demonstrations(example):
    run = example("text_to_json", "steps=1", "task.eval_size=2")
    warm_start = json.loads((run / "summary.json").read_text())["warm_start"]
    assert warm_start["demonstrations"] == 48 and warm_start["last_loss"] < warm_start["first_loss"]


def test_a_judges_ratings_are_the_reward_and_unreadable_ones_are_left_out(example, monkeypatch):
    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            case = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][1]["content"]
            self.send_response(200)
            self.end_headers()
            rating = "7" if len(json.loads(case)["request"]) % 2 else "Who knows?"
            self.wfile.write(json.dumps({"choices": [{"message": {"content": rating}}]}).encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("JUDGE_MODEL", "stand-in")
        row = runs.rows(example("judge", "sampling.max_tokens=4", "group_size=1") / "metrics.jsonl")[0]
        server.shutdown()
    assert row["reward_mean"] == pytest.approx(0.7) and 0 < row["ungraded"] == row["logged/unreadable_ratings"]


def test_an_own_baseline_is_used_and_compared(example):
    folder = example("own_baseline", "experiment.seeds=0", "task.eval_size=8")
    (comparison,) = json.loads((folder / "verdict.json").read_text())["comparisons"]
    assert (comparison["treatment"], comparison["control"]) == ("by_length", "batch_mean")
    first = runs.rows(folder / "by_length/seed-0/metrics.jsonl")[0]
    assert first["advantage_mean"] == pytest.approx(first["reward_mean"] - 0.5)


def test_the_translation_trains_on_the_batches_of_the_trl_script(example):
    run = example("with_solorl")
    assert [(row["rollouts"], row["prompts"]) for row in runs.rows(run / "metrics.jsonl")] == [(32, 4)] * 2
    assert has_trained(run)


@pytest.mark.slow
def test_the_trl_script_trains(example):
    assert has_trained(example("with_trl"))


def test_the_two_scripts_share_their_data_and_rewards():
    texts = [(ROOT / f"examples/from_trl/with_{name}.py").read_text() for name in ("trl", "solorl")]
    theirs, ours = (re.search(r"\nparser = .*\n\n\n(?=trainer|recipe)", text, re.DOTALL)[0] for text in texts)
    assert theirs == ours


def test_the_guide_from_trl_names_only_keys_that_exist():
    tables = "|".join({key.partition(".")[0] for key in known_fields()})
    named = set(re.findall(rf"`((?:{tables})\.\w+)", (ROOT / "docs/from-trl.md").read_text()))
    assert named and named <= set(known_fields())
