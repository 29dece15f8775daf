"""New defaults fill only a choice that a new run's recipe leaves wholly open."""

import pytest

import solorl
from solorl.recipes.defaults import choices, with_defaults
from solorl.recipes.loading import load_recipe
from solorl.store.journal import Journal
from tests import runs

OPEN = {"model.name": "owner/model", "task.name": "largest"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (32, 8, "group", "auto")),
        ({"optimizer.lr": 1e-4}, (32, 8, "group", 1e-4)),
        ({"optimizer.type": "muon"}, (32, 8, "group", 4e-5)),
        ({"rollouts": 30}, (30, 6, "group", "auto")),
        ({"rollouts": 8}, (8, 4, "group", "auto")),
        ({"rollouts": 17}, (17, 1, "kernel", "auto")),
        ({"group_size": 4}, (64, 4, "kernel", "auto")),
        ({"group_size": 1}, (64, 1, "kernel", "auto")),
        ({"baseline.type": "batch_mean"}, (64, 1, "batch_mean", "auto")),
        ({"baseline.bandwidth": 2}, (64, 1, "kernel", "auto")),
        ({"teacher.name": "owner/larger"}, (64, 1, "kernel", "auto")),
        ({"defaults": 1}, (64, 1, "kernel", 4e-5)),
    ],
)
def test_what_is_chosen(keys, expected):
    recipe = with_defaults(load_recipe(OPEN, keys))
    assert (recipe.rollouts, recipe.group_size, recipe.baseline.type, recipe.optimizer.lr) == expected


@pytest.mark.parametrize(("keys", "norm"), [({}, 1), ({"optimizer.max_gradient_norm": 0}, 0), ({"optimizer.lr": 1}, 0)])
def test_the_gradient_is_clipped_only_where_the_rate_is_open_too(keys, norm):
    assert with_defaults(load_recipe(OPEN, keys)).optimizer.max_gradient_norm == norm


@pytest.mark.parametrize("keys", [{}, {"rollouts": 64}, {"backend.type": "ray"}, {"sampling.max_tokens": 9}], ids=str)
def test_the_pace_is_chosen_where_all_of_it_is_open(keys):
    recipe = with_defaults(load_recipe(OPEN, keys))
    assert (recipe.sampling.target_entropy, recipe.optimizer.betas) == (0.3, (0.3, 0.95))
    assert "target_entropy" in choices(load_recipe(OPEN, keys))


@pytest.mark.parametrize(
    "keys",
    [
        {"defaults": 2},
        {"group_size": 8},
        {"rollouts": 17},
        {"optimizer.lr": "auto"},
        {"optimizer.betas": [0.9, 0.95]},
        {"sampling.temperature": 1},
        {"sampling.target_entropy": None},
        {"warm_start.data": "shown.jsonl"},
        {"backend.type": "tinker"},
        {"sampler.type": "vllm", "sampler.base_url": "http://127.0.0.1:9"},
    ],
    ids=str,
)
def test_the_pace_is_left_alone_anywhere_else(keys):
    recipe = with_defaults(load_recipe(OPEN, keys))
    assert (recipe.sampling.target_entropy, recipe.optimizer.betas) == (None, (0.9, 0.95))
    assert (recipe.optimizer.evidence, recipe.sampling.min_temperature, recipe.sampling.stratified) == (
        None,
        None,
        False,
    )


@pytest.mark.parametrize(
    ("keys", "evidence"),
    [
        ({}, 6),
        ({"defaults": 4}, 10),
        ({"defaults": 3}, None),
        ({"optimizer.evidence": None}, None),
        ({"optimizer.evidence": 4}, 4),
    ],
    ids=str,
)
def test_the_rate_follows_the_evidence_from_the_fourth_edition(keys, evidence):
    optimizer = with_defaults(load_recipe(OPEN, keys)).optimizer
    assert (optimizer.evidence, optimizer.betas) == (evidence, (0.3, 0.95))
    assert choices(load_recipe(OPEN, keys)).count("optimizer.evidence") == (evidence in (6, 10))


@pytest.mark.parametrize(
    ("keys", "stratified", "lowest"),
    [
        ({}, True, 0.6),
        ({"defaults": 4}, False, None),
        ({"sampling.stratified": False}, False, 0.6),
        ({"sampling.min_temperature": 0.2}, True, 0.2),
    ],
    ids=str,
)
def test_groups_are_stratified_and_kept_warm_from_the_fifth_edition(keys, stratified, lowest):
    sampling = with_defaults(load_recipe(OPEN, keys)).sampling
    assert (sampling.stratified, sampling.min_temperature, sampling.target_entropy) == (stratified, lowest, 0.3)
    assert ("sampling.stratified = true" in choices(load_recipe(OPEN, keys))) == stratified


@pytest.mark.parametrize(
    ("keys", "target"), [({}, 1), ({"defaults": 4}, None), ({"optimizer.lr": "auto"}, None)], ids=str
)
def test_the_rate_aims_at_a_replys_divergence_from_the_fifth_edition(keys, target):
    assert with_defaults(load_recipe(OPEN, keys)).optimizer.target_kl == target


def test_every_number_of_rollouts_still_runs():
    for rollouts in range(1, 300):
        recipe = with_defaults(load_recipe(OPEN, {"rollouts": rollouts}))
        assert recipe.rollouts == rollouts and rollouts % recipe.group_size == 0


def test_only_what_was_chosen_is_announced():
    assert "mean_scaling" in choices(load_recipe(OPEN)) and "auto" in choices(load_recipe(OPEN))
    assert "auto" not in choices(load_recipe(OPEN, {"optimizer.lr": 1e-4}))
    assert choices(load_recipe(OPEN, {"optimizer.lr": 1e-4, "group_size": 1})) is None


@pytest.fixture
def recipe(tiny_model):
    return {key: value for key, value in runs.recipe(tiny_model).items() if key not in ("group_size", "optimizer")}


def test_the_defaults_say_what_they_are_and_teach_a_tiny_model(recipe, tmp_path, capsys):
    rewards = [row["reward_mean"] for row in solorl.train(recipe, tmp_path, {"steps": 30, "rollouts": 32}).metrics]
    assert "Chosen by default: 4 prompts a step with 8 rollouts each" in capsys.readouterr().err
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.1


def test_a_stored_run_goes_on_with_the_defaults_that_it_began_with(recipe, tmp_path):
    solorl.train(recipe, tmp_path, {"defaults": 1, "steps": 1}, quiet=True)
    metrics = solorl.train(recipe, tmp_path, {"steps": 2}, quiet=True).metrics
    assert [(row["prompts"], row["lr"]) for row in metrics] == [(8, 4e-5)] * 2


def test_a_run_of_the_second_edition_keeps_its_temperature(recipe, tmp_path):
    solorl.train(recipe, tmp_path, {"defaults": 2, "steps": 1}, quiet=True)
    solorl.train(recipe, tmp_path, {"steps": 2}, quiet=True)
    assert [Journal(tmp_path).batch(step).temperature for step in (1, 2)] == [1, 1]
