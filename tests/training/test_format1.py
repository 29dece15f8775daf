"""Every release must open and resume the stored run. If one of these fails, mend the code and not the files."""

import json
import shutil
from pathlib import Path

import pytest

import solorl
from solorl.recipes.loading import load_recipe
from solorl.store.journal import Journal
from tests import runs
from tests.reporting.pages import Page
from tests.training.folders import files, read, results, train
from tests.training.test_every_write import lay_out, shape, states_of


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "stored")


def test_the_stored_run_resumes_from_its_checkpoint_and_its_journal(stored):
    run = stored / "run"
    kept = {name: data for name, data in files(run / "journal").items() if not name.endswith(".sampling")}
    metrics = runs.rows(run / "metrics.jsonl")
    result = solorl.train(stored / "recipe.toml", run, quiet=True)

    assert [result.summary[key] for key in ("steps", "rollouts", "lost_rollouts")] == [5, 20, 0]
    assert "000004.prepare" in kept
    assert kept.items() <= files(run / "journal").items()
    assert result.metrics[:3] == metrics
    (restore,) = read(run / "manifest.json")["restores"]
    assert (restore["checkpoint"], restore["replayed"]) == (2, 1)
    assert restore["largest_loss_gap"] < 1e-4
    # Step 4 was sampled from weights that only the stored optimizer state leads to again.
    assert result.metrics[3]["logprob_gap"] < 1e-3


def test_a_kill_at_any_write_of_the_first_resume_loses_nothing_and_rewrites_no_record(stored):
    run, recipe = stored / "run", load_recipe(stored / "recipe.toml", {"defaults": 1})
    old = {name: data for name, data in files(run).items() if name.endswith((".prepare", ".commit"))}
    states = {shape(state): state for state in states_of(train, recipe, run)}
    expected = results(run)
    assert {json.loads(state["manifest.json"])["format"] for state in states.values()} == {1, 2}
    for state in states.values():
        assert old.items() <= state.items()
        if "journal/000004.commit" in state:
            assert json.loads(state["manifest.json"])["format"] == 2
        lay_out(state, run)
        train(recipe, run)
        assert results(run) == expected


def test_the_stored_run_can_be_reported_as_it_is(stored):
    page, journal = Page(stored / "run"), Journal(stored / "run")
    rollouts = [rollout for step in (1, 2, 3) for rollout in journal.batch(step).rollouts]
    assert [row["text"] for row in page.data["rollouts"]] == [rollout.text for rollout in rollouts]
    assert [row["reward"] for row in page.data["rollouts"]] == pytest.approx([r.reward for r in rollouts], abs=1e-3)
    assert any(rollout.text for rollout in rollouts)
    assert "Identity 87be74fb885942af" in page.text
