"""Experiments that add seeds until they have a verdict."""

import math

import pytest

import solorl
from benchmarks import looks as simulation
from solorl.errors import InputError
from solorl.experiments.evidence import judge
from solorl.experiments.looks import alpha_shares, planned_looks, planned_seeds
from tests import runs
from tests.training import folders


def test_looks_rise_to_the_most_by_at_most_about_twice_and_spend_all_of_alpha():
    assert planned_looks(1, 12) == planned_looks(3, 12) == [3, 6, 12]
    assert planned_looks(1, 1) == [1]
    for most in range(2, 80):
        for given in range(1, most + 1):
            looks = planned_looks(given, most)
            assert looks == sorted(set(looks)) and looks[-1] == most
            assert looks[0] == (given if given > 1 else min(3, most))
            assert math.fsum(alpha_shares(looks)) == pytest.approx(1)


def test_added_seeds_are_new():
    assert planned_seeds([7, 1], 5) == [7, 1, 0, 2, 3]
    assert planned_seeds([7, 1], None) == [7, 1]


def test_planned_looks_keep_the_error_rate_and_unplanned_ones_do_not():
    results = simulation.simulate(1500, cases={"none": simulation.CASES["none"]})
    for noise in simulation.SEED_NOISE:
        assert results["planned looks", "none", noise][0] <= 0.06
    assert results["a seed at a time, unplanned", "none", 10][0] > 0.12


def experiment(recipe, arms, **overrides):
    settings = {"experiment": {"seeds": [0, 1], "max_seeds": 4, "preflight": False}, "task__eval_size": 12}
    return recipe(arms=arms, **settings | overrides)


UNCLEAR = {"low": {"optimizer.lr": 1e-3}, "high": {"optimizer.lr": 2e-3}}


def test_an_inconclusive_experiment_goes_on_to_its_last_look_whenever_it_is_killed(recipe, script, out, tmp_path):
    table = experiment(recipe, UNCLEAR, steps=1)
    verdict = folders.compare(table, tmp_path / "whole")
    (comparison,) = verdict["comparisons"]
    assert (verdict["seeds"], verdict["looks"], verdict["plan_changes"]) == ([0, 1, 2, 3], [2, 4], [])
    assert (comparison["seeds"], comparison["alpha"], comparison["verdict"]) == (4, 0.025, "inconclusive")
    assert "Looks were planned at 2 and 4 seeds" in comparison["sentence"]
    script.reset()
    folders.killed(script, ("update", 5), table, out, folders.compare)
    assert "may come at 2 or 4 seeds" in solorl.report(out).read_text()
    folders.compare(table, out)
    assert folders.results(out) == folders.results(tmp_path / "whole")


def test_a_settled_experiment_trains_no_more_seeds_and_stays_as_it_is(recipe, out):
    table = experiment(recipe, UNCLEAR, steps=1, experiment__margin=0.9)
    result = solorl.compare(table, out, quiet=True)
    assert (result.verdict["seeds"], result.comparisons[0].verdict) == ([0, 1], "equivalent")
    assert sorted(path.name for path in (out / "low").iterdir()) == ["seed-0", "seed-1"]
    assert judge(out) == result.verdict
    page = (out / "report.html").read_text()
    assert "2 seeds" in page and "No verdict" not in page
    before = folders.untouched(out)
    solorl.compare(table, out, quiet=True)
    assert folders.untouched(out) == before


def test_looks_that_are_added_after_training_are_a_changed_plan(recipe, out):
    table = experiment(recipe, UNCLEAR, steps=1, experiment__margin=0.9)
    folders.compare(table | {"experiment.max_seeds": None}, out)
    verdict = folders.compare(table, out)
    assert any(change.startswith("looks was") for change in verdict["plan_changes"])
    assert "error rate may be too low" in verdict["comparisons"][0]["sentence"]


@pytest.mark.parametrize(("most", "message"), [(1, "fewer than experiment.seeds"), (10**12, "at most 1,000")])
def test_a_bad_number_of_seeds_is_refused(most, message, tiny_model, tmp_path):
    table = runs.recipe(tiny_model, arms=UNCLEAR, experiment={"seeds": [0, 1], "max_seeds": most})
    with pytest.raises(InputError, match=message):
        solorl.compare(table, tmp_path / "out")
    assert not (tmp_path / "out").exists()
