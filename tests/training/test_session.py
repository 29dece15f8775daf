import math
import threading

import pytest

from solorl.backends.local.learner import LocalLearner
from solorl.errors import BackendBusy, BackendError, ModelLost, RunError, Stopped
from solorl.training import session
from solorl.training.run import Context
from solorl.training.stopping import Stop
from tests import runs
from tests.training import faulty
from tests.training.folders import killed, read, results, train

CALLS = [("open", 1), ("evaluate", 1), ("sample", 2), ("update", 2), ("update", 3), ("save", 1), ("export", 1)]


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(Stop, "sleep", lambda self, seconds: slept.append(seconds))
    slept = []
    return slept


def test_a_busy_backend_is_waited_for_and_each_wait_is_logged(recipe, out, script, expected, waits, caplog):
    script.before = {("sample", number): BackendBusy("429") for number in (2, 3, 4)} | {("update", 3): BackendBusy()}
    assert train(recipe(strict=True), out)["lost_rollouts"] == 0
    assert waits == [60, 120, 240, 60]
    assert all(f"Waiting {seconds:g} s" in caplog.text for seconds in waits)
    assert results(out) == expected


def test_a_backend_that_stays_busy_fails_the_run_and_loses_nothing(recipe, out, script, expected, waits):
    script.before = {("sample", number): BackendBusy("429") for number in range(2, 6)}
    with pytest.raises(BackendError, match="still busy after 4 tries"):
        train(recipe(), out)
    assert train(recipe(strict=True), out)["lost_rollouts"] == 0
    assert results(out) == expected


@pytest.mark.parametrize("kind", [BackendError, RuntimeError])
def test_an_error_that_reads_4290_tokens_is_not_taken_for_a_429(kind, recipe, out, script, waits):
    script.before["sample", 2] = kind("prompt has 4290 tokens")
    with pytest.raises(kind, match="4290"):
        train(recipe(), out)
    assert (waits, script.calls["sample"], script.closed) == ([], 2, ["errored"])


@pytest.mark.parametrize("cue", CALLS, ids=str)
def test_a_model_lost_after_a_call_took_effect_counts_each_batch_once(cue, recipe, out, script, expected):
    script.after[cue] = ModelLost("Connection reset by peer (os error 104)")
    summary = train(recipe(), out)
    assert summary["lost_rollouts"] == (8 if cue[0] == "sample" else 0)
    assert script.calls["open"] == 2
    assert results(out) == expected


def test_a_model_lost_again_during_its_recovery_is_restored_again(recipe, out, script, expected):
    script.after = {("update", 2): ModelLost("first"), ("update", 3): ModelLost("in the replay")}
    train(recipe(), out)
    assert script.closed == ["errored", "errored", "success"]
    assert read(out / "manifest.json")["restores"][-1]["cause"] == "model lost: in the replay"
    assert results(out) == expected


def test_a_model_is_restored_three_times_in_each_step_and_no_more(recipe, out, script, expected, tmp_path):
    script.after = {("sample", number): ModelLost("gone") for number in (1, 2, 3, 5, 6, 7)}
    assert train(recipe(), out)["lost_rollouts"] == 48
    assert results(out) == expected
    script.reset()
    script.after = {("update", number): ModelLost("gone") for number in range(1, 9)}
    with pytest.raises(BackendError, match="lost 4 times in one step"):
        train(recipe(), tmp_path / "hopeless")


def test_a_remote_call_that_hangs_counts_as_a_lost_model(recipe, out, script, expected, monkeypatch):
    hanging, released, limits = threading.Event(), threading.Event(), set()

    def wait(futures, seconds, real=session.wait):
        """The deadline passes as soon as the call hangs, and never before, however slow the machine is."""
        limits.add(seconds)
        while not (outcome := real(futures, 0.01)).done and not hanging.is_set():
            pass
        hanging.clear()
        return outcome

    monkeypatch.setattr(session, "wait", wait)
    script.after["update", 2] = lambda: (hanging.set(), released.wait())
    try:
        train(recipe(backend__type=faulty.Remote), out)
    finally:
        released.set()
    assert max(limits) == 300
    assert "no answer within 300 s" in read(out / "manifest.json")["restores"][0]["cause"]
    assert results(out) == expected


def test_lost_rollouts_are_counted_and_shown(recipe, out, script, expected, caplog):
    killed(script, ("sample", 2), recipe(), out)
    assert train(recipe(), out)["lost_rollouts"] == 8
    assert "8 rollouts of step 2 were lost" in caplog.text
    assert results(out) == expected


def test_a_strict_run_stops_instead_of_sampling_again(recipe, out, script):
    killed(script, ("sample", 2), recipe(), out)
    with pytest.raises(RunError, match=r"8 rollouts of step 2 were lost.*strict=false"):
        train(recipe(strict=True), out)
    assert script.calls["sample"] == 0
    assert train(recipe(), out)["lost_rollouts"] == 8


@pytest.fixture
def poisoned(monkeypatch, script):
    """The numbers of the updates whose gradient gets a NaN."""
    updates, step = set(), LocalLearner.step

    def poison(learner, *args):
        if script.calls["update"] in updates:
            next(iter(learner.weights.values())).grad.fill_(math.nan)
        return step(learner, *args)

    monkeypatch.setattr(LocalLearner, "step", poison)
    return updates


def test_a_nan_gradient_never_reaches_the_weights_not_even_in_a_replay(recipe, out, script, poisoned, tmp_path):
    poisoned.add(3)
    assert train(recipe(checkpoint_every=9), out)["nonfinite_updates"] == 1
    poisoned.clear()
    train(recipe(steps=2), tmp_path / "two")
    assert runs.weights(out) == runs.weights(tmp_path / "two")
    for path in (out / "summary.json", out / "checkpoints/000003/checksums"):
        path.unlink()
    train(recipe(), out)
    assert runs.weights(out) == runs.weights(tmp_path / "two")


def test_a_run_whose_gradients_stay_nan_fails(recipe, out, poisoned):
    poisoned.update(range(99))
    with pytest.raises(RunError, match="not finite in 5 steps in a row"):
        train(recipe(steps=9), out)


def test_a_stop_cuts_a_wait_for_a_busy_backend_short(recipe, out, script):
    context = Context()

    def refuse():
        context.stop.reason = "SIGTERM"
        raise BackendBusy

    script.before["sample", 2] = refuse
    with pytest.raises(Stopped):
        train(recipe(), out, context)
    assert script.closed == ["interrupted"]
