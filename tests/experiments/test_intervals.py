import math

import numpy as np
import pytest

from benchmarks import coverage
from solorl.experiments import intervals

Z = 1.959963984540054
ONE_SEED = [intervals.tango, intervals.betting, intervals.hoeffding]


def discordant(wins, losses, items):
    return np.array([1.0] * wins + [-1.0] * losses + [0.0] * (items - wins - losses))


def test_tango_gives_the_worked_example():
    assert intervals.tango(discordant(119, 79, 1319), 0.05) == pytest.approx((0.0095, 0.0515), abs=5e-5)


@pytest.mark.parametrize(("wins", "items"), [(0, 1), (0, 20), (3, 50), (40, 200), (7, 7)])
def test_tango_without_losses_ends_where_wilsons_interval_does(wins, items):
    wilson = (wins + Z**2 / 2 + Z * math.sqrt(wins * (items - wins) / items + Z**2 / 4)) / (items + Z**2)
    assert intervals.tango(discordant(wins, 0, items), 0.05).high == pytest.approx(wilson, abs=1e-9)


def test_hoeffding_is_seven_and_a_half_points_wide_on_gsm8k():
    assert intervals.hoeffding(np.zeros(1319), 0.05) == pytest.approx((-0.0748, 0.0748), abs=1e-4)


def test_betting_ends_where_the_bettors_capital_reaches_its_goal():
    differences = np.random.default_rng(0).uniform(-0.3, 0.5, 150)
    candidate = (intervals.betting(differences, 0.05).low + 1) / 2
    capital, richest, total, squares = 1.0, 1.0, 0.5, 0.25
    for count, value in enumerate((differences + 1) / 2, 1):
        stake = math.sqrt(2 * math.log(40) / (150 * squares / count))
        capital *= 1 + min(stake, 0.75 / candidate) * (value - candidate)
        richest = max(richest, capital)
        total += value
        squares += (value - total / (count + 1)) ** 2
    assert richest == pytest.approx(40)


def test_betting_covers_skewed_scores_and_is_narrower_than_hoeffding():
    differences = np.random.default_rng(1).beta(0.2, 4, (300, 100))
    low, high = intervals.betting(differences, 0.05)
    assert np.mean((low <= 0.2 / 4.2) & (high >= 0.2 / 4.2)) >= 0.95
    assert (high - low).max() < np.ptp(intervals.hoeffding(differences[0], 0.05)) / 2


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("method", [*ONE_SEED, intervals.seeds])
def test_an_interval_holds_its_mean_mirrors_with_the_arms_and_widens_with_confidence(method, seed):
    random = np.random.default_rng(seed)
    items = random.choice([1, 2, 10, 200])
    shape = (3, items) if method is intervals.seeds else items
    differences = random.choice([-1.0, 0.0, 1.0], shape, p=random.dirichlet([0.5, 1, 0.5]))
    low, high = method(differences, 0.05)
    assert -1 <= low <= differences.mean() <= high <= 1
    assert low < high
    assert method(-differences, 0.05) == pytest.approx((-high, -low), abs=1e-9)
    wider = method(differences, 0.01)
    assert wider.low <= low
    assert wider.high >= high


@pytest.mark.parametrize("method", [*ONE_SEED, intervals.seeds])
def test_a_batch_of_experiments_gives_what_each_gives_alone(method):
    tables = np.random.default_rng(2).integers(-1, 2, (3, 4, 60), np.int8)
    tables[1, :, 5:] = 0
    batch = tables if method is intervals.seeds else tables[:, 0]
    alone = [method(experiment.astype(float), 0.05) for experiment in batch]
    np.testing.assert_allclose(np.transpose(method(batch, 0.05)), alone, atol=1e-9)


@pytest.mark.parametrize("item_effect", [0.0, 0.3])
@pytest.mark.parametrize(("runs", "t"), [(2, 12.706205), (3, 4.302653), (10, 2.262157)])
def test_several_seeds_follow_the_mean_square_formula(runs, t, item_effect):
    random = np.random.default_rng(runs)
    treatment = random.random((runs, 200)) < 0.5 + item_effect * random.choice([-1, 1], 200)
    table = treatment.astype(float) - (random.random((runs, 200)) < 0.5)
    by_seed, by_item = table.mean(1), table.mean(0)
    residual = ((table - by_seed[:, None] - by_item + table.mean()) ** 2).sum() / ((runs - 1) * 199)
    squared = t**2 * 200 * by_seed.var(ddof=1) + Z**2 * max(runs * by_item.var(ddof=1) - residual, 0)
    half_width = math.sqrt(squared / (runs * 200))
    assert intervals.seeds(table, 0.05) == pytest.approx((table.mean() - half_width, table.mean() + half_width))


@pytest.mark.parametrize("difference", [0.0, 1.0, -1.0, 0.1])
@pytest.mark.parametrize("items", [1, 20, 200])
def test_no_variance_leaves_room_for_the_items_not_seen(difference, items):
    low, high = intervals.seeds(np.full((5, items), difference), 0.05)
    assert high - low >= 2 * Z**2 / (items + Z**2) - 1e-9


def test_seeds_whose_totals_tie_keep_their_items_noise():
    table = np.array([np.roll(discordant(30, 20, 200), shift) for shift in (0, 50, 100)])
    low, high = intervals.seeds(table, 0.05)
    assert (high - low) / 2 == pytest.approx(Z * table.std() / math.sqrt(table.size), rel=0.15)


def test_intervals_cover_in_a_short_simulation_where_the_plain_formula_does_not():
    results = coverage.simulate(600, items=(200,))
    promised = {key: rate for key, rate in results.items() if key[0] == "seeds" or key[4] == 0}
    assert len(promised) == 57
    assert min(promised.values()) >= 0.925  # Three standard errors below 95%.
    assert np.mean([rate for key, rate in promised.items() if key[0] == "seeds"]) >= 0.95
    assert results["tango", "null", 1, 200, 3] < 0.75
    assert coverage.simulate(600, items=(200,), plain=True)["seeds", "rare", 10, 200, 0] < 0.92
