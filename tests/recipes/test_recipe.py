import json
import re
import tomllib

import pytest

import solorl
from solorl.recipes import built_in_recipes
from solorl.recipes.loading import arm_recipe, known_fields, load_recipe
from tests import runs
from tests.recipes.recipe_reference import HEADING, PAGE, reference

LEAST = {"model": {"name": "owner/model"}, "task": {"name": "largest"}}


def test_only_the_model_and_the_task_are_required():
    recipe = solorl.Recipe(**LEAST)
    assert (recipe.seed, recipe.steps, recipe.rollouts, recipe.group_size, recipe.checkpoint_every) == (
        0,
        40,
        64,
        1,
        10,
    )
    types = [table.type for table in (recipe.baseline, recipe.loss, recipe.optimizer, recipe.backend)]
    assert types == ["kernel", "importance_sampling", "adamw", "local"]
    assert load_recipe(recipe) == recipe


@pytest.mark.parametrize("name", built_in_recipes())
def test_a_built_in_recipe_and_its_arms_survive_their_record_in_a_manifest(name):
    recipe = load_recipe(name, ["model.name=owner/model", "task.train=/problems.jsonl"])
    for each in (recipe, *(arm_recipe(recipe, arm, 1) for arm in recipe.arms)):
        recorded = json.loads(json.dumps(each.to_json()))
        assert load_recipe(recorded).to_json() == recorded


def test_a_generated_task_gives_defaults_only_for_keys_that_are_not_set():
    task = load_recipe(LEAST, ["task.prefill="]).to_json()["task"]
    assert (task["system"], task["prefill"], task["rewards"]) == ("", "", ["first_integer"])


def test_python_objects_are_recorded_by_name():
    recorded = load_recipe(LEAST, {"task.train": runs.problems(3), "task.rewards": runs.low_ids}).to_json()["task"]
    assert (recorded["train"], recorded["rewards"]) == ("<3 rows>", ["<low_ids>"])


def test_the_reference_has_every_key_with_its_default_and_meaning():
    documented = PAGE.read_text("utf-8").partition(HEADING)[2]
    assert documented == reference(), "run: python -m tests.recipes.recipe_reference"
    assert all(f"| `{key.rpartition('.')[2]}` |" in documented for key in known_fields())


@pytest.mark.parametrize("page", ["recipes.md", "experiments.md"])
def test_the_examples_in_the_docs_are_valid_recipes(page):
    examples = re.findall(r"```toml\n(.*?)```", PAGE.with_name(page).read_text("utf-8"), re.DOTALL)
    assert examples
    for example in map(tomllib.loads, examples):
        recipe = load_recipe(LEAST, example)
        assert [arm_recipe(recipe, arm, 3).seed for arm in recipe.arms] == [3] * len(example.get("arms", ()))
