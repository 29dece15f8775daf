"""The diagnosis at the top of a report."""

from pathlib import Path

import numpy as np
import pytest

import solorl
from solorl.reporting.reading import RunFiles, Study
from solorl.reporting.troubles import troubles
from tests import runs
from tests.reporting.pages import Page

RISING = np.linspace(0.2, 0.7, 24)


def kinds(seed=0, reward=RISING, after=0.7, rewards=("math",), **metrics):
    noisy = reward + np.random.default_rng(seed).normal(0, 0.04, 24)
    columns = dict(step=range(24), reward_mean=noisy, correct_mean=noisy, reward_std=0.4, entropy=0.8)
    columns |= dict(updated_rollouts=8, truncated_share=0.1) | metrics
    recipe = {"task": {"rewards": list(rewards)}, "loss": {"mask_truncated": False}, "sampling": {"max_tokens": 9}}
    columns = {key: np.broadcast_to(value, 24).tolist() for key, value in columns.items()}
    summary = {"eval_items": 200, "measure": "accuracy"}
    run = RunFiles(Path(), "run", 0, {"recipe": recipe}, columns, {0: 0.3, 24: after}, summary)
    return list(troubles(Study("run", recipe, {"run": [run]})))


@pytest.mark.parametrize(
    ("kind", "run"),
    [
        ("collapse", dict(reward=np.r_[RISING[6:], np.zeros(6)], after=0.3)),
        ("collapse", dict(after=0.05)),
        ("collapse", dict(entropy=np.r_[1, 0.5, np.zeros(22)])),
        ("truncation", dict(truncated_share=0.7)),
        ("no signal", dict(reward=0.0, reward_std=0.0, after=0.3)),
        ("reward only", dict(after=0.29)),
    ],
)
def test_each_trouble_is_named_alone(kind, run):
    assert kinds(**run) == [kind]


def test_sound_runs_get_none():
    solved = dict(reward=RISING.clip(max=0.4) + 0.55, after=0.97, entropy=np.r_[1, np.zeros(23)])
    for run in ({}, solved, dict(reward=0.3, after=0.3), dict(truncated_share=1, rewards=["first_integer"])):
        assert not [seed for seed in range(20) if kinds(seed, **run)]


def test_a_report_opens_with_it_and_shows_what_the_run_chose(tiny_model, tmp_path):
    shown = [{"prompt": row["question"], "completion": row["answer"]} for row in runs.problems(4)]
    keys = dict(optimizer__lr="auto", evaluation__keep_best=True, task__validation_size=4, warm_start__data=shown)
    solorl.train(runs.recipe(tiny_model, **keys), tmp_path, rewards=lambda prompts: [0] * len(prompts), quiet=True)
    page = Page(tmp_path)
    assert page.sections()[:3] == ["diagnosis", "verdict", "warm-start"] and "In 3 of 3 steps no reply" in page.text
    assert all(text in page.text for text in ("After the warm start", "Best step on validation", "0.0003 at first"))
    assert page.lines("Loss on the demonstrations") and page.lines("Validation score against rollouts")
