import shutil

import pytest

from solorl import durable
from solorl.errors import RunError
from tests.training.folders import flip_a_bit, killed, read, results, train, untouched

DAMAGE = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "emptied": lambda path: path.write_bytes(b""),
    "removed": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["000001.prepare", "000002.commit", "000003.commit"])
def test_damage_in_the_journal_is_named_and_never_skipped(name, damage, recipe, finished):
    DAMAGE[damage](finished / "journal" / name)
    before = untouched(finished)
    with pytest.raises(durable.Damaged, match=name):
        train(recipe(steps=4), finished)
    assert untouched(finished) == before


@pytest.mark.parametrize("kind", ["prepare", "commit"])
def test_a_record_under_the_name_of_another_step_is_named(kind, recipe, finished, script):
    shutil.copy(finished / f"journal/000001.{kind}", finished / f"journal/000002.{kind}")
    with pytest.raises(durable.Damaged, match=f"000002.{kind} holds step 1"):
        train(recipe(steps=4), finished)


def test_a_removed_journal_is_not_taken_for_a_new_run(recipe, finished):
    shutil.rmtree(finished / "journal")
    with pytest.raises(durable.Damaged, match=r"000001\.prepare is missing"):
        train(recipe(), finished)


@pytest.mark.parametrize(("damaged", "loaded"), [([3], 2), ([2, 3], None)])
def test_recovery_goes_back_to_the_newest_sound_checkpoint(damaged, loaded, recipe, finished, script, expected, caplog):
    for step in damaged:
        flip_a_bit(finished / f"checkpoints/{step:06d}/weights.safetensors")
    (finished / "summary.json").unlink()
    train(recipe(), finished)
    assert "000003 is damaged" in caplog.text
    assert read(finished / "manifest.json")["restores"][-1]["checkpoint"] == loaded
    assert results(finished) == expected


def test_a_replay_that_does_not_give_the_recorded_loss_stops_the_run(recipe, out, script):
    killed(script, ("update", 2), recipe(), out)
    record = durable.read_sealed(out / "journal/000001.commit")
    record["updates"][0]["loss"] += 1
    durable.write_sealed(out / "journal/000001.commit", record)
    with pytest.raises(RunError, match="Replaying step 1 gave the loss"):
        train(recipe(), out)


def test_nothing_in_a_run_folder_is_pickled(finished):
    kinds = {path.suffix or path.name for path in finished.rglob("*") if path.is_file()}
    text = {".json", ".jsonl", ".prepare", ".commit", "checksums", ".jinja", ".md", ".lock"}
    assert kinds - text == {".safetensors"}
