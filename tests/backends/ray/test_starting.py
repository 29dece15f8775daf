"""The Ray that solorl starts when a recipe gives no address."""

import json
import os
import signal
import sys

import psutil
import pytest

import solorl
from solorl.errors import InputError
from tests import runs
from tests.backends.ray.nodes import kill, running, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("isolated")]

BACKEND = {"type": "ray", "workers": 2, "cpus_per_worker": 0.5, "device": "cpu"}


def test_it_stays_on_loopback_and_is_gone_when_the_call_returns(tiny_model, tmp_path):
    driver = psutil.Process()
    before, started, listening, commands = set(driver.children(recursive=True)), set(), set(), []

    def reward(completion_ids, **_):
        for process in set(running(driver.children(recursive=True))) - before - started:
            if "ray" in (command := " ".join(process.cmdline())).replace(str(tmp_path), ""):
                started.add(process)
                commands.append(command)
                listening.update(each.laddr.ip for each in process.net_connections() if each.status == "LISTEN")
        return runs.low_ids(completion_ids)

    solorl.train(runs.recipe(tiny_model, backend=BACKEND), tmp_path, rewards=reward, quiet=True)
    assert sum(command.startswith("ray::Worker") for command in commands) == 2
    assert not any("dashboard/dashboard.py" in command for command in commands)
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    wait_until(lambda: not running(started))


def test_a_signal_to_the_whole_process_group_stops_the_run_cleanly(tiny_model, tmp_path):
    code = (
        "import json, sys, solorl, solorl.errors\n"
        "try: solorl.train(json.loads(sys.argv[1]), sys.argv[2], quiet=True)\n"
        "except solorl.errors.Stopped as stopped: sys.exit(stopped.exit_status)"
    )
    recipe = runs.recipe(tiny_model, backend=BACKEND, steps=10_000, checkpoint_every=10_000)
    run, log = tmp_path / "run", tmp_path / "log"
    with log.open("w") as errors:
        command = [sys.executable, "-c", code, json.dumps(recipe), run]
        driver = psutil.Popen(command, stderr=errors, start_new_session=True)
    family = [driver]
    try:
        metrics = run / "metrics.jsonl"
        wait_until(lambda: driver.poll() is not None or (metrics.exists() and metrics.stat().st_size), 240)
        family += driver.children(recursive=True)
        os.killpg(driver.pid, signal.SIGTERM)
        assert driver.wait(120) == 75, log.read_text()
        wait_until(lambda: not running(family))
    finally:
        kill(family)
    assert json.loads((run / "manifest.json").read_text())["restores"] == []
    assert any((run / "checkpoints").iterdir())
    assert "SIGTERM received" not in log.read_text()


def test_an_address_where_nothing_answers_is_refused_and_leaves_no_folder(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"backend\.address: nothing answers at 127\.0\.0\.1:9"):
        solorl.train(runs.recipe(tiny_model, backend=BACKEND | {"address": "127.0.0.1:9"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
