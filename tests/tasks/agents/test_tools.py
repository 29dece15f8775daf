"""Plain functions as tools."""

import asyncio
import functools
import threading
import time
from typing import Literal

import pytest

import solorl
from solorl.errors import InputError
from tests.tasks.agents.worlds import END, add, call, echo

BAD_CALLS = {
    '<tool_call>{"name": "count", "arguments": {"a": 1,</tool_call>': "cannot be read",
    '<tool_call>{"name": "count", "arguments": {"a": 1}}': "not closed",
    "<tool_call>[1]</tool_call>": 'needs a "name"',
    '<tool_call>{"name": "count", "arguments": {"a": NaN}}</tool_call>': "cannot be read",
    '<tool_call>{"name": "count", "arguments": "{\\"a\\": 1}"}</tool_call>': "must be an object",
    '<tool_call>{"name": "count", "arguments": [1]}</tool_call>': "must be an object",
    '<tool_call>{"name": "count", "arguments": null}</tool_call>': "must be an object",
    call("other", a=1): "The tools are: count",
    call("count"): "needs the argument",
    call("count", a=1, z=2): "has no argument",
    call("count", a="one"): "of type integer",
    call("count", a=True): "of type integer",
    call("count", a=1) * 65: "at most 64 calls",
}


def test_a_malformed_call_goes_back_as_text_and_runs_nothing(scripted):
    ran = []

    def count(a: int) -> None:
        """Count."""
        ran.append(a)

    rollouts = scripted(tools=[count]).play(*([text + END, END] for text in BAD_CALLS))
    for rollout, words in zip(rollouts, BAD_CALLS.values(), strict=True):
        assert words in rollout.messages[1]["content"]
        assert (rollout.turns, rollout.tool_errors, rollout.ended) == (2, 1, "done")
    assert not ran


@pytest.mark.parametrize("error", [ValueError("no such page"), SystemExit("no such page")])
def test_an_exception_goes_back_as_text(scripted, error):
    def fails() -> None:
        """Fail."""
        raise error

    (rollout,) = scripted(tools=[fails]).play([call("fails") + END, END])
    assert (rollout.messages[1]["content"], rollout.tool_errors) == ("{'error': 'no such page'}", 1)
    assert rollout.score.reward is not None


def test_a_secret_in_a_result_reaches_neither_the_model_nor_the_journal(scripted, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "abcd-efgh-1234")

    def fetch() -> str:
        """Fetch."""
        raise PermissionError("bad key abcd-efgh-1234")

    model = scripted(tools=[fetch])
    (rollout,) = model.play([call("fetch") + END, END])
    assert "bad key" in model.pieces(rollout)[1] and "abcd" not in str([rollout, model.pieces(rollout)])


def test_arguments_arrive_as_their_hints_say(scripted):
    def show(n: int, text: str, many: list[int], side: Literal["l", "r"] = "l", maybe: float | None = 1) -> str:
        """Show."""
        return repr((n, text, many, side, maybe))

    values = {"n": "2", "text": "007", "many": "[1]", "maybe": "None"}
    elements = "".join(f"<parameter={key}>\n{value}\n</parameter>" for key, value in values.items())
    (xml,) = scripted("qwen3.5", tools=[show]).play(
        [f"</think><tool_call><function=show>{elements}</function></tool_call>"]
    )
    assert xml.messages[1]["content"] == "(2, '007', [1], 'l', None)"
    turn = call("show", n=2.0, text=7, many=[1]) + call("show", n=1, text="", many=[], side="up") + END
    (typed,) = scripted(tools=[show]).play([turn, END])
    assert typed.messages[1]["content"] == "(2, '7', [1], 'l', 1)" and "one of" in typed.messages[2]["content"]


def test_a_partial_offers_only_the_arguments_that_are_left(scripted):
    model = scripted(tools=[functools.partial(add, b=10)])
    (rollout,) = model.play([call("add", a=1) + END, END])
    assert rollout.messages[1]["content"] == "11" and "The second" not in model.tokenizer.decode(rollout.prompt_ids)


