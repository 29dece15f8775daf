"""A user's reward function cannot end, hang or move the process that calls it."""

import asyncio
import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from solorl.errors import RewardError, Stopped
from solorl.records import Problem, Reply
from solorl.tasks.rewards import RewardOptions, Rewards, attempts, patience

REPLIES = [Reply(Problem(f"p{n}", "?", columns={"level": n}), "x") for n in range(4)]
RELEASE = threading.Event()


@pytest.fixture(autouse=True)
def released_at_the_end():
    RELEASE.clear()
    yield
    RELEASE.set()


@pytest.fixture
def pauses(monkeypatch):
    asked = []

    class Hasty(patience.Patience):
        def __init__(self, seconds):
            asked.append(seconds)
            super().__init__(0)

    monkeypatch.setattr(attempts, "Patience", Hasty)
    return asked


def totals(*functions, **options):
    return [score.reward for score in Rewards(RewardOptions(rewards=list(functions), **options)).score(REPLIES)]


def exits(level):
    return [sys.exit(3) if n == 2 else 0 for n in level]


async def exits_later(level):
    return exits(level)


async def exits_in_a_task(level):
    return (await asyncio.gather(exits_later(level)))[0]


def exits_lazily(level):
    yield from exits(level)


async def cancelled(level):
    if 2 in level:
        asyncio.current_task().cancel()
    return await asyncio.sleep(0, level)


@pytest.mark.parametrize("function", [exits, exits_later, exits_in_a_task, exits_lazily, cancelled])
def test_an_exit_or_a_cancellation_is_a_failure_with_a_name(function):
    with pytest.raises(RewardError, match=f"{function.__name__} raised (SystemExit|CancelledError) on problem p2"):
        totals(function)
    assert totals(lambda level: asyncio.sleep(0, level)) == [0, 1, 2, 3]


def waits(level):
    RELEASE.wait()


def backtracks(level):
    re.fullmatch("(a+)+b", "a" * 100)


def tries_for_ever(level):
    while not RELEASE.is_set():
        try:  # noqa: SIM105
            RELEASE.wait()
        except BaseException:
            pass


def gives_up_with_zeros(level):
    try:
        RELEASE.wait()
    except BaseException:
        return [0] * len(level)


def waits_for_a_pool(level):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(RELEASE.wait).result()


async def awaits(level):
    await asyncio.Event().wait()


async def blocks_the_loop(level):
    RELEASE.wait()


@pytest.mark.parametrize(
    "function", [waits, backtracks, tries_for_ever, gives_up_with_zeros, waits_for_a_pool, awaits, blocks_the_loop]
)
def test_a_function_that_hangs_meets_its_deadline_and_harms_no_later_one(function):
    tracer = sys.gettrace()
    with pytest.raises(RewardError, match=rf"{function.__name__} gave no answer within 0.2 s.*task\.reward_seconds"):
        totals(function, reward_seconds=0.2, reward_retries=0)
    assert totals(lambda level: level, lambda level: asyncio.sleep(0, level)) == [0, 2, 4, 6]
    assert sys.gettrace() is tracer


def test_the_deadline_also_holds_away_from_the_main_thread():
    with ThreadPoolExecutor(1) as pool, pytest.raises(RewardError, match="waits gave no answer"):
        pool.submit(totals, waits, reward_seconds=0.2, reward_retries=0).result()


def test_a_function_stays_on_the_thread_where_it_may_set_signal_handlers():
    def where(level):
        return [threading.current_thread() is threading.main_thread()] * len(level)

    assert totals(where) == [threading.current_thread() is threading.main_thread()] * 4


def test_only_the_function_that_failed_is_asked_again_and_with_fresh_arguments(pauses, caplog):
    calls, errors = [], [KeyError("verdict"), ConnectionResetError("sk-secret"), TimeoutError()]

    def steady(level):
        calls.append("steady")
        return level

    async def judge(level):
        calls.append("judge")
        level.reverse()
        if errors:
            raise errors.pop()
        return level

    assert totals(steady, judge) == [3, 3, 3, 3]
    assert (calls, pauses) == (["steady"] + ["judge"] * 4, [1, 2, 0])
    assert "judge raised ConnectionResetError. Retry 2 of 3" in caplog.text
    assert "sk-secret" not in caplog.text


def test_a_call_that_hangs_once_is_made_again():
    hangs = [False, True]
    assert totals(lambda level: RELEASE.wait() if hangs.pop() else level, reward_seconds=2) == [0, 1, 2, 3]


def test_retries_are_bounded(pauses):
    sizes = []

    def down(level):
        sizes.append(len(level))
        raise ConnectionRefusedError("no judge")

    with pytest.raises(RewardError, match=r"down raised ConnectionRefusedError .* no judge"):
        totals(down, reward_retries=8)
    assert (sizes.count(4), pauses) == (9, [1, 2, 4, 8, 16, 32, 60, 60])


def test_async_functions_wait_together():
    barrier = asyncio.Barrier(3)

    async def meets(level):
        await barrier.wait()
        return level

    assert totals(meets, lambda level: level, lambda level: meets(level), meets, reward_seconds=60) == [0, 4, 8, 12]


def test_a_signal_ends_the_wait_long_before_the_deadline(monkeypatch):
    monkeypatch.setattr(patience, "GRACE_SECONDS", 0.1)
    with patience.heeding(lambda: "SIGTERM"), pytest.raises(Stopped, match="SIGTERM while waiting for waits, awaits"):
        totals(waits, awaits, reward_seconds=1e9)


def test_what_a_function_changes_in_the_process_is_put_back(tmp_path, capsys):
    def careless(level):
        print("grading")
        os.chdir(tmp_path)
        sys.stdout = sys.stderr = None
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return level

    def state():
        return (
            Path.cwd(),
            sys.stdout,
            sys.stderr,
            signal.getsignal(signal.SIGTERM),
            signal.getitimer(signal.ITIMER_VIRTUAL),
        )

    before = state()
    assert totals(careless) == [0, 1, 2, 3]
    assert state() == before
    assert capsys.readouterr() == ("", "grading\n")
