"""`sampling.stop`, from the recipe to the reward, the journal and the evaluation."""

import re
import string

import pytest

import solorl
from solorl.errors import InputError
from solorl.recipes.loading import arm_recipe, load_recipe
from solorl.store.journal import Journal
from solorl.training.evaluation import Evaluator
from solorl.training.setup import Setup
from tests import runs
from tests.training.folders import killed, results, train

LEAST = {"model.name": "owner/model", "task.name": "largest"}
LETTERS = list(string.ascii_letters)


def ends_in_a_letter(completions, **_):
    return [float(text[-1:] in LETTERS) for text in completions]


def test_rewards_see_the_stop_string_and_the_reply_counts_as_finished(recipe, out):
    train(recipe(sampling__stop=LETTERS, task__rewards=[ends_in_a_letter], task__prefill="So: "), out)
    rollouts = [rollout for step in (1, 2, 3) for rollout in Journal(out).batch(step).rollouts]
    by_string = [r for r in rollouts if r.stop_reason == "stop" and r.sampled_ids[-1] != 2]
    assert by_string == [rollout for rollout in rollouts if rollout.reward]
    assert 0 < len(by_string) < len(rollouts)
    assert any(len(rollout.sampled_ids) > 1 for rollout in by_string)
    assert all(re.fullmatch("So: [^a-zA-Z]*([a-zA-Z]|su|sun|se|set|sunset)?", r.text) for r in rollouts)


def test_an_evaluation_stops_too_and_has_another_evaluator(recipe, finished, tmp_path, script):
    weights = dict(weights=finished, quiet=True)
    whole = runs.rows(finished / "eval.jsonl")
    stop = next(character for row in whole for character in row["completion"][:-1] if character != "\ufffd")
    solorl.evaluate(recipe(sampling__stop=stop), tmp_path / "cut", **weights)
    for row, full in zip(runs.rows(tmp_path / "cut/eval.jsonl"), whole, strict=True):
        assert row["completion"] == "".join(full["completion"].partition(stop)[:2])
        assert row["truncated"] == (full["truncated"] and stop not in full["completion"])
        assert row["evaluator_id"] != full["evaluator_id"]
    with pytest.raises(InputError, match="the evaluator was"):
        solorl.evaluate(recipe(), tmp_path / "cut", **weights)


def test_a_killed_run_replays_replies_that_stopped_on_strings(recipe, out, script, tmp_path):
    stopping = recipe(sampling__stop=LETTERS, checkpoint_every=10)
    killed(script, ("update", 3), stopping, out)
    train(stopping, out)
    train(stopping, tmp_path / "whole")
    assert results(out) == results(tmp_path / "whole")


def test_preflight_counts_a_stop_string_as_an_ending(recipe, script):
    checks = solorl.check(recipe(sampling__stop=LETTERS, loss__mask_truncated=True), quiet=True).checks
    assert next(check["value"] for check in checks if check["name"] == "truncated share") < 0.8


def test_the_order_of_the_strings_changes_no_hash(recipe):
    first, second = (Setup(load_recipe(recipe(sampling__stop=stop))) for stop in (["a", "b"], ["b", "a", "b"]))
    assert (first.identity, Evaluator(first).id) == (second.identity, Evaluator(second).id)


@pytest.mark.parametrize(
    ("text", "stop"),
    [
        *((text, [text]) for text in ("</answer>", "}", "]", ", so", "\n\n", "42", "true", "\\newline")),
        ('"\\n\\n"', ["\n\n"]),
        ('["Q:", "\\n"]', ["\n", "Q:"]),
        ("[]", []),
    ],
)
def test_an_override_is_one_whole_string_or_a_toml_list(text, stop):
    assert load_recipe(LEAST, [f"sampling.stop={text}"]).sampling.stop == stop
    assert arm_recipe(load_recipe(LEAST, [f"arms.a.sampling.stop={text}"]), "a", 0).sampling.stop == stop


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"sampling.stop": ""}, "an empty string"),
        ({"sampling.stop": ["a", ""]}, "an empty string"),
        ({"sampling.stop": [2]}, "give strings in quotes"),
        ({"sampling.stop": "x" * 257}, "at most 256 characters"),
        ({"sampling.stop": list(map(str, range(65)))}, "at most 64 strings"),
        ({"sampling.stop": "\boxed"}, "read as an escape"),
        ({"sampling.stop": "caf\ufffd"}, "broken character"),
        (["sampling.stop=\\n\\n"], "not a line break"),
        (["sampling.stop=[one,two]"], "Quote it whole"),
    ],
)
def test_a_stop_that_cannot_be_meant_is_refused(override, message):
    with pytest.raises(InputError, match=f"sampling.stop: .*{message}"):
        load_recipe(LEAST, override)
