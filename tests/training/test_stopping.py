import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest

import solorl
from solorl.errors import Stopped
from solorl.training import stopping
from solorl.training.run import Context
from solorl.training.stopping import Stop
from tests import runs
from tests.training.folders import ARMS, compare, results, train


def listening(command, recipe, folder):
    with Stop().on_signals() as stop:
        return command(recipe, folder, Context(stop))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("cue", [("evaluate", 1), ("sample", 1), ("update", 3)], ids=str)
def test_a_signal_stops_at_a_safe_point_with_nothing_to_do_again(number, cue, recipe, out, script, expected):
    handler = signal.getsignal(number)
    script.before[cue] = partial(signal.raise_signal, number)
    with pytest.raises(Stopped, match=f"Stopped by {number.name}.*same command again"):
        listening(train, recipe(), out)
    assert signal.getsignal(number) == handler
    assert script.closed == ["interrupted"]
    assert not (out / "failure.json").exists()
    train(recipe(strict=True), out)
    assert [script.calls[method] for method in ("sample", "update", "evaluate")] == [3, 3, 2]
    assert results(out) == expected


def test_a_second_ctrl_c_stops_at_once(recipe, out, script, expected):
    script.before["sample", 2] = script.after["sample", 2] = partial(signal.raise_signal, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        listening(train, recipe(), out)
    assert (script.calls["update"], script.closed) == (1, ["interrupted"])
    train(recipe(), out)
    assert results(out) == expected


def test_a_sigterm_sent_to_both_the_process_and_its_group_counts_once(monkeypatch):
    monkeypatch.setattr(stopping, "_ECHO_SECONDS", 1e6)
    with Stop().on_signals() as stop:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert stop.reason == "SIGTERM"


def test_the_wall_time_budget_stops_a_run_and_the_same_call_resumes_it(recipe, out, script, expected, monkeypatch):
    # Only this module's clock: an event loop in another thread would sleep through the jump back.
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 4000, sleep=time.sleep)
    script.after["update", 1] = lambda: monkeypatch.setattr(stopping, "time", later)
    with pytest.raises(Stopped, match="max_seconds"):
        solorl.train(recipe(max_seconds=3600), out, quiet=True)
    assert len(runs.rows(out / "metrics.jsonl")) == 1
    solorl.train(recipe(max_seconds=3600), out, quiet=True)
    assert results(out) == expected


def test_a_signal_stops_an_experiment_without_failing_its_runs(recipe, out, script):
    experiment = recipe(steps=2, arms=ARMS, experiment__preflight=False)
    script.before["update", 1] = partial(signal.raise_signal, signal.SIGTERM)
    with pytest.raises(Stopped):
        listening(compare, experiment, out)
    assert [*out.rglob("failure.json"), *out.glob("verdict.json"), *out.glob("kernel")] == []
    assert compare(experiment, out)["comparisons"]
    assert script.calls["sample"] == 4


WAITING_REWARD = """
import sys

def reward(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 1:
        print("waiting", flush=True)
        sys.stdin.readline()
    return [sum(ids) % 2 for ids in completion_ids]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signals", "steps"), [([signal.SIGTERM], 2), ([signal.SIGINT] * 2, 1)], ids=["SIGTERM", "Ctrl-C twice"]
)
def test_the_command_exits_with_75_and_says_how_to_resume(signals, steps, tiny_model, out):
    (out.parent / "mine.py").write_text(WAITING_REWARD)
    data = runs.write_problems(out.parent / "problems.jsonl")
    command = [sys.executable, "-m", "solorl", "train", "--model", tiny_model, "--data", data, "--out", out]
    command += ["rollouts=4", "sampling.max_tokens=2", f"task.rewards={json.dumps([f'{out.parent}/mine.py:reward'])}"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True, start_new_session=True) as process:
        assert "waiting\n" in process.stderr
        os.killpg(process.pid, signals[0])
        assert any("Stopping at the next safe point" in line for line in process.stderr)
        if signals[1:]:
            os.killpg(process.pid, signals[1])
            process.wait(120)
        errors = process.communicate("\n", 120)[1]
    assert process.returncode == 75
    assert "same command again" in errors
    assert "Traceback" not in errors
    assert len(runs.rows(out / "metrics.jsonl")) == steps
