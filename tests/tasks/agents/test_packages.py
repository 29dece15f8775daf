"""GEM, TextArena and reasoning-gym themselves, with those of their tasks that download nothing."""

import logging
import random
import sys

import pytest

from solorl.errors import InputError
from tests.tasks.agents.worlds import END

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "highest", "move"),
    [
        pytest.param(
            "gem:game:GuessTheNumber-v0-easy",
            10,
            "\\boxed{%d}",
            marks=pytest.mark.skipif(sys.version_info >= (3, 12), reason="gem-llm installs on Python 3.11 only"),
        ),
        ("textarena:GuessTheNumber-v0", 20, "%d"),
    ],
)
def test_a_game_follows_its_seed_and_only_a_win_is_right(scripted, name, highest, move):
    handlers, secret = list(logging.root.handlers), random.Random(7).randint(1, highest)
    model = scripted(environment=name, train=None, environment_options={"max_turns": 3})
    wrong = [move % n + END for n in range(secret - 4, highest + 1) if 0 < n != secret]
    won, lost = model.play([wrong[0], move % secret + END], wrong)
    assert (won.reward, won.score.correct, won.turns, won.ended) == (1, 1, 2, "done")
    assert (lost.score.correct, lost.ended) == (0, "done") and 0 < lost.reward < 1
    hint = won.messages[1]["content"]
    assert "higher" in hint and "You are" not in hint and "[" not in hint
    assert logging.root.handlers == handlers


def test_an_unknown_game_and_one_for_two_are_refused(scripted):
    with pytest.raises(InputError, match="The nearest are GuessTheNumber-v0"):
        scripted(environment="textarena:GuessTheNumbr-v0", train=None)
    with pytest.raises(InputError, match="no game for one player"):
        scripted(environment="textarena:TicTacToe-v0", train=None).task.introduction()


def test_a_gym_task_is_split_by_index_and_pays_only_a_whole_answer(scripted):
    model = scripted(name="reasoning_gym:leg_counting", train=None, train_size=20, eval_size=5)
    task, answer = model.task, model.task.train[0].reference
    assert (len(task.train), len(task.eval)) == (20, 5) and not {*task.train.keys} & {*task.eval.keys}
    replies = [f"So <answer> {answer} </answer>", f"\\boxed{{{answer}}}", f"<answer>{answer} or 1</answer>"]
    assert [rollout.reward for rollout in model.play(*([each + END] for each in replies))] == [1, 1, 0]


def test_a_scorer_that_evaluates_replies_does_so_in_the_sandbox(scripted, tmp_path):
    model = scripted(name="reasoning_gym:n_queens", train=None, train_size=2, eval_size=1)
    board = [row.split() for row in model.task.train[0].reference.splitlines()]
    replies = [
        model.task.train[0].reference,
        repr(board),
        f"open({str(tmp_path / 'touched')!r}, 'w')",
        "print(1.0) or exit(0)",
    ]
    assert [rollout.reward for rollout in model.play(*([each + END] for each in replies))] == [1, 0, 0, 0]
    assert not (tmp_path / "touched").exists()
