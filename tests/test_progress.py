"""Phases and their counts, as a watcher reads them."""

import threading
from contextvars import copy_context
from pathlib import Path

import pytest

from solorl import progress
from solorl.progress import Count


def test_a_watcher_sees_the_nested_names_and_the_count_as_it_is_now():
    replies = [[], [], []]
    with progress.phase(run=Path("run")) as root, progress.phase("step 1"), progress.phase("sampling"):
        progress.follow(replies, "rollouts", done=lambda ids: 0 in ids, tokens=len)
        replies[0] += [5, 0]
        replies[1] += [5]
        (activity,) = root.activities()
    assert activity[:3] == (Path("run"), ("step 1", "sampling"), Count(1, 3, "rollouts", 3))


def test_work_that_nobody_watches_is_never_counted():
    looked = []
    progress.follow([1], "rollouts", done=looked.append)
    with progress.phase("sampling"):
        progress.follow([1], "rollouts", done=looked.append)
    assert not looked


def test_batches_add_up_to_the_whole():
    with progress.phase("evaluating") as phase:
        progress.reached(0, 5, "items")
        progress.follow(["ab", "c"], "rollouts", done=bool, tokens=len)
        progress.reached(2, 5, "items")
        assert phase.count() == Count(2, 5, "items", 3)
        progress.follow(["d", ""], "rollouts", done=bool, tokens=len)
        assert phase.count() == Count(3, 5, "items", 4)


def test_a_phase_that_fails_is_over():
    with progress.phase("run") as root:
        with pytest.raises(KeyError), progress.phase("step 1"):
            raise KeyError
        assert [activity.names for activity in root.activities()] == [("run",)]


def test_threads_keep_their_own_counts():
    meeting = threading.Barrier(3, timeout=60)

    def work(size):
        with progress.phase("sampling", run=Path(str(size))):
            progress.follow([True] * size, "rollouts", done=bool)
            meeting.wait()
            meeting.wait()

    with progress.phase() as root:
        for size in (1, 2):
            threading.Thread(target=copy_context().run, args=(work, size)).start()
        meeting.wait()
        seen = {activity.run.name: activity.reached.done for activity in root.activities()}
        meeting.wait()
    assert seen == {"1": 1, "2": 2}
