import json

import pytest

from solorl.algorithms.curricula import Curriculum, CurriculumSettings, PassRateSettings
from solorl.errors import RunError
from solorl.records import Problem
from tests.rollouts import rollout


class Policy:
    """Solves problem i in the share `rates[i]` of its samples."""

    def __init__(self, rates):
        self.rates, self.spent = rates, 0

    def __call__(self, indices, samples):
        self.spent += len(indices) * samples
        return [[rollout(float(n < self.rates[i] * samples), group=i) for n in range(samples)] for i in indices]


def problems(columns):
    return [Problem(str(index), "?", "1", {"pass_rate_72b_tir": value}) for index, value in enumerate(columns)]


def test_each_epoch_holds_every_problem_once_in_a_new_order():
    drawn = CurriculumSettings().build(problems([None] * 10), 0).draw(30, None)
    epochs = [drawn[start : start + 10] for start in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize("settings", [CurriculumSettings(), PassRateSettings(pool=5)])
def test_the_state_alone_continues_a_curriculum(settings):
    data = problems(["0.5", "0.2", "n/a", "0.8", "1", "0.4", "0.3"])
    first, second, policy = settings.build(data, 3), settings.build(data, 3), Policy([0.5] * 7)
    first.draw(9, policy)
    second.state = json.loads(json.dumps(first.state))
    assert first.draw(11, policy) == second.draw(11, policy)


def test_the_filter_keeps_middling_problems_easiest_first_and_samples_only_those_without_a_rate():
    policy = Policy({3: 0.75, 4: 0.0})
    curriculum = PassRateSettings(pool=8).build(problems(["0.1", "0.95", 0.9, "n/a", None, "0,5", "0", "30%"]), 0)
    assert curriculum.draw(5, policy) == [2, 3, 5, 7, 0]
    assert policy.spent == 16


@pytest.mark.parametrize(("column", "spent"), [(None, 3 * 4 * 8), ("0.0", 0)])
def test_where_nothing_passes_the_filter_stops_and_shows_the_rates(column, spent):
    policy = Policy([0.0] * 40)
    with pytest.raises(RunError, match=r"seen: \d+ at 0.0.*curriculum.low"):
        PassRateSettings(pool=4, max_refills=2).build(problems([column] * 40), 0).draw(1, policy)
    assert policy.spent == spent


def test_a_lone_passing_problem_is_found_in_every_epoch_wherever_it_falls():
    curriculum = PassRateSettings(pool=2).build(problems(["0.5"] + ["0"] * 39), 0)
    assert curriculum.draw(20, None) == [0] * 20


@pytest.mark.parametrize("drawn", [None, [], [0], [0, 1, 2], [0, 3], [0, -1], [0.0, 1.0]])
def test_a_curriculum_that_draws_something_else_than_the_indices_asked_for_is_named(drawn):
    class Mine(Curriculum):
        def draw(self, count, roll):
            return drawn

    with pytest.raises(RunError, match=r"Mine drew .* 2 indices from 0 to 2"):
        CurriculumSettings().collect(Mine(problems([None] * 3), 0), 2, 1, Policy([0.5] * 3))


def test_uniform_groups_are_dropped_and_refilled():
    settings, policy = CurriculumSettings(drop_uniform_groups=True), Policy([0, 0.5, 1, 0.5, 0, 0.5])
    rollouts = settings.collect(settings.build(problems([None] * 6), 0), 3, 4, policy)
    assert sorted({r.group for r in rollouts}) == [1, 3, 5]
    assert policy.spent > len(rollouts) == 12


def test_refills_are_bounded():
    settings, policy = CurriculumSettings(drop_uniform_groups=True, max_refills=2), Policy([1] * 6)
    with pytest.raises(RunError, match=r"6 at 1\.0"):
        settings.collect(settings.build(problems([None] * 6), 0), 2, 4, policy)
    assert policy.spent == 24
