"""`sampling.stratified` in whole runs."""

from collections import defaultdict

import numpy as np
import pytest

import solorl
from solorl.store.journal import Journal
from tests import runs
from tests.training.folders import assert_a_kill_changes_nothing


def spread_of_first_tokens(folder):
    """The deviation, among groups, of a group's mean id."""
    groups = defaultdict(list)
    for rollout in Journal(folder).batch(1).rollouts:
        groups[rollout.group].append(rollout.sampled_ids[0])
    return np.std([np.mean(ids) for ids in groups.values()])


@pytest.mark.parametrize("size", [8, 128])
def test_groups_differ_less_by_chance(tiny_model, tmp_path, size):
    for stratified in (False, True):
        recipe = runs.recipe(tiny_model, steps=1, rollouts=16 * size, group_size=size, sampling__stratified=stratified)
        solorl.train(recipe, tmp_path / str(stratified), quiet=True)
    assert spread_of_first_tokens(tmp_path / "True") < 0.7 * spread_of_first_tokens(tmp_path / "False")


@pytest.mark.parametrize("call", [("sample", 3), ("update", 2)], ids=str)
def test_a_kill_changes_no_bit(recipe, out, script, tmp_path, call, monkeypatch):
    monkeypatch.setattr(solorl.Recipe, "own_sampler", True)
    stratified = recipe(steps=4, group_size=4, sampling__stratified=True)
    assert_a_kill_changes_nothing(script, call, stratified, out, tmp_path / "whole")


@pytest.mark.parametrize("keys", [{"backend__type": "tinker"}, {"sampler__type": "vllm"}], ids=str)
def test_a_server_that_cannot_do_it_is_refused_before_it_is_called(tiny_model, tmp_path, keys):
    address = {f"{key.split('__')[0]}__base_url": "http://127.0.0.1:9" for key in keys}
    with pytest.raises(solorl.InputError, match=r"sampling\.stratified.*Remove it"):
        solorl.train(runs.recipe(tiny_model, sampling__stratified=True, **keys, **address), tmp_path, quiet=True)
