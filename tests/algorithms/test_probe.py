from dataclasses import replace

import numpy as np
import pytest

from solorl.algorithms.baselines.probe import Probe, ProbeSettings, leave_one_out
from solorl.algorithms.datums import compute_advantages
from tests.rollouts import random_step, with_reward


def run(steps, **settings):
    """The last step's values and diagnostics."""
    probe = Probe(ProbeSettings(**settings))
    for step in steps[:-1]:
        probe.observe(step)
    return np.array(probe.predict(steps[-1]).values), compute_advantages(probe, steps[-1])[1]


def random_steps(count=48, steps=3, **options):
    random = np.random.default_rng(0)
    return [random_step(random, step, count, **options) for step in range(1, steps + 1)]


@pytest.mark.parametrize("seed", range(5))
def test_the_closed_form_equals_fitting_again_without_each_rollout(seed):
    random = np.random.default_rng(seed)
    features, rewards = random.normal(size=(20, 5)), random.normal(size=20)
    design, ridge = np.column_stack([np.ones(20), features]), np.diag([0.0] + [1.0] * 5)
    for index, value in enumerate(leave_one_out(features @ features.T, rewards)):
        others, known = np.delete(design, index, 0), np.delete(rewards, index)
        fitted = design[index] @ np.linalg.solve(others.T @ others + ridge, others.T @ known)
        assert value == pytest.approx(np.clip(fitted, known.min(), known.max()), abs=1e-9)


@pytest.mark.parametrize("scale, shift", [(1e-6, 0), (1e4, -7), (1, 1e3)])
def test_any_reward_scale_gives_the_same_baseline(scale, shift):
    steps = random_steps()
    moved = [[with_reward(one, one.reward * scale + shift) for one in step] for step in steps]
    assert (run(moved)[0] - shift) / scale == pytest.approx(run(steps)[0], abs=1e-6)


@pytest.mark.parametrize("count, group_size", [(48, 1), (48, 8), (4, 1)])
def test_states_that_foretell_the_reward_lower_the_variance(count, group_size):
    steps = random_steps(count, 192 // count, group_size=group_size)
    values, rewards = run(steps)[0], np.array([[one.reward] for one in steps[-1]])
    assert ((rewards - values) ** 2).mean() < 0.8 * 0.25


def test_states_that_say_nothing_are_given_little_weight():
    random, steps = np.random.default_rng(1), random_steps(64, 5, width=100)
    _, diagnostics = run([[with_reward(one, random.random()) for one in step] for step in steps])
    assert diagnostics["probe_strength"] <= 0.25
    assert diagnostics["advantage_variance_ratio"] < 1.1


def test_the_strength_is_chosen_from_earlier_steps_alone():
    *past, current = random_steps()
    turned = [with_reward(one, 5 * index % 3) for index, one in enumerate(current)]
    assert run([*past, turned])[1]["probe_strength"] == run([*past, current])[1]["probe_strength"]


def test_a_tokens_value_sees_nothing_of_that_token_or_of_later_ones():
    *past, current = random_steps()
    one, *others = sorted(current, key=lambda each: abs(each.features.state(0)[0]))  # far from being clipped
    features = replace(one.features, states=(*one.features.states[:2], others[0].features.states[2]))
    changed = replace(one, features=features, sampler_logprobs=(one.sampler_logprobs[0], -9.0, -9.0))
    before, after = (run([*past, [first, *others]])[0][0] for first in (one, changed))
    assert after[:2].tolist() == before[:2].tolist()
    assert after[2] != before[2]
