"""Whatever users' code does, a run stays in one folder, says how it ended, and can go on."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import solorl
from solorl.tasks.rewards import patience
from tests import runs

REWARD = """
import os, signal, subprocess, sys, threading
{on_import}

def parity(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 1:
        {at_step_2}
    return [sum(ids) % 2 for ids in completion_ids]
"""


@pytest.fixture
def recipe(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def with_reward(at_step_2="pass", on_import="", **keys):
        (tmp_path / "mine.py").write_text(REWARD.format(on_import=on_import, at_step_2=at_step_2))
        return runs.recipe(tiny_model, steps=2, task__rewards=["mine.py:parity"], **keys)

    return with_reward


def test_a_file_that_changes_folder_as_it_loads_moves_neither_the_run_nor_the_caller(recipe, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    result = solorl.train(recipe(on_import="os.chdir('elsewhere')"), "run", quiet=True)
    assert (Path.cwd(), result.folder, len(result.metrics)) == (tmp_path, Path("run"), 2)
    assert not any((tmp_path / "elsewhere").iterdir())


@pytest.mark.parametrize(
    ("signals", "error"), [([], solorl.RunError), (["SIGTERM"], solorl.Stopped), (["SIGINT"] * 2, solorl.Stopped)]
)
def test_a_reward_that_hung_can_be_mended_however_the_wait_ended(signals, error, recipe, monkeypatch):
    monkeypatch.setattr(patience, "GRACE_SECONDS", 0.5)
    hang = "".join(f"signal.raise_signal({getattr(signal, name):d}); " for name in signals) + "threading.Event().wait()"
    with pytest.raises(error, match="parity"):
        solorl.train(recipe(hang, task__reward_seconds=3, task__reward_retries=0), "run", quiet=True)
    summary = solorl.train(recipe(), "run", quiet=True).summary
    assert (summary["steps"], summary["lost_rollouts"]) == (2, 0)


def test_an_exit_in_other_code_than_a_reward_is_a_failure_that_names_its_line(recipe):
    class Quitter(solorl.Baseline):
        def predict(self, rollouts):
            sys.exit(0)

    with pytest.raises(solorl.RunError, match=r"test_own_code.py, line \d+: predict raised SystemExit\(0\)"):
        solorl.train(recipe(), "run", baseline=Quitter(), quiet=True)


def test_the_command_prints_only_its_result_and_ends_despite_a_thread_that_does_not(recipe, tiny_model):
    noise = "subprocess.run(['echo', 'from a child']); threading.Thread(target=threading.Event().wait).start()"
    recipe(noise, on_import="print('loading'); sys.__stdout__.write('behind the scenes')")
    command = [sys.executable, "-m", "solorl", "train", "--model", tiny_model, "--out", "run", "--json"]
    command += ["--data", runs.write_problems("rows.jsonl"), "task.rewards=mine.py:parity"]
    done = subprocess.run([*command, "steps=2", "rollouts=4", "sampling.max_tokens=2"], capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["steps"]) == (0, 2)
    assert all(text in done.stderr for text in ("loading", "behind the scenes", "from a child"))
