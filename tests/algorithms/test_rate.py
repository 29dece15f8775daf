from dataclasses import replace

import numpy as np
import pytest

from solorl.algorithms.rate import HIGHEST, LOWEST, TARGET, AutoRate, first_rate, policy_kl, token_target
from solorl.algorithms.schedules import evidence_factor
from solorl.errors import InputError
from solorl.recipes.loading import load_recipe
from solorl.records import Datum


def datum(length=1, advantage=1.0, mask=None):
    return Datum((1,), (2,) * length, mask or (1,) * length, (-1.0,) * length, (advantage,) * length)


@pytest.mark.parametrize("seed", range(5))
def test_a_small_move_is_measured_as_its_kl_divergence(seed):
    random = np.random.default_rng(seed)
    counts = random.integers(1, 30, 12)
    before = np.log(counts / counts.sum())
    after = before + 0.02 * random.standard_normal(12)
    after -= np.log(np.exp(after).sum())
    tokens = np.repeat(np.arange(12), counts)
    found = policy_kl([datum(len(tokens))], [before[tokens]], [after[tokens]])
    assert found == pytest.approx(np.exp(before) @ (before - after), rel=0.02)


def test_an_environments_tokens_do_not_count_and_no_token_counts_without_bound():
    assert policy_kl([datum(2, mask=(1, 0))], [[-1.0, -9.0]], [[-1.0, -0.1]]) == 0
    assert 0 < policy_kl([datum(3)], [[-900.0, -1.0, -1.0]], [[-0.1, -np.inf, np.nan]]) < 6


@pytest.mark.parametrize("ideal", [3e-6, 1e-4, 5e-3])
def test_the_rate_soon_finds_the_one_that_gives_the_target_and_then_only_falls(ideal):
    rate, rates, measured = AutoRate(first_rate(32, 32)), [], 0
    for updates in range(1, 73):
        rates.append((rate := replace(rate, updates=updates)).current)
        if rate.to_measure([datum()]):
            rate, measured = rate.corrected(TARGET * (rates[-1] / ideal) ** 2, rates[-1], TARGET), measured + 1
    assert ideal / 4 < rates[6] < ideal * 3 and measured <= 12
    assert rates[6:] == sorted(rates[6:], reverse=True)


def test_a_schedule_is_not_undone():
    assert AutoRate(1e-3, 1).corrected(4 * TARGET / 100, 1e-4, TARGET).lr == pytest.approx(1e-3)


@pytest.mark.parametrize(("of_reply", "in_all"), [(None, 1), (1.0, 1), (0.25, 0.25)])
def test_a_long_reply_may_move_no_further_in_all_than_a_short_one(of_reply, in_all):
    for length in (5, 500):
        assert length * token_target([datum(length)], [0], of_reply) == pytest.approx(in_all)


def test_a_replys_target_is_read_from_the_whole_step_and_not_from_the_few_that_are_measured():
    sure = replace(datum(5), sampler_logprobs=(-0.01,) * 5)
    assert token_target([sure, datum(5)], [0], None) == pytest.approx(0.01 * TARGET)
    assert token_target([sure, datum(5)], [0], 1.0) == pytest.approx(0.2)


@pytest.mark.parametrize(("of_reply", "kl"), [(None, 0.002), (1.0, 0.01)])
def test_a_policy_that_hardly_moves_because_it_is_sure_gets_no_higher_rate(of_reply, kl):
    sure = replace(datum(5), sampler_logprobs=(-0.002,) * 5)
    assert AutoRate(1e-3, 1).corrected(kl, 1e-3, token_target([sure], [0], of_reply)).lr < 1e-3
    assert AutoRate(1e-3, 12, searching=False).corrected(0.0, 1e-3, TARGET).lr == 1e-3


def test_a_cooled_policy_may_move_as_far_in_its_logits():
    plain, cooled = (AutoRate(1e-3, 1).corrected(0.5 / share**2 / 4, 1e-3, TARGET, share) for share in (1, 0.5))
    assert cooled.lr == pytest.approx(plain.lr) and 1e-3 < plain.lr < 3e-3


def test_the_rate_stays_within_its_bounds():
    assert AutoRate(HIGHEST, 8).corrected(0.0, HIGHEST, TARGET).lr == HIGHEST
    assert AutoRate(LOWEST, 8).corrected(5.0, LOWEST, TARGET).lr == LOWEST


def test_only_a_few_trained_rollouts_are_measured():
    assert AutoRate(1e-3, 1).to_measure([datum(advantage=0.0), datum()] * 50) == list(range(1, 12, 2))


@pytest.mark.parametrize("text", ["fast", "-1", "true", "nan", "inf", "[1]"])
def test_a_rate_that_is_none_is_refused_with_both_choices(text):
    with pytest.raises(InputError, match=r'optimizer.lr is .*Give a number of 0 or more, or "auto"'):
        load_recipe("demo", [f"optimizer.lr={text}"])


def test_auto_is_read_from_an_override_and_in_a_sweep():
    recipe = load_recipe("demo", ["optimizer.lr=auto", "sweep.optimizer.lr=auto,1e-4"])
    assert (recipe.optimizer.lr, recipe.sweep) == ("auto", {"optimizer.lr": ["auto", 1e-4]})


@pytest.mark.parametrize(("mistakes", "factor"), [(0, 0.1), (1, 0.1), (7, 0.7), (10, 1), (200, 1)])
def test_a_step_is_as_long_as_its_mistakes_are_many(mistakes, factor):
    datums = [datum(3, -0.01)] * mistakes + [datum(2, 7.0), datum(2, 0.0)]
    assert evidence_factor(datums, 10) == pytest.approx(factor)
    assert evidence_factor(datums, None) == 1


def test_advantages_whose_sum_overflows_still_count():
    assert evidence_factor([datum(3, -1e308)] * 2, 4) == 0.5
