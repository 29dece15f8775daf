"""The real TensorBoard and Weights & Biases libraries; the latter offline."""

import json
import struct
import sys
from collections import defaultdict

import pytest

import solorl
from tests import runs

SECRET = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def wandb(tmp_path_factory, monkeypatch):
    module = pytest.importorskip("wandb")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    yield module
    module.teardown()


def train(model, folder, trackers, **overrides):
    return solorl.train(runs.recipe(model, trackers=trackers, evaluation__every=2, **overrides), folder, quiet=True)


def curves(run):
    """What a tracker must show: each point of the run's files, once."""
    rewards = [(row["step"], row["reward_mean"]) for row in runs.rows(run / "metrics.jsonl")]
    evaluations = {int(path.stem): runs.rows(path) for path in sorted(run.glob("evaluations/*.jsonl"))}
    accuracies = [(step, sum(row["value"] for row in rows) / len(rows)) for step, rows in evaluations.items()]
    return {"reward_mean": [*map(pytest.approx, rewards)], "eval/accuracy": [*map(pytest.approx, accuracies)]}


def board_of(run):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return reading.EventAccumulator(str(run / "tensorboard"))


def on_board(board):
    board.Reload()
    return {
        tag: [(point.step, point.value) for point in board.Scalars(tag)] for tag in ("reward_mean", "eval/accuracy")
    }


def test_validation_and_named_sets_have_curves_with_each_point_once(tiny_model, tmp_path):
    keys = dict(evaluation__keep_best=True, task__eval_sets={"few": runs.problems(2)})
    train(tiny_model, tmp_path, [], steps=2, **keys)
    summary = train(tiny_model, tmp_path, ["tensorboard"], steps=5, **keys).summary
    board = board_of(tmp_path).Reload()
    found = {str(point.step): point.value for point in board.Scalars("validation/accuracy")}
    assert found == pytest.approx(summary["validation"]["scores"])
    assert [point.step for point in board.Scalars("eval/few/accuracy")] == [0, 2, 4, 5]
    assert all(title in (tmp_path / "report.html").read_text() for title in ("On validation", "Evaluation set"))


def wandb_records(run):
    """An offline record is a LevelDB log: blocks of 32 KiB, of fragments that each have a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = run.glob("wandb/offline-run-*/*.wandb")
    data, place, whole = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if -place % 32768 < 7:
            place += -place % 32768
        _, size, kind = struct.unpack_from("<IHB", data, place)
        whole, place = whole + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def in_wandb(run):
    """The run's record, and its curves."""
    records, found = list(wandb_records(run)), defaultdict(list)
    for record in records:
        row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for key, axis in (("reward_mean", "_step"), ("eval/accuracy", "eval/step")):
            if key in row:
                found[key].append((row[axis], row[key]))
    return next(record.run for record in records if record.HasField("run")), found


def test_tensorboard_continues_the_same_curves_after_a_torn_write(tiny_model, tmp_path):
    open_board = board_of(tmp_path)
    train(tiny_model, tmp_path, ["tensorboard"])
    (events,) = (tmp_path / "tensorboard").iterdir()
    events.write_bytes(events.read_bytes()[:-300])
    assert [step for step, _ in on_board(open_board)["reward_mean"]] == [1, 2]
    train(tiny_model, tmp_path, ["tensorboard"], steps=5)
    assert on_board(board_of(tmp_path)) == on_board(open_board) == curves(tmp_path)


def test_a_tracker_that_joins_on_a_resume_is_given_the_earlier_steps(tiny_model, tmp_path):
    board = board_of(tmp_path)
    train(tiny_model, tmp_path, [], steps=2)
    train(tiny_model, tmp_path, ["tensorboard"], steps=4)
    assert on_board(board) == curves(tmp_path)


def test_wandb_continues_the_same_run_and_keeps_no_key(wandb, tiny_model, tmp_path):
    train(tiny_model, tmp_path, ["wandb"])
    first, _ = in_wandb(tmp_path)
    train(tiny_model, tmp_path, ["wandb"], steps=5)
    second, found = in_wandb(tmp_path)
    assert (second.run_id, second.project) == (first.run_id, "solorl")
    assert found == curves(tmp_path)
    assert {item.key: item.value_json for item in second.config.update}["optimizer.lr"] == "0.01"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.slow
def test_wandb_groups_the_seeds_of_an_arm(wandb, tiny_model, tmp_path):
    arms = {"slow": {"optimizer.lr": 1e-3}, "fast": {}}
    recipe = runs.recipe(tiny_model, trackers=["wandb"], arms=arms, experiment={"seeds": [0, 1], "preflight": False})
    solorl.compare(recipe, tmp_path / "rates", quiet=True)
    ids = set()
    for run in (tmp_path / "rates").glob("*/seed-*"):
        record, found = in_wandb(run)
        assert (record.run_group, found) == (f"rates/{run.parent.name}", curves(run))
        ids.add(record.run_id)
    assert len(ids) == 4


@pytest.mark.parametrize("method", ["__init__", "step", "evaluation", "close"])
def test_a_tracker_that_fails_changes_nothing_of_the_run(tiny_model, tmp_path, monkeypatch, capsys, method):
    module = pytest.importorskip("solorl.reporting.trackers.tensorboard")

    def fail(*arguments, **keywords):
        raise OSError(f"refused {SECRET}")

    monkeypatch.setattr(module.Tracker, method, fail)
    monkeypatch.setenv("SOME_API_KEY", SECRET)
    for name, trackers in (("tracked", ["tensorboard"]), ("plain", [])):
        train(tiny_model, tmp_path / name, trackers, steps=2)
    assert runs.outcome(tmp_path / "tracked") == runs.outcome(tmp_path / "plain")
    warnings = capsys.readouterr().err
    assert warnings.count("Training goes on without it") == 1 and SECRET not in warnings


@pytest.mark.parametrize("name", ["wandb", "tensorboard"])
def test_a_missing_extra_says_how_to_install_it_before_any_work(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(solorl.InputError, match=rf"pip install '\.\[{name}\]'"):
        train("no-model", tmp_path / "run", [name])
    assert not (tmp_path / "run").exists()
