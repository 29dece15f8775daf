import math
from pathlib import Path

import numpy as np
import pytest

import solorl
from solorl.algorithms.baselines.kernel import KernelSettings
from tests.rollouts import random_step, rollout, with_reward
from tests.runs import rows


@pytest.mark.parametrize("case", rows(Path(__file__).with_name("kernel.jsonl")), ids=lambda case: case["name"])
def test_kernel_baseline_matches_the_reference_cases(case):
    baselines, neighbors = solorl.kernel_baseline(case["features"], case["rewards"], case["current"], case["bandwidth"])
    assert baselines == pytest.approx(case["baselines"], abs=1e-9, rel=0)
    assert neighbors == pytest.approx(case["effective_neighbors"], abs=1e-9, rel=0)


@pytest.mark.parametrize(
    "arguments",
    [
        ([[1, 2]], [1], 1, 1.0),
        ([[1], [math.nan]], [1, 0], 1, 1.0),
        ([[1], [2]], [1, math.inf], 1, 1.0),
        ([[1], [2]], [1, 0], 1, 0.0),
        ([[1], [2]], [1, 0], 1, math.nan),
        ([[1], [2]], [1, 0], 0, 1.0),
        ([[1], [2]], [1, 0], 3, 1.0),
        ([[1], [2]], [1, 0, 1], 1, 1.0),
        ([[1], [2, 3]], [1, 0], 1, 1.0),
    ],
)
def test_kernel_baseline_refuses_what_it_cannot_fit(arguments):
    with pytest.raises(ValueError):
        solorl.kernel_baseline(*arguments)


def test_a_constant_feature_with_jitter_counts_as_constant():
    random = np.random.default_rng(0)
    features, rewards = np.column_stack([random.normal(size=20), np.full(20, 4.0)]), random.random(20)
    jittered = features + [0, 1e-12] * random.normal(size=(20, 2))
    assert solorl.kernel_baseline(jittered, rewards, 20, 1.0)[0] == pytest.approx(
        solorl.kernel_baseline(features, rewards, 20, 1.0)[0], abs=1e-9
    )


@pytest.mark.parametrize("count", [16, 512])
def test_the_window_is_the_last_256_rollouts_and_at_least_the_step(count):
    random, kernel = np.random.default_rng(0), KernelSettings().build([])
    past, current = random_step(random, 1, 300), random_step(random, 2, count)
    kernel.observe(past)
    window = (past + current)[-max(256, count) :]
    features = [(math.log(len(r.prompt_ids)), r.features.prompt_logprob) for r in window]
    expected, neighbors = solorl.kernel_baseline(features, [r.reward for r in window], count, 1.0)
    prediction = kernel.predict(current)
    assert prediction.values == pytest.approx(expected, abs=1e-12)
    assert prediction.diagnostics["effective_neighbors_p10"] == pytest.approx(np.percentile(neighbors, 10))


def test_drift_correction_removes_the_lag_of_older_rewards():
    random = np.random.default_rng(0)
    past, current = ([with_reward(r, level) for r in random_step(random, count=64)] for level in (0.3, 0.7))
    lagging, corrected = (KernelSettings(correct_drift=flag).build([]) for flag in (False, True))
    for kernel in (lagging, corrected):
        for _ in range(3):
            kernel.observe(past)
    assert 0.7 - lagging.predict(current).values.mean() > 0.25
    assert corrected.predict(current).values == pytest.approx(0.7)


def test_shrinkage_weighs_the_batch_mean_as_that_many_neighbours():
    current = [rollout(reward, logprob=place) for reward, place in [(1.0, 0), (0.5, 0.1), (0.0, 3), (0.25, 4)]]
    plain, neighbors = solorl.kernel_baseline([0, 0.1, 3, 4], [1, 0.5, 0, 0.25], 4, 1.0)
    others = (1.75 - np.array([1, 0.5, 0, 0.25])) / 3
    shrunk = KernelSettings(shrinkage=2).build([]).predict(current).values
    assert shrunk == pytest.approx((neighbors * plain + 2 * others) / (neighbors + 2))
