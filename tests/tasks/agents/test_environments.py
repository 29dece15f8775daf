"""`solorl.Environment`, and the classes that people write for TRL."""

import random
import sqlite3
import threading
import time
from random import choice

import numpy as np
import pytest

import solorl
from solorl.algorithms.baselines import BASELINES
from solorl.algorithms.datums import compute_advantages, make_datums
from solorl.algorithms.losses import LossSettings
from solorl.errors import InputError, RewardError
from tests.tasks.agents.worlds import END, add, call, user


class Told(solorl.Environment):
    """Does as the model's turn says."""

    closed = 0
    release = threading.Event()

    def reset(self, problem, seed):
        if seed < 0 or seed == 13:
            raise ConnectionError("no server")
        return user("Say a number.")

    def step(self, message):
        said = message["content"]
        if said == "hang":
            self.release.wait()
        return solorl.Step(user("More."), None if said == "none" else float(said.rstrip("!")), said.endswith("!"))

    def close(self):
        Told.closed += 1


class Wordle:
    """As for TRL: no seed, no end, and the reward in the object."""

    def reset(self, **row):
        self.word, self.reward, self.row = choice(range(10**6)), 0.0, row
        self.guesses = sqlite3.connect(":memory:")
        self.guesses.execute("create table guesses (word)")
        return f" The word is {self.word}."

    def guess(self, word: int) -> int:
        """Make a guess.

        Args:
            word: The guess.
        """
        self.guesses.execute("insert into guesses values (?)", [word])
        self.reward = 1.0 if word == self.word else -1.0
        return self.guesses.execute("select count(*) from guesses").fetchone()[0]

    async def get_reward(self):
        return self.reward

    @property
    def broken(self):
        raise AssertionError("a property ran")

    def _hidden(self): ...


def test_the_rewards_of_the_turns_are_summed_and_reach_every_turn(scripted):
    rollouts = scripted(environment=Told).play([f"0.2{END}", f"0{END}", f"1!{END}"], [f"0!{END}"])
    assert [rollout.reward for rollout in rollouts] == [1.2, 0]
    advantages, _ = compute_advantages(BASELINES["batch_mean"]().build([]), rollouts)
    datum, _ = make_datums(rollouts, advantages, LossSettings())
    assert np.sign(datum.advantages).tolist() == list(datum.action_mask) and rollouts[0].turns == 3


def test_named_rewards_add_to_the_environments_and_see_the_episode(scripted):
    def turns(transcripts, environments, completion_ids, completions):
        assert isinstance(environments[0], Told) and (completions, len(completion_ids[0])) == (["2!"], 5)
        return [10.0 * len(each) for each in transcripts]

    (rollout,) = scripted(environment=Told, rewards=[turns]).play([f"1{END}", f"2!{END}"])
    assert (rollout.reward, dict(rollout.score.terms)) == (33, {"turns": 30, "environment": 3})


def test_a_failure_gives_no_reward_and_the_others_finish_and_all_are_closed(scripted, monkeypatch):
    monkeypatch.setattr(Told, "closed", 0)
    scripts = [[f"{each}{END}"] for each in ("1!", "hang", "words", "none", "1!")]
    rollouts = scripted(environment=Told, tool_seconds=1, max_turns=2).play(*scripts, seeds=[1, 1, 1, 1, 13])
    Told.release.set()
    assert [rollout.score.reward for rollout in rollouts] == [1, None, None, None, None]
    assert [rollout.ended for rollout in rollouts] == ["done", "error", "error", "turns", "error"]
    assert rollouts[1].score.error == "Told.step: no answer within 1 s"
    assert (Told.closed, rollouts[4].action_mask) == (5, (0,))


def test_an_outage_that_ends_in_time_costs_no_reward_and_no_sample(scripted):
    failures = [ConnectionError()] * 2

    class Late(Told):
        def step(self, message):
            if failures:
                raise failures.pop()
            return super().step(message)

    model = scripted(environment=Late, reward_retries=1)
    assert [rollout.reward for rollout in model.play([f"1!{END}"], [f"2!{END}"])] == [1, 2]
    assert len(model.requests) == 1


def test_a_group_shares_its_word_and_no_state(scripted):
    model = scripted(environment=Wordle)
    rollouts = model.play(*[[call("guess", word=1) + END, END]] * 9, seeds=[5] * 8 + [6])
    assert (
        len({rollout.prompt_ids for rollout in rollouts[:8]}) == 1 and rollouts[8].prompt_ids != rollouts[0].prompt_ids
    )
    assert {rollout.messages[1]["content"] for rollout in rollouts} == {"1"}


