"""A learner that takes over another's model gives the bits of one that loads it."""

import pytest

from solorl.backends.local import learner
from solorl.recipes.loading import load_recipe
from tests import runs
from tests.training.folders import train


@pytest.mark.parametrize(
    ("first", "second", "loads"),
    [
        ({"loss__kl_penalty": 0.1}, {"seed": 5, "optimizer__lr": 0.1}, 1),
        ({"backend__path": "batched"}, {"backend__path": "batched", "seed": 5}, 1),
        ({"backend__native_kernels": False}, {"backend__native_kernels": False}, 1),
        ({}, {"model__lora_rank": 2}, 2),
        ({"model__lora_rank": 0}, {"model__lora_rank": 0}, 2),
    ],
)
def test_the_next_run_owes_nothing_to_the_last(first, second, loads, tiny_model, tmp_path, monkeypatch):
    first, second = (runs.recipe(tiny_model, **overrides) for overrides in (first, second))
    train(second, tmp_path / "alone")
    loaded, load = [], learner.load_policy
    monkeypatch.setattr(learner, "load_policy", lambda *given: loaded.append(given) or load(*given))
    with load_recipe(first).backend.held():
        train(first, tmp_path / "first")
        train(second, tmp_path / "second")
    assert len(loaded) == loads
    assert runs.outcome(tmp_path / "second") == runs.outcome(tmp_path / "alone")
