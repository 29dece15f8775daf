"""Warnings of wasted time: early where they are due, once, and not on healthy runs."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import solorl
from solorl.recipes.loading import load_recipe
from solorl.records import Score
from solorl.training.diagnosis import Conditions, Diagnosis, judge_evaluation
from solorl.training.setup import Setup
from tests import runs
from tests.rollouts import rollout
from tests.training import folders

MATH = Conditions(max_tokens=128, temperature=1.0, slight_reward=0.15)
DEMO = Conditions(max_tokens=5, temperature=1.0, needs_ending=False)


def greedy(right, items=100):
    return [1.0] * right + [0.0] * (items - right)


def batch(step, right, cut, group_size=1, format_term=0.1):
    """A step as a baseline from other prompts leaves it: no advantage is exactly zero."""
    rollouts = [
        replace(
            rollout(0, index // group_size, step, stop="length" if is_cut else "stop"),
            score=Score(is_right - format_term * is_cut, float(is_right)),
        )
        for index, (is_right, is_cut) in enumerate(zip(right, cut, strict=True))
    ]
    return SimpleNamespace(step=step, rollouts=rollouts, discarded=[], advantages=[[1e-3]] * len(rollouts))


def drawn(seed, accuracies, cut_share, size, group_size=1, format_term=0.1):
    """Steps of problems that differ in difficulty, at the given mean accuracies."""
    random = np.random.default_rng(seed)
    for step, accuracy in enumerate(accuracies, 1):
        chances = random.beta(3 * accuracy, 3 * (1 - accuracy), size // group_size).repeat(group_size)
        yield batch(step, random.random(size) < chances, random.random(size) < cut_share, group_size, format_term)


def first_findings(diagnosis, batches):
    found = {}
    for each in batches:
        diagnosis.observe(each)
        for kind, message in diagnosis.findings():
            found.setdefault(kind, (each.step, message))
    return found


@pytest.mark.parametrize("size", [1, 4, 32, 64])
def test_a_hot_sampler_on_word_problems_is_told_all_three_within_64_rollouts(size):
    places = np.arange(64).reshape(-1, size)
    batches = [batch(step, part % 25 == 24, part % 2 == 1) for step, part in enumerate(places, 1)]
    found = first_findings(Diagnosis(MATH, greedy(27)), batches)
    assert set(found) == {"cut off", "under greedy", "no advantage"}
    assert "(50%) were cut off at sampling.max_tokens = 128" in found["cut off"][1]
    assert "greedy 27% on 100 held-out items" in found["under greedy"][1]
    assert "Lower sampling.temperature from 1," in found["under greedy"][1]
    assert "to within 0.1, as for format alone" in found["no advantage"][1]


@pytest.mark.parametrize(("group_size", "steps"), [(1, 4), (8, 8)])
def test_chance_seldom_hides_a_wasted_run(group_size, steps):
    conditions = replace(MATH, within_groups=group_size > 1)
    found = [
        first_findings(Diagnosis(conditions, greedy(27)), drawn(seed, [0.04] * steps, 0.5, 32, group_size))
        for seed in range(50)
    ]
    for kind in ("cut off", "under greedy", "no advantage"):
        assert sum(kind in each for each in found) >= 40, kind


@pytest.mark.parametrize(
    ("conditions", "right", "accuracies", "cut_share", "size", "group_size", "format_term"),
    [
        (DEMO, 37, np.linspace(0.25, 0.92, 12), 1.0, 64, 1, 0),
        (DEMO, 37, np.linspace(0.25, 0.92, 12), 1.0, 64, 8, 0),
        (MATH, 27, np.linspace(0.2, 0.4, 16), 0.25, 32, 8, 0.1),
        (MATH, 50, [0.4] * 40, 0.1, 4, 4, 0.1),
        (MATH, 50, [0.4] * 40, 0.1, 2, 1, 0.1),
    ],
)
def test_healthy_runs_are_left_alone(conditions, right, accuracies, cut_share, size, group_size, format_term):
    conditions = replace(conditions, within_groups=group_size > 1)
    found = [
        first_findings(
            Diagnosis(conditions, greedy(right)), drawn(seed, accuracies, cut_share, size, group_size, format_term)
        )
        for seed in range(50)
    ]
    assert sum(map(bool, found)) <= 2, [each for each in found if each]


def test_problems_that_are_always_or_never_solved_call_for_more_variety():
    right = np.arange(64) // 8 % 2 == 0
    found = first_findings(Diagnosis(replace(MATH, within_groups=True)), [batch(1, right, [False] * 64, 8)])
    assert "raise sampling.temperature" in found["no advantage"][1]


def test_a_collapse_late_in_a_run_points_at_the_rate():
    found = first_findings(Diagnosis(MATH, greedy(50)), drawn(0, [0.5] * 10 + [1e-6] * 3, 0, 64))
    assert found["under greedy"][0] == found["no advantage"][0] == 12
    assert "lower optimizer.lr" in found["under greedy"][1]


def test_a_small_reward_of_ones_own_is_not_taken_for_a_format_term(tiny_model):
    def slight(**keys):
        return Conditions.of(Setup(load_recipe(runs.recipe(tiny_model, **keys)))).slight_reward

    assert slight() == 0
    assert 0.1 < slight(task__rewards=["math"]) < 0.5
    assert 1 < slight(task__rewards=["math"], task__reward_weights={"math": 10}) < 5


def test_a_resumed_diagnosis_finds_the_same_from_only_the_last_steps():
    batches = list(drawn(0, [0.001] * 20, 0.6, 32))
    whole, resumed, newest_first = Diagnosis(MATH, greedy(27)), Diagnosis(MATH, greedy(27)), reversed(batches)
    first_findings(whole, batches)
    resumed.recall(newest_first)
    assert list(resumed.findings()) == list(whole.findings()) != []
    assert len(list(newest_first)) == 16


def test_evidence_adds_up_across_a_resume_and_is_told_once(recipe, out, script, caplog):
    table = recipe(steps=12, rollouts=2, baseline__type="batch_mean", task__rewards=["math"])
    folders.killed(script, ("sample", 7), table, out)
    assert "every advantage is zero" not in caplog.text
    folders.train(table, out)
    assert caplog.text.count("every advantage is zero") == 1
    assert "step 10: every advantage is zero in 20 rollouts" in caplog.text


@pytest.mark.parametrize(("cut", "items", "warns"), [(4, 6, True), (1, 2, False), (90, 200, True), (60, 200, False)])
def test_an_evaluation_is_doubted_when_about_half_is_cut_off(cut, items, warns):
    rows = [{"truncated": index < cut} for index in range(items)]
    assert bool(list(judge_evaluation(rows, MATH))) == warns
    assert not list(judge_evaluation(rows, DEMO))


@pytest.mark.parametrize("command", [solorl.evaluate, solorl.train, solorl.compare])
def test_a_command_says_once_that_its_evaluation_is_cut_off(tiny_model, tmp_path, caplog, command):
    arms = {"arms": {"a": {}, "b": {}}, "experiment.preflight": False} if command is solorl.compare else {}
    command(runs.recipe(tiny_model, steps=1, sampling__max_tokens=1) | arms, tmp_path, quiet=True)
    assert caplog.text.count("6 of 6 replies (100%) in the evaluation were cut off at sampling.max_tokens = 1,") == 1
