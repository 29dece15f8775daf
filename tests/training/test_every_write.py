"""A kill leaves the folder as it was at that instant. So these tests copy the folder before and after every
flush, rename and removal of a run, add the copies in which the last write is half done, and resume each one.
"""

import itertools
import json
import os
import shutil

import pytest

from tests.training.faulty import journalled
from tests.training.folders import ARMS, compare, files, results, train


def states_of(command, recipe, folder):
    """Run the command, and return each state that the folder passed through."""
    states = [files(folder)]

    def look():
        now, last = files(folder), states[-1]
        for name, data in now.items():
            if data != last.get(name) and (".partial" in name or name.endswith(".jsonl")) and data not in last.values():
                start = len(last.get(name, b"")) if name.endswith(".jsonl") else 0
                states.append(now | {name: data[: (start + len(data)) // 2 + 3]})
                break
        if now != last:
            states.append(now)

    def watched(function):
        def call(*args, **options):
            look()
            function(*args, **options)
            look()

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "truncate"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(os, "fsync", watched(lambda descriptor: None))
        command(recipe, folder)
    return states[1:]


def lay_out(state, folder):
    shutil.rmtree(folder, ignore_errors=True)
    for name, data in state.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def shape(state):
    """Equal for states that differ only in timings, or in how much of a temporary file is written."""

    def progress(name, data):
        if name.endswith(".sampling"):
            return json.loads(data.split(b"\n")[1])["in_flight"]
        return (data.count(b"\n"), data.endswith(b"\n")) if name.endswith(".jsonl") else None

    return frozenset((name, progress(name, data)) for name, data in state.items())


def sweep(command, recipe, folder, script, start=None, every=1, recoveries=0, part=(0, 1)):
    """Resume every `every`th state, and each new state that every `recoveries`th of those recoveries goes through."""
    lay_out(start or {}, folder)
    first = states_of(command, recipe, folder)
    expected, seen, second = results(folder), set(map(shape, first)), []
    first = list({shape(state): state for state in reversed(first)}.values())[::-every]
    first = first[len(first) * part[0] // part[1] : len(first) * (part[0] + 1) // part[1]]

    def resume(state, watch):
        lay_out(state, folder)
        kept, script.sampled = journalled(folder), []
        passed = states_of(command, recipe, folder) if watch else command(recipe, folder) and []
        assert results(folder) == expected, sorted(state)
        assert kept.isdisjoint(script.sampled), sorted(state)
        return passed

    def journal(state):
        return {name for name in state if name.endswith((".prepare", ".commit"))}

    for number, state in enumerate(first):
        passed = resume(state, watch=recoveries and number % recoveries == 0)
        for later in itertools.takewhile(lambda later, state=state: journal(later) == journal(state), passed):
            if shape(later) not in seen:
                seen.add(shape(later))
                second.append(later)
    for state in second:
        resume(state, watch=False)
    print(f"{len(first)} stops, and {len(second)} during recovery")
    return len(first), len(second)


def test_train_stopped_at_some_writes_and_in_recovery_ends_as_without(recipe, out, script):
    first, second = sweep(train, recipe(), out, script, every=7, recoveries=4)
    assert first >= 6
    assert second >= 2


@pytest.mark.slow
def test_train_stopped_at_every_write_and_in_recovery_ends_as_without(recipe, out, script):
    thorough = recipe(evaluation__every=2, evaluation__samples=2)
    first, second = sweep(train, thorough, out, script, recoveries=1)
    assert min(first, second) >= 40


@pytest.mark.slow
@pytest.mark.parametrize("quarter", range(4))
def test_compare_stopped_at_every_write_and_in_recovery_ends_as_without(quarter, recipe, out, script):
    first, second = sweep(compare, recipe(steps=1, arms=ARMS), out, script, recoveries=1, part=(quarter, 4))
    assert min(first, second) >= 10


@pytest.mark.slow
def test_an_extension_stopped_at_every_write_ends_as_without(recipe, finished, out, script):
    first, _ = sweep(train, recipe(steps=4), out, script, start=files(finished))
    assert first >= 20


@pytest.mark.slow
def test_no_stop_in_an_extension_leaves_a_stale_verdict(recipe, out):
    compare(recipe(steps=1, arms=ARMS), out)
    states = states_of(compare, recipe(steps=2, arms=ARMS), out)
    decided = [state for state in states if "verdict.json" in state]
    assert 0 < len(decided) < len(states)
    for state in decided:
        verdict = json.loads(state["verdict.json"])
        assert verdict["plan_hash"] == json.loads(state["plan.json"])["hash"]
        for arm in ARMS:
            assert verdict["arms"][arm]["rollouts"] == [json.loads(state[f"{arm}/seed-0/summary.json"])["rollouts"]]
