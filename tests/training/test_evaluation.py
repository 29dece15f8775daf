import itertools
import math

import pytest

import solorl
from solorl import durable
from solorl.errors import InputError
from solorl.recipes.loading import load_recipe
from solorl.training.evaluation import Evaluator, pass_at
from solorl.training.setup import Setup
from tests import runs
from tests.training.folders import killed, train, untouched


def evaluate(recipe, folder, weights=None):
    return solorl.evaluate(recipe, folder, weights=weights, quiet=True)


def test_an_evaluation_keeps_its_rows_and_answers_only_what_is_left(recipe, out, script, tmp_path):
    large = recipe(task__eval=runs.problems(600), task__eval_size=600, sampling__max_tokens=1)
    whole = evaluate(large, tmp_path / "whole")
    script.reset()
    killed(script, ("evaluate", 3), large, out, evaluate)
    durable.write_bytes(out / "eval.jsonl", durable.encode_rows(runs.rows(out / "eval.jsonl")[:300]) + b'{"item')
    assert evaluate(large, out).summary == whole.summary
    assert script.calls["evaluate"] == 2
    assert (out / "eval.jsonl").read_bytes() == (tmp_path / "whole/eval.jsonl").read_bytes()


@pytest.mark.parametrize("key", ["evaluator_id", "checkpoint_id", "item_id"])
def test_a_row_of_another_evaluator_or_checkpoint_is_refused(key, recipe, finished, script):
    path = finished / "evaluations/000003.jsonl"
    first, second, *_ = runs.rows(path)
    durable.write_bytes(path, durable.encode_rows([first, second | {key: "other"}]))
    (finished / "summary.json").unlink()
    with pytest.raises(InputError, match=f"000003.jsonl, row 2: {key} is other"):
        train(recipe(), finished)


def test_an_evaluators_identity_follows_items_prompts_grader_and_decoding_alone(recipe):
    def identity(**changes):
        return Evaluator(Setup(load_recipe(recipe(**changes)))).id

    changes = dict(task__eval_size=5, task__system="Hi", task__rewards=[runs.starts_low], sampling__max_tokens=3)
    assert len({identity(), *(identity(**{key: value}) for key, value in changes.items())}) == 5
    assert identity(seed=1, steps=9, optimizer__lr=1.0, baseline__type="batch_mean") == identity()


def test_a_folder_evaluates_one_set_of_weights(recipe, finished, out):
    assert evaluate(recipe(), out, finished).accuracy == train(recipe(), finished)["accuracy"]
    before = untouched(out)[0]
    with pytest.raises(InputError, match="the weights was"):
        evaluate(recipe(), out)
    assert untouched(out)[0] == before


def test_a_damaged_evaluation_of_earlier_weights_is_named_before_training_goes_on(recipe, finished, script):
    path = finished / "evaluations/000000.jsonl"
    durable.write_bytes(path, durable.encode_rows(runs.rows(path)[:4]))
    with pytest.raises(durable.Damaged, match=r"000000\.jsonl has 4 of 6 rows"):
        train(recipe(steps=4), finished)
    assert not script.calls


@pytest.mark.parametrize("k", [1, 2, 4])
def test_pass_at_k_is_the_share_of_draws_with_a_right_answer(k):
    draws = [any(draw) for draw in itertools.combinations([1, 1, 0, 0, 0, 0], k)]
    assert math.isclose(pass_at(k, [{"samples": 6, "passes": 2}]), sum(draws) / len(draws))


def test_an_evaluation_warns_of_doubtful_rows(recipe, out, caplog):
    rows = [{"question": f"Which is {n} squared? (A) {n * n} (B) {n}", "answer": 0} for n in range(2, 12)]
    solorl.evaluate(recipe(task__train=rows, task__rewards=["choice"]), out, quiet=True)
    assert "if it is an option's index, write the letter" in caplog.text
