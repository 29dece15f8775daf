"""What every baseline promises, and the formulas of the simple ones in plain floats."""

import math
import statistics
from types import SimpleNamespace

import numpy as np
import pytest

import solorl
from solorl.algorithms.baselines import BASELINES, Prediction
from solorl.algorithms.baselines.group import GroupSettings
from solorl.algorithms.baselines.tfidf import TfidfSettings
from solorl.algorithms.datums import compute_advantages
from solorl.errors import InputError, RunError
from solorl.preflight.reference import reference_advantages
from solorl.recipes.loading import load_recipe
from tests.rollouts import BASELINE_TABLES, UNBIASED, baseline, random_step, rollout, with_reward

EVERY = pytest.mark.parametrize("name", BASELINE_TABLES)


def steps(count, group_size=4, seed=0):
    random = np.random.default_rng(seed)
    return [random_step(random, step, 16, group_size) for step in range(1, count + 1)]


def advantages(estimator, rollouts):
    return np.array(compute_advantages(estimator, rollouts)[0])


def test_every_built_in_baseline_is_under_these_tests():
    assert {table["type"] for table in BASELINE_TABLES.values()} == set(BASELINES)


@pytest.mark.parametrize("name", UNBIASED)
@pytest.mark.parametrize(("earlier", "group_size"), [(0, 2), (3, 1), (3, 4)])
def test_changing_a_reward_does_not_move_its_own_baseline(name, earlier, group_size):
    *past, current = steps(earlier + 1, max(group_size, 2) if "group" in name else group_size)
    estimator = baseline(name, past)
    before = estimator.predict(current).values
    for place in range(0, len(current), 3):
        for reward in (1 - current[place].reward, -50.0):
            changed = [with_reward(one, reward) if one is current[place] else one for one in current]
            after = estimator.predict(changed).values
            assert after[place] == pytest.approx(before[place], abs=1e-9)
            assert not np.allclose(after, before)


@EVERY
def test_predicting_changes_nothing(name):
    *past, unseen, current = steps(4)
    estimator = baseline(name, past)
    estimator.predict(unseen)
    assert np.array_equal(advantages(estimator, current), advantages(baseline(name, past), current))


@EVERY
def test_the_steps_that_it_says_it_remembers_rebuild_it_exactly(name):
    memory = baseline(name).memory
    remembered = 3 if memory is None else math.ceil(memory / 16)
    *past, current = steps(remembered + 4)
    rebuilt = baseline(name, past if memory is None else past[3:])
    assert np.array_equal(advantages(rebuilt, current), advantages(baseline(name, past), current))


@EVERY
@pytest.mark.parametrize(("scale", "shift"), [(1e-3, 0), (1e4, 0), (1, -100)])
def test_advantages_follow_the_scale_of_rewards_and_ignore_their_level(name, scale, shift):
    *past, current = plain = steps(4)
    *moved_past, moved = ([with_reward(one, scale * one.reward + shift) for one in step] for step in plain)
    found = advantages(baseline(name, moved_past), moved) / (1 if name == "group-std" else scale)
    assert found == pytest.approx(advantages(baseline(name, past), current), abs=1e-4)


@EVERY
@pytest.mark.parametrize("reward", [-0.0137, 0.0, 0.1, 1e6 / 3])
def test_eight_equal_rewards_give_advantages_of_exactly_zero(name, reward):
    *past, current = ([with_reward(one, reward) for one in step] for step in steps(3, group_size=8))
    assert not advantages(baseline(name), current).any()
    assert not advantages(baseline(name, past), current).any()


@EVERY
@pytest.mark.parametrize("graded", [0, 1, 2])
def test_a_step_with_hardly_any_rewards_gives_finite_advantages_and_none_to_the_ungraded(name, graded):
    (step,) = steps(1)
    found = advantages(baseline(name), [with_reward(r, n if n < graded else None) for n, r in enumerate(step)])
    assert np.isfinite(found).all() and not found[graded:].any()


@pytest.mark.parametrize(
    ("name", "advantage"),
    [
        ("group", lambda own, siblings, others: own - statistics.fmean([own, *siblings])),
        ("group-leave-one-out", lambda own, siblings, others: own - statistics.fmean(siblings)),
        (
            "group-std",
            lambda own, siblings, others: (
                (own - statistics.fmean([own, *siblings])) / (statistics.stdev([own, *siblings]) + 1e-8)
            ),
        ),
        ("batch_mean", lambda own, siblings, others: own - statistics.fmean(others)),
    ],
)
def test_the_means_match_their_formulas(name, advantage):
    random = np.random.default_rng(0)
    step = [rollout(random.normal(), group=place % 3) for place in range(14)]
    for own, found in zip(step, advantages(baseline(name), step), strict=True):
        others = [one for one in step if one is not own]
        siblings = [one.reward for one in others if one.group == own.group]
        assert found == pytest.approx(advantage(own.reward, siblings, [one.reward for one in others]), abs=1e-12)


