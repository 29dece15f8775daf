"""The time to accuracy, and its interval."""

import numpy as np
import pytest

import solorl
from solorl.experiments.pace import Curve, crossing
from tests import runs
from tests.training.folders import read

SECONDS = np.array([0.0, 10, 20, 30, 40])


def simulated(random, accuracies, seeds=4, items=100):
    levels = np.array(accuracies)[:, None] + random.normal(0, 0.03, (seeds, 1, 1))
    return (random.random((seeds, len(accuracies), items)) < levels).astype(float)


def test_the_interval_holds_the_true_moment():
    random, held, widths = np.random.default_rng(0), 0, []
    for _ in range(100):
        curves = [Curve(SECONDS, scores) for scores in simulated(random, [0.2, 0.4, 0.6, 0.8, 0.9])]
        found = crossing(curves, simulated(random, [0.5])[:, 0], 0.05)
        assert found["low"] <= found["seconds"] <= (found["high"] or 40)
        held += found["low"] <= 15 <= (found["high"] or 40)
        widths.append((found["high"] or 40) - found["low"])
    assert held >= 90 and np.median(widths) < 15


@pytest.mark.parametrize("seeds", [1, 4])
def test_an_arm_that_never_gets_there_has_no_moment(seeds):
    random = np.random.default_rng(1)
    curves = [Curve(SECONDS, scores) for scores in simulated(random, [0.2] * 5, seeds)]
    found = crossing(curves, simulated(random, [0.9], seeds)[:, 0], 0.05)
    assert found == {"seconds": None, "low": None, "high": None, "trained": 40}


def test_an_experiment_with_curves_gives_it_on_the_console_and_the_page(tiny_model, tmp_path):
    arms = {"slow": {"optimizer.lr": 0.01}, "fast": {"optimizer.lr": 0.05}}
    table = runs.recipe(tiny_model, arms=arms, steps=6, rollouts=16, evaluation__every=2, experiment__preflight=False)
    result = solorl.compare(table, tmp_path, rewards=runs.high_ids, quiet=True)
    pace, fast = read(tmp_path / "time-to-accuracy.json"), tmp_path / "fast/seed-0"
    control = read(tmp_path / "slow/seed-0/summary.json")
    assert (pace["score"], pace["control_seconds"]) == pytest.approx((control["accuracy"], control["seconds"]))
    moments = np.cumsum([0, *(row["seconds"] for row in runs.rows(fast / "metrics.jsonl"))])[::2]
    curve = [np.mean([row["value"] for row in runs.rows(path)]) for path in sorted(fast.glob("evaluations/*.jsonl"))]
    assert np.interp(pace["arms"]["fast"]["seconds"], moments, curve) == pytest.approx(pace["score"], abs=0.02)
    assert "Seconds to" in str(result) and "Seconds to" in (tmp_path / "report.html").read_text()
