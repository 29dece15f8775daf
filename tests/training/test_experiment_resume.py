import shutil

import pytest

from solorl.errors import BackendError, InputError, RunError
from tests import runs
from tests.training import faulty
from tests.training.folders import ARMS, compare, flip_a_bit, killed, read, results, untouched


@pytest.fixture(scope="module")
def experiment(recipe):
    return lambda **changes: recipe(**dict(steps=2, arms=ARMS, experiment__preflight=False) | changes)


@pytest.fixture(scope="module")
def _decided(experiment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decided")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(faulty.Faulty, "script", faulty.Script())
        compare(experiment(), folder)
    return folder


@pytest.fixture
def decided(_decided, tmp_path):
    return shutil.copytree(_decided, tmp_path / "decided")


def test_a_complete_experiment_is_left_as_it_is(experiment, decided, script):
    before = untouched(decided)
    assert compare(experiment(), decided) == read(decided / "verdict.json")
    assert untouched(decided) == before
    assert not script.calls


def test_a_killed_experiment_does_only_what_is_left(experiment, decided, out, script):
    killed(script, ("update", 4), experiment(), out, compare)
    compare(experiment(), out)
    assert (script.calls["sample"], script.calls["evaluate"]) == (0, 1)
    assert results(out) == results(decided)


def test_a_failed_run_costs_the_others_nothing_and_there_is_no_verdict(experiment, decided, out, script):
    script.before["update", 2] = BackendError("no")
    with pytest.raises(RunError, match=r"1 of 2 runs failed.*groups"):
        compare(experiment(), out)
    assert (out / "kernel/seed-0/summary.json").exists()
    assert not (out / "verdict.json").exists()
    compare(experiment(), out)
    assert results(out) == results(decided)


def test_a_change_to_the_last_arm_is_refused_before_any_run_is_touched(experiment, decided, script):
    before = untouched(decided)[0]
    with pytest.raises(InputError, match=r"kernel.*optimizer\.lr was"):
        compare(experiment(steps=3, arms=ARMS | {"kernel": {"optimizer.lr": 1.0}}), decided)
    assert untouched(decided)[0] == before


def test_a_damaged_journal_in_one_run_is_named(experiment, decided, script):
    flip_a_bit(decided / "kernel/seed-0/journal/000001.prepare")
    with pytest.raises(RunError, match=r"000001\.prepare is damaged"):
        compare(experiment(), decided)


def test_raising_steps_extends_every_run_and_the_verdict_says_so(experiment, decided, out):
    assert compare(experiment(steps=3), decided)["plan_changes"]
    compare(experiment(steps=3), out)
    for arm in ARMS:
        assert runs.outcome(decided / arm / "seed-0") == runs.outcome(out / arm / "seed-0")


def test_runs_side_by_side_end_as_they_do_in_turn(experiment, decided, out):
    compare(experiment(backend__type=faulty.SideBySide), out)
    assert results(out) == results(decided)
