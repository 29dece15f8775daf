"""Every release must open and resume the stored run. If one of these fails, mend the code and not the files."""

import shutil
from pathlib import Path

import pytest

import solorl
from tests import runs
from tests.training.folders import files, read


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


def test_the_stored_run_can_be_reported_as_it_is(stored):
    solorl.report(stored / "run")
    assert "reward" in (stored / "run/report.html").read_text().lower()
