import shutil

import pytest

import solorl
from tests import runs
from tests.reporting.pages import HOSTILE


def hostile_recipe(model, **overrides):
    """Markup in all that a user or a model writes: questions, a column, the system prompt, and every completion."""
    rows = [
        row | {"question": row["question"] + HOSTILE * (n % 2), "topic": HOSTILE}
        for n, row in enumerate(runs.problems(40))
    ]
    task = {"train": rows, "eval_size": 12, "rewards": [runs.low_ids], "prefill": HOSTILE}
    return runs.recipe(model, task=task, evaluation={"every": 2, "by": ["topic"], "samples": 2}, **overrides)


@pytest.fixture(scope="session")
def finished_experiment(tiny_model, tmp_path_factory):
    """Two arms of two seeds. Do not change it."""
    arms = {"grpo": {"group_size": 4, "baseline.type": "group"}, "kernel": {"optimizer.lr": 0.1}}
    recipe = hostile_recipe(tiny_model, arms=arms, experiment__seeds=[0, 1], rollouts=8)
    return solorl.compare(recipe, tmp_path_factory.mktemp("experiment"), quiet=True)


@pytest.fixture
def experiment(finished_experiment, tmp_path):
    return shutil.copytree(finished_experiment.folder, tmp_path / "experiment")


@pytest.fixture
def run(experiment):
    return experiment / "kernel" / "seed-0"
