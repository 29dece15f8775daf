"""The loop takes datums from any source, with weights, and steps that change nothing."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import solorl
from solorl.algorithms.baselines import Baseline, Prediction
from solorl.durable import read_sealed
from solorl.recipes.loading import load_recipe
from solorl.records import Datum, Loss
from solorl.store.journal import Batch, Journal
from solorl.training.loop import Loop
from solorl.training.session import RunSession, closing
from solorl.training.setup import Setup
from solorl.training.stopping import Stop
from tests import runs
from tests.training.folders import killed, read, results, train


class Demonstrations:
    """Teaches one sequence, and rests in every third step."""

    memory, seen = 0, 0

    def prepare(self, step):
        datum = Datum((5, 6), (7, 8, 9), (1, 0, 1), (0.0,) * 3, (0.5, 0.0, 0.5))
        state = {"seen": self.seen + 1}
        return Batch(step, [datum], Loss("cross_entropy"), 1.0, 1e-2, int(step % 3 > 0), source_state=state)

    def observe(self, batch):
        self.seen = batch.source_state["seen"]


def taught(recipe, folder, steps):
    setup, journal, source = Setup(load_recipe(recipe)), Journal(folder), Demonstrations()
    with closing(RunSession(setup.recipe.backend, setup.blueprint, Stop(), journal, None, lambda _: None)) as session:
        loop = Loop(source, journal, session)
        rows = [loop.step(step)["metrics"] for step in steps]
        session.checkpoint()
    assert source.seen == steps[-1]
    return rows, load_file(session.checkpoints.path(steps[-1]) / "weights.safetensors")


def test_datums_without_rollouts_are_journalled_trained_on_and_replayed(recipe, out, tmp_path, script):
    rows, whole = taught(recipe(), tmp_path / "whole", range(1, 9))
    assert script.calls["update"] == 6
    assert rows[7]["loss"] < rows[0]["loss"] - 0.5
    assert [(row["updated_rollouts"], row["rollouts"]) for row in rows[1:3]] == [(1, 0), (0, 0)]
    taught(recipe(), out, range(1, 5))
    (out / "checkpoints/000004/checksums").unlink()
    _, resumed = taught(recipe(), out, range(5, 9))
    assert all((resumed[name] == whole[name]).all() for name in whole)


class Weighted(Baseline):
    def __init__(self, weights):
        self.weights = weights

    def predict(self, rollouts):
        return Prediction([-1.0] * len(rollouts), weights=self.weights)


def test_weights_multiply_advantages_and_a_weight_of_zero_costs_nothing(recipe, out):
    weights = [0, 1, 2.5, 0, 0, 1, 1, 0]
    train(recipe(steps=1, baseline={"type": f"{__file__}:Weighted", "weights": weights}), out)
    batch = Journal(out).batch(1)
    expected = np.multiply(weights, [rollout.reward + 1 for rollout in batch.rollouts])
    assert [row[0] for row in batch.advantages] == pytest.approx(expected)
    assert runs.rows(out / "metrics.jsonl")[0]["updated_rollouts"] == 4


def test_a_step_without_any_advantage_never_reaches_the_backend(recipe, out, script):
    train(recipe(baseline={"type": f"{__file__}:Weighted", "weights": [0] * 8}), out)
    assert not script.calls["update"]
    assert [row["loss"] for row in runs.rows(out / "metrics.jsonl")] == [0, 0, 0]


@pytest.mark.parametrize("weights", [[1] * 7, [-1] * 8])
def test_weights_that_mean_nothing_are_refused(weights, recipe, out):
    with pytest.raises(solorl.RunError, match="a weight of 0 or more"):
        train(recipe(baseline={"type": f"{__file__}:Weighted", "weights": weights}), out)


def test_a_replay_takes_the_token_budget_of_its_commit(recipe, out, script, tmp_path):
    small, large = (recipe(checkpoint_every=5, backend__token_budget=budget) for budget in (8, 1024))
    train(small, tmp_path / "small")
    train(large, tmp_path / "large")
    assert runs.weights(tmp_path / "small") != runs.weights(tmp_path / "large")
    script.reset()
    killed(script, ("save", 1), small, out)
    assert read_sealed(out / "journal/000003.commit")["updates"][0]["token_budgets"] == [8]
    train(large, out)
    assert read(out / "manifest.json")["restores"][-1]["replayed"] == 3
    assert results(out) == results(tmp_path / "small")