def test_endless_calls_stop_at_the_turn_limit_and_a_call_is_no_answer(scripted):
    model = scripted(tools=[add], max_turns=3)
    (rollout,) = model.play([call("add", a=1, b=int(model.task.train[0].reference)) + END])
    assert (rollout.ended, rollout.turns, len(model.requests), rollout.score.correct) == ("turns", 3, 3, 0)
    assert rollout.action_mask[-1] == 1


def test_nothing_is_sampled_or_run_after_a_tool_ends_the_task(scripted):
    def submit(answer: int) -> solorl.Step:
        """Hand in."""
        return solorl.Step(reward=float(answer), done=True)

    model = scripted(tools=[submit], rewards=[], eval_reward="exact")
    (rollout,) = model.play([call("submit", answer=2) + call("submit", answer=5) + END])
    assert (rollout.ended, rollout.reward, len(model.requests)) == ("done", 2, 1)


def test_an_answer_counts_only_if_the_model_says_it_last(scripted):
    model = scripted(tools=[echo])
    boxed = f"\\boxed{{{model.task.train[0].reference}}}"
    asks = call("echo", text=boxed) + END
    silent, saying = model.play([boxed + asks, f"Done.{END}"], [asks, boxed + END])
    assert (silent.score.correct, saying.score.correct) == (0, 1)


@pytest.mark.parametrize("awaited", [False, True])
def test_slow_tools_run_side_by_side_and_answer_in_order(scripted, awaited):
    arrived = set()

    def meet(n: int) -> int:
        """Returns only once all have come."""
        arrived.add(n)
        while len(arrived) < 12:
            time.sleep(0.01)
        return n

    async def gather(n: int) -> int:
        """The same."""
        arrived.add(n)
        while len(arrived) < 12:
            await asyncio.sleep(0.01)
        return n

    tool = gather if awaited else meet
    rollouts = scripted(tools=[tool]).play(*([call(tool.__name__, n=n) + END, END] for n in range(12)))
    assert [rollout.messages[1]["content"] for rollout in rollouts] == [*map(str, range(12))]


def test_a_tool_that_hangs_meets_its_deadline_and_the_others_finish(scripted):
    release, left = threading.Event(), threading.Event()

    def hang(how: str) -> str:
        """Hang."""
        if how == "wait":
            release.wait()
        try:
            while how == "loop":
                pass
        except BaseException:
            left.set()
            raise
        return "fine"

    async def sleep() -> None:
        """Hang."""
        await asyncio.sleep(1000)

    calls = [call("hang", how="wait"), call("hang", how="loop"), call("sleep"), call("hang", how="not")]
    rollouts = scripted(tools=[hang, sleep], tool_seconds=1).play(*([each + END, END] for each in calls))
    release.set()
    assert [r.messages[1]["content"] for r in rollouts] == ["{'error': 'no answer within 1 s'}"] * 3 + ["fine"]
    assert [r.tool_errors for r in rollouts] == [1, 1, 1, 0] and left.wait(10)


def test_the_python_tool_is_built_in(scripted):
    model = scripted(tools=["python"])
    (rollout,) = model.play([call("python", code="print(6 * 7)") + END, END])
    assert rollout.messages[1]["content"].strip() == "42" and "sandlock" in model.task.identity()["task.tools"][0]


def undocumented(a: int): ...


def untyped(a):
    """Has no hint."""


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ([undocumented], "undocumented has no docstring"),
        ([untyped], "type hint"),
        ([add, add], "two tools are named add"),
        (["calculator"], "file.py:function"),
        ([dict], "is not a function"),
    ],
)
def test_a_tool_that_cannot_be_offered_is_refused_at_the_start(scripted, tools, words):
    with pytest.raises(InputError, match=f"task.tools: .*{words}"):
        scripted(tools=tools)
