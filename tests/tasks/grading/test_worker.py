import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from solorl.errors import RunError
from solorl.tasks.grading import grade, grader, judge, worker
from solorl.tasks.grading.worker import LimitExceeded, Worker

TOWER = "7^{7^{7^{7}}}"


def test_a_tower_of_powers_is_wrong_without_being_computed(monkeypatch):
    monkeypatch.setattr(grader, "WORKER", None)
    assert not grade(rf"\boxed{{{TOWER}}}", "3")


def test_an_answer_past_the_time_limit_is_wrong_and_the_next_one_is_graded():
    result = judge(rf"\boxed{{\pi + {TOWER}}}", "3")
    assert not result.correct
    assert "time limit" in result.error
    assert grade(r"\boxed{\sqrt{18}}", r"3\sqrt{2}")


def test_an_answer_past_the_memory_limit_is_given_up():
    small = Worker(cpu_seconds=60, memory_bytes=200 << 20)
    with pytest.raises(LimitExceeded, match="memory limit"):
        small.equal(r"x \cdot 2^{2^{40}}", "3")
    assert small.process is None


def test_a_worker_killed_from_outside_costs_no_reward():
    assert grader.WORKER.equal("x+x", "2x")
    os.kill(grader.WORKER.process.pid, signal.SIGKILL)
    assert grade(r"\boxed{\sqrt{50}}", r"5\sqrt{2}")


def test_a_worker_that_cannot_start_stops_the_run_and_marks_nothing_wrong(monkeypatch):
    monkeypatch.setattr(worker, "_PROGRAM", "import a_missing_library")
    with pytest.raises(RunError, match="No module named 'a_missing_library'"):
        Worker().equal("x", "y")


def test_threads_and_a_running_event_loop_get_their_own_verdicts():
    async def in_a_notebook():
        return grade(r"\boxed{\sqrt{27}}", r"3\sqrt{3}")

    with ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda n: grade(rf"\boxed{{x+{n}x}}", f"{n + n % 2}x"), range(2, 18)))
    assert verdicts == [False, True] * 8
    assert asyncio.run(in_a_notebook())


SCRIPT = r"""
import os, sys
from solorl.tasks.grading import grade, grader
from solorl.tasks.rewards import Rewards
print(grade(r"\boxed{\sqrt{8}}", r"2\sqrt{2}"), {"sympy", "math_verify", "torch"} & set(sys.modules), flush=True)
if os.fork() == 0:
    os._exit(0 if grade(r"\boxed{\sqrt{12}}", r"2\sqrt{3}") else 1)
print(os.wait()[1], grade(r"\boxed{\sqrt{20}}", r"2\sqrt{5}"), flush=True)
print(grader.WORKER.process.pid, flush=True)
input()
"""


def test_a_script_without_a_main_guard_may_fork_and_its_worker_dies_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "True set()\n"
        assert parent.stdout.readline() == "0 True\n"
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    # Where nothing reaps orphans, the ended worker stays as a zombie.
    for _ in range(600):
        if not psutil.wait_procs([child], timeout=0.1)[1] or child.status() == psutil.STATUS_ZOMBIE:
            return
    pytest.fail("the worker outlived its parent")
