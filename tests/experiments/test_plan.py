import pytest

from solorl.experiments.plan import make_plan
from solorl.recipes.loading import load_recipe
from solorl.records import fingerprint
from tests import runs

ARMS = {"groups": {"group_size": 4, "baseline.type": "group"}, "kernel": {}}


@pytest.fixture
def plan(tiny_model):
    return lambda overrides=(): make_plan(load_recipe(runs.recipe(tiny_model, arms=ARMS), overrides))


@pytest.mark.parametrize(
    "change",
    [
        {"arms.third": {}},
        {"arms.kernel.baseline.bandwidth": 0.5},
        {"experiment.seeds": [0, 1]},
        {"experiment.control": "kernel"},
        {"steps": 4},
        {"budget": {"unit": "tokens", "amount": 24}},
        {"task.eval_size": 5},
        {"experiment.metric": "area", "evaluation.every": 1},
        {"experiment.method": "hoeffding"},
        {"experiment.margin": 0.02},
        {"experiment.alpha": 0.1},
        {"experiment.contrasts.twice": {"kernel": 2, "groups": -2}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_all_that_decides_the_verdict_is_in_the_hash(plan, change):
    assert fingerprint(plan(change).terms) != fingerprint(plan().terms)


def test_how_the_work_is_done_is_not_in_the_hash(plan):
    same = ["checkpoint_every=1", "max_seconds=60", "backend.token_budget=64", "experiment.preflight=false"]
    assert plan([*same, "evaluation.every=1", "budget.amount=24"]).terms == plan().terms


def test_the_points_of_a_curve_are_in_the_hash_of_a_plan_that_is_about_its_area(plan):
    first, second = (plan({"experiment.metric": "area", "evaluation.every": every}).terms for every in (1, 2))
    assert first != second


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (["arms.kernel.rollouts=4"], [3, 6]),
        (["arms.kernel.rollouts=4", "budget.amount=8"], [1, 2]),
        (["arms.kernel.rollouts=4", "arms.groups.rollouts=4"], [3, 3]),
        (["arms.kernel.rollouts=4", "arms.kernel.steps=2", "arms.groups.steps=1"], [1, 2]),
    ],
)
def test_steps_follow_from_equal_rollouts(plan, overrides, steps):
    assert [setups[0].recipe.steps for setups in plan(overrides).setups.values()] == steps


def test_arms_share_their_data_unless_they_change_it(plan):
    made = plan({"arms.asked.task.instruction": "Think.", "experiment.seeds": [3, 1]})
    groups, kernel, asked = made.setups.values()
    assert groups[0].task is kernel[1].task is not asked[0].task
    assert [setup.recipe.seed for setup in asked] == [3, 1]