def test_global_generators_belong_to_the_episode_however_episodes_interleave(scripted):
    class Noisy(solorl.Environment):
        def reset(self, problem, seed):
            random.seed(seed), np.random.seed(seed)
            return user("Go.")

        def step(self, message):
            first = random.random()
            time.sleep(0.01 * int(message["content"]))
            return solorl.Step(user(repr((first, choice(range(999)), np.random.randint(999)))))

    before, function = (random.getstate(), np.random.get_state()[1].tolist()), random.random
    rollouts = scripted(environment=Noisy, max_turns=3).play(*([f"{n % 3}{END}"] for n in range(6)), seeds=range(6))
    for seed, rollout in enumerate(rollouts):
        plain, numpy = random.Random(seed), np.random.RandomState(seed)
        drawn = [repr((plain.random(), plain.choice(range(999)), numpy.randint(999))) for _ in range(2)]
        assert [message["content"] for message in rollout.messages[1::2]] == drawn
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before and random.random is function


@pytest.mark.parametrize("train", [None, [{"prompt": [{"role": "user", "content": q}], "level": 3} for q in "AB"]])
def test_the_task_from_reset_is_in_the_first_prompt_once(scripted, train):
    seen = []

    def look(environments, completions):
        seen.extend([environments[0].row, completions[0]])
        return [None]

    model = scripted(environment=Wordle, train=train, rewards=[look])
    word = random.Random(7).choice(range(10**6))
    (rollout,) = model.play([call("guess", word=word) + END, f"Won.{END}"])
    text, asked = model.tokenizer.decode(rollout.prompt_ids + rollout.sampled_ids), model.task.train[0].messages
    assert text.count("The word") == 1 and f"user\n{asked[0]['content'] if train else ''} The word is {word}." in text
    assert (rollout.reward, rollout.score.correct, "_hidden" in text, "get_reward" in text) == (1, 1, False, False)
    assert seen[0] == ({"prompt": asked, "level": 3} if train else {})
    assert [message["role"] for message in seen[1]] == ["assistant", "tool", "assistant"]


def test_giving_up_does_not_beat_trying_once_the_task_prices_it(scripted):
    scripts = [call("guess", word=-1) + END, END], [f"No idea.{END}"]
    assert [r.reward for r in scripted(environment=Wordle).play(*scripts)] == [-1, 0]
    assert [r.reward for r in scripted(environment=Wordle, no_answer_reward=-2).play(*scripts)] == [-1, -2]
    (stalling,) = scripted(environment=Told, no_answer_reward=-2, max_turns=2).play([f"0{END}"])
    assert stalling.reward == -2


def test_a_column_chooses_among_environments_that_take_options(scripted):
    class Fixed(solorl.Environment):
        def __init__(self, pay):
            self.pay = pay

        def step(self, message):
            return solorl.Step(reward=self.pay, done=True, correct=False)

    rows = [{"question": question, "environment": "fixed"} for question in "AB"]
    table = {"fixed": Fixed, "other": lambda pay: Told()}
    (rollout,) = scripted(environment=table, train=rows, environment_options={"pay": 4}).play([END])
    assert (rollout.reward, rollout.score.correct) == (4, 0)


def test_calls_of_an_environments_schemas_go_to_its_step(scripted):
    class Remote(solorl.Environment):
        tools = (add, {"name": "move", "parameters": {"properties": {"to": {"type": "integer"}}}})

        def step(self, message):
            calls = [each["function"] for each in message.get("tool_calls", ())]
            return solorl.Step([{"role": "tool", "content": str(calls)}], done=not calls)

    (rollout,) = scripted(environment=Remote).play([call("add", a=1, b=1) + call("move", to="3") + END, END])
    assert [m["content"] for m in rollout.messages[1:3]] == ["2", "[{'name': 'move', 'arguments': {'to': 3}}]"]


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (("text", 1.0, True), "Return solorl.Step"),
        (solorl.Step([{"role": "user", "content": 3}]), "for messages"),
        (solorl.Step(reward="1"), "gave the reward '1'"),
        (solorl.Step(reward=float("inf")), "gave the reward inf"),
    ],
)
def test_a_step_of_the_wrong_shape_is_named(scripted, returned, words):
    class Wrong(solorl.Environment):
        def step(self, message):
            return returned

    with pytest.raises(RewardError, match=f"Wrong.step .*{words}"):
        scripted(environment=Wrong).play([END])


class Unrelated:
    def reset(self, problem, seed): ...
    def step(self, message): ...


class Unpaid:
    def reset(self): ...


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ({"environment": Unrelated}, "extend that class"),
        ({"environment": Unpaid}, "Set task.rewards"),
        ({"environment": Exception()}, "has no `reset`"),
        ({"environment": Told, "environment_options": {"size": 1}}, "task.environment_options"),
        ({"environment": "Guess"}, "file.py:Name"),
        ({"environment": Told, "max_turns": 0}, "task.max_turns"),
        ({"environment": Told, "max_episode_tokens": 100}, "task.max_episode_tokens = 100"),
    ],
)
def test_an_environment_that_cannot_work_is_refused_at_the_start(scripted, task, words):
    with pytest.raises(InputError, match=words):
        scripted(**task)