def mean_scaled(**keys):
    table = {"type": "group", "mean_scaling": True, **keys}
    return load_recipe({"model.name": "owner/model", "task.name": "largest", "group_size": 4, "baseline": table})


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([1, 0, 0, 0], [3, -1, -1, -1]),
        ([1, 1, 1, 0], [1 / 3, 1 / 3, 1 / 3, -1]),
        ([0.004, 0, 0, 0], [3, -1, -1, -1]),
        ([1, None, 0, 0], [2, 0, -1, -1]),
        ([1, 1, 0.1, -0.1], [1, 1, -0.8, -1.2]),
        ([1, -0.1, -0.1, 0], [3.2, -1.2, -1.2, -0.8]),
        ([0.1, -0.1, 0, 0], [0.4, -0.4, 0, 0]),
        ([0, -0.1, -0.1, -0.1], [0.3, -0.1, -0.1, -0.1]),
    ],
    ids=str,
)
def test_mean_scaling_divides_by_the_mean_which_has_a_floor_only_beside_a_negative_reward(rewards, expected):
    recipe, step = mean_scaled(), [*map(rollout, rewards), rollout(5, group=1), rollout(-1, group=1)]
    found = advantages(recipe.baseline.build([]), step)
    assert found[:4, 0] == pytest.approx(expected, abs=1e-12)
    assert np.array(reference_advantages(SimpleNamespace(recipe=recipe), step)) == pytest.approx(found, abs=1e-12)


@pytest.mark.parametrize("reward", [-0.1, 0.0, 0.1, 1e6 / 3])
def test_mean_scaling_gives_equal_rewards_exactly_zero(reward):
    assert not advantages(GroupSettings(mean_scaling=True).build([]), [rollout(reward) for _ in range(7)]).any()


def test_mean_scaling_divides_by_the_whole_groups_mean_where_one_is_left_out():
    recipe, step = mean_scaled(leave_one_out=True), [rollout(reward) for reward in (1, 0, 0, 0)]
    found = advantages(recipe.baseline.build([]), step)
    assert found[:, 0] == pytest.approx([4, -4 / 3, -4 / 3, -4 / 3])
    assert np.array(reference_advantages(SimpleNamespace(recipe=recipe), step)) == pytest.approx(found)


def test_two_divisors_are_refused():
    with pytest.raises(InputError, match=r"baseline: std_scaling and mean_scaling .* Set one to false"):
        mean_scaled(std_scaling=True)


def test_a_missing_reward_is_left_out_of_its_group():
    assert advantages(baseline("group"), [rollout(1), rollout(None), rollout(0)])[:, 0].tolist() == [0.5, 0, -0.5]


@pytest.mark.parametrize("tau", [0.3, 2.0])
def test_tfidf_matches_its_formula_and_knows_only_the_training_words(tau):
    training = ["red apples", "red trains", "red red coins", "hours"]
    asked = ["Red apples, apples?", "red trains unseen", "coins", "unseen unseen", ""]
    step = [rollout(place**2, question=question) for place, question in enumerate(asked)]
    rare, common = math.log(5 / 2) + 1, math.log(5 / 4) + 1
    cosine = common**2 / math.hypot(common, 2 * rare) / math.hypot(common, rare)
    weights = 1 - np.eye(5)
    weights[0, 1] = weights[1, 0] = math.exp(cosine / tau)
    expected = [statistics.fmean([one.reward for one in step], row) for row in weights]
    assert TfidfSettings(tau=tau).build(training).predict(step).values == pytest.approx(expected, abs=1e-12)


def test_tfidf_with_a_tiny_tau_takes_the_nearest_question():
    step = [rollout(reward, question=text) for reward, text in [(1, "a b"), (2, "a c"), (3, "d e"), (4, "d f")]]
    assert TfidfSettings(tau=1e-9).build("abcdef").predict(step).values.tolist() == [2, 1, 4, 3]


class Fixed(solorl.Baseline):
    def __init__(self, values):
        self.values = values

    def predict(self, rollouts):
        return self.values


def test_diagnostics_compare_with_the_batch_mean_over_rollouts_or_over_tokens():
    step = [rollout(1, sampled=1), rollout(0, sampled=3), rollout(0.5, sampled=2)]
    assert compute_advantages(baseline("batch_mean"), step)[1]["advantage_variance_ratio"] == pytest.approx(1)
    assert compute_advantages(Fixed([0.5] * 3), step)[1] == pytest.approx(
        {
            "advantage_variance_ratio": 0.5 / (2 * 0.75**2),
            "distance_from_batch_mean": 0.5 / 3,
            "advantage_mean": 0,
            "nonzero_advantage_share": 2 / 3,
        }
    )
    found, diagnostics = compute_advantages(Fixed([[0.5], [0.5, 0.25, 0], [0.5, 0.5]]), step)
    assert [row.tolist() for row in found] == [[0.5], [-0.5, -0.25, 0], [0, 0]]
    assert diagnostics["advantage_variance_ratio"] == pytest.approx((0.5 + 0.25**2) / (4 * 0.75**2))


@pytest.mark.parametrize(
    "values",
    [None, 0.5, [0.5], ["a", "b"], [0.5, math.nan], [0.5, None], [[1, 2, 3], [1, 2]], Prediction([0, 0], [1, 0])],
    ids=str,
)
def test_a_baseline_that_gives_something_else_than_a_value_each_is_named(values):
    with pytest.raises(RunError, match="The baseline Fixed"):
        compute_advantages(Fixed(values), [rollout(1), rollout(0)])
