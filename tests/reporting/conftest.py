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


def thirds(completion_ids, **_):
    return [ids[0] % 3 / 2 for ids in completion_ids]


@pytest.fixture(scope="session")
def three_arms(tiny_model, tmp_path_factory):
    """From files, with two reward terms. Do not change it."""
    folder = tmp_path_factory.mktemp("three")
    task = {"train": runs.write_problems(folder / "problems.jsonl", runs.problems(60)), "eval_size": 30}
    task |= {"rewards": [f"{__file__}:thirds", f"{runs.__file__}:starts_low"], "reward_weights": {"starts_low": 0}}
    task |= {"eval_reward": "starts_low", "system": "Be brief.", "prefill": "So:", "instruction": ""}
    arms = {"still": {}, "long": {"sampling.max_tokens": 30, "optimizer.lr": 0.1}, "fast": {"optimizer.lr": 0.3}}
    recipe = runs.recipe(tiny_model, task=task, arms=arms, experiment={"seeds": [0, 1], "preflight": False})
    return solorl.compare(recipe, folder / "out", quiet=True)


@pytest.fixture
def experiment(finished_experiment, tmp_path):
    return shutil.copytree(finished_experiment.folder, tmp_path / "experiment")


@pytest.fixture
def run(experiment):
    return experiment / "kernel" / "seed-0"
