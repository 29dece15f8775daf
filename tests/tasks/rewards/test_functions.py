import asyncio
import functools
import itertools
import math

import numpy as np
import pytest

from solorl.errors import RewardError
from solorl.records import Problem, Reply, Score
from solorl.tasks.rewards import RewardOptions, Rewards

REPLIES = [
    Reply(Problem(f"p{n}", f"question {n}", str(n), {"level": n, "tags": ["a"]}), "x" * n, sampled_ids=(7,) * n)
    for n in range(3)
]


def scores(*functions, replies=REPLIES, **options):
    return Rewards(RewardOptions(rewards=list(functions), **options)).score(replies)


def totals(*functions, **options):
    return [score.reward for score in scores(*functions, **options)]


def length(completions, scale=1):
    return [scale * len(completion) for completion in completions]


def test_a_function_gets_what_trl_passes():
    seen = {}

    def spy(trainer_state, log_extra, log_metric, **arguments):
        log_extra("column", [1, 2])
        log_metric("metric", 1.0)
        seen.update(arguments)
        return [trainer_state.global_step / trainer_state.max_steps] * 2

    assert Rewards(RewardOptions(rewards=[spy])).score(REPLIES[1:], step=1, steps=4)[0].reward == 0.25
    assert seen == {
        "prompts": ["question 1", "question 2"],
        "completions": ["x", "xx"],
        "completion_ids": [[7], [7, 7]],
        "level": [1, 2],
        "tags": [["a"], ["a"]],
        **{name: ["1", "2"] for name in ("reference", "answer", "solution")},
    }


def test_a_chat_prompt_gives_messages_and_a_real_column_beats_the_reference():
    question = {"role": "user", "content": "hi"}
    reply = Reply(Problem("p", (question,), "4", {"solution": "2 + 2 = 4"}), "hello")

    def check(prompts, completions, solution, answer):
        expected = [[question]], [[{"role": "assistant", "content": "hello"}]], ["2 + 2 = 4"], ["4"]
        return [(prompts, completions, solution, answer) == expected]

    assert totals(check, replies=[reply]) == [1]


def test_a_function_cannot_edit_the_data():
    def edit(tags):
        tags[0].append("b")
        return [len(row) for row in tags]

    assert totals(edit) == totals(edit) == [2, 1, 1]


class Counter:
    def __init__(self):
        self.calls = 0

    def __call__(self, completions, **columns):
        self.calls += 1
        return length(completions)


async def slow_length(completions, **columns):
    await asyncio.sleep(0)
    return length(completions)


@pytest.mark.parametrize(
    "function",
    [
        Counter(),
        Counter().__call__,
        slow_length,
        functools.partial(slow_length, unused=1),
        functools.partial(length, scale=1.0),
        lambda completions: np.arange(3, dtype=np.float32),
        lambda completions: (np.False_, True, np.int64(2)),
        lambda completion_ids: map(len, completion_ids),
    ],
)
def test_any_callable_and_any_series_of_numbers_will_do(function):
    assert [repr(total) for total in totals(function)] == ["0.0", "1.0", "2.0"]


def test_async_functions_keep_one_loop_also_inside_a_notebook():
    loops = set()

    async def remember(completions):
        loops.add(asyncio.get_running_loop())
        return length(completions)

    async def cell():
        return totals(remember)

    assert asyncio.run(cell()) == totals(remember) == [0, 1, 2]
    assert len(loops) == 1


def test_none_leaves_a_reply_out_of_a_term():
    results = scores(lambda level: [None, None, 1], lambda level: [None, 3, 3], reward_weights={"lambda_2": 2})
    assert results[0] == Score(None, None, {"lambda": None, "lambda_2": None})
    assert [(score.reward, score.correct) for score in results[1:]] == [(6, 6), (7, 7)]


def test_nan_counts_as_none_and_is_told_once(caplog):
    scorer = Rewards(RewardOptions(rewards=[lambda level: np.where(np.array(level) == 1, 0.5, np.nan)]))
    assert [score.reward for score in scorer.score(REPLIES) + scorer.score(REPLIES)] == [None, 0.5, None] * 2
    assert caplog.text.count("lambda returned NaN for problem p0") == len(caplog.records) == 1


def test_correctness_comes_from_a_builtin_or_else_the_chosen_function():
    assert [score.correct for score in scores(length, "exact")] == [0, 0, 0]
    assert [score.correct for score in scores(length, lambda level: [5] * 3, eval_reward="length")] == [0, 1, 2]
    alone = Rewards(RewardOptions(rewards=[length]))
    assert (alone.needs_reference, alone.columns, alone.ideal_reply(REPLIES[0].problem)) == (False, None, None)


async def broken(level):
    return [1 / (n - 2) for n in level]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda level: [1 / (n - 1) for n in level], "lambda raised ZeroDivisionError on problem p1: division by zero"),
        (broken, "broken raised ZeroDivisionError on problem p2"),
        (lambda level: [1 / (len(level) - 3)], "on 3 completions, starting with problem p0"),
        (lambda level: [0, 3e200, 0], r"lambda returned 3e\+200 for problem p1. Return a number from -1e\+30"),
        (lambda level: [0, 0, 10**5000], "returned a number of 16,610 bits for problem p2"),
        (lambda level: itertools.repeat(1.0), "returned too many values for 3 completions"),
        (lambda level: range(10**18), "returned too many values"),
        (lambda level: [0, 0, -math.inf], "returned -inf for problem p2"),
        (lambda level: [0, "1", 0], "returned '1' for problem p1"),
        (lambda level: [0, [1], 0], r"returned \[1\] for problem p1"),
        (lambda level: [0, 1], "returned 2 values for 3 completions, starting with problem p0"),
        (lambda level: None, "returned None for 3 completions"),
        (lambda level: "abc", "returned 'abc' for 3 completions"),
        (lambda levels: levels, "takes 'levels', which problem p0 does not have. .* level, tags"),
    ],
)
def test_a_failure_names_the_function_and_the_problem(function, message):
    with pytest.raises(RewardError, match=message):
        scores(function)


def test_identity_follows_a_files_code_and_not_its_place(tmp_path):
    identities = []
    for folder, value in [("a", 1), ("b", 1), ("c", 2)]:
        (tmp_path / folder).mkdir()
        file = tmp_path / folder / "mine.py"
        file.write_text(f"def constant(completions, **columns):\n    return [{value}] * len(completions)\n")
        scorer = Rewards(RewardOptions(rewards=[f"{file}:constant"]))
        assert scorer.score(REPLIES)[0].terms == {"constant": value}
        identities.append(scorer.identity())
    assert identities[0] == identities[1] != identities[2]


def test_identity_does_not_drift_as_a_function_counts_its_calls():
    scorer = Rewards(RewardOptions(rewards=[Counter()]))
    before = scorer.identity()
    scorer.score(REPLIES)
    assert scorer.identity() == before
