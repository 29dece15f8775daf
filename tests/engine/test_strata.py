"""The random numbers of a stratified group."""

import numpy as np
import pytest
from scipy import stats

from solorl.engine.strata import Uniforms


def group(number, strata, tokens):
    """[strata, tokens, 2]"""
    return np.stack([Uniforms(number * strata + member, strata).take(tokens) for member in range(strata)])


@pytest.mark.parametrize("strata", [2, 5, 8, 64])
def test_every_draw_has_one_member_in_each_stratum(strata):
    cells = np.sort(group(3, strata, 50) * strata, 0).astype(int)
    assert (cells == np.arange(strata)[:, None, None]).all()


def test_one_members_numbers_are_uniform_and_independent():
    numbers = Uniforms(8 * 11 + 3, 8).take(20_000).ravel()
    assert stats.kstest(numbers, "uniform").pvalue > 1e-3
    for pairs in (numbers.reshape(-1, 2), numbers[1:-1].reshape(-1, 2), numbers[::2].reshape(-1, 2)):
        assert stats.chisquare(np.histogram2d(*pairs.T, 16, [[0, 1]] * 2)[0].ravel()).pvalue > 1e-3


@pytest.mark.parametrize("strata", [1, 8])
def test_bursts_get_the_numbers_of_single_tokens(strata):
    single = Uniforms(77, strata)
    assert (Uniforms(77, strata).take(5) == np.concatenate([single.take(1) for _ in range(5)])).all()


def test_without_strata_a_seed_gives_the_numbers_of_stored_runs():
    assert (Uniforms(77, 1).take(3).ravel() == np.random.default_rng(77).random(6)).all()
