"""All that answers the model in one episode: the task's tools, and an environment of either kind."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from solorl.errors import InputError
from solorl.records import Problem, derive_seed
from solorl.tasks.agents import tools, trl
from solorl.tasks.agents.agent import KEY, Agent
from solorl.tasks.agents.environment import Environment, Said, Step, checked_messages, checked_reward, checked_step
from solorl.tasks.agents.formats import Call
from solorl.tasks.agents.threads import Failed, Lane, side_by_side

logger = logging.getLogger(__name__)


class Down(Exception):
    """The environment failed, through no known fault of the model's."""


class Opening(NamedTuple):
    prompt: str | list[Said] | None
    """None is the problem's own."""
    schemas: list[dict[str, Any]]


class Answer(NamedTuple):
    """To one turn. It holds only JSON."""

    said: Said
    """The model's turn, with the calls that could be run."""
    messages: list[Said]
    reward: float | None = 0.0
    done: bool = False
    correct: float | None = None
    errors: int = 0
    """The calls that were malformed, raised or met their deadline."""


class Verdict(NamedTuple):
    """What is left to say at the end."""

    pays: bool
    """Whether the episode has a reward of the environment's."""
    reward: float | None = 0.0
    answered: bool = True


class World:
    """Its methods run within `side_by_side`, and may raise `Down`."""

    def __init__(self, agent: Agent, problem: Problem, seed: int) -> None:
        self.agent, self.problem, self.seed = agent, problem, seed
        self.environment: Any = None
        self._lane, self._tools = Lane(seed, agent.settings.tool_seconds), agent.tools
        self._called = self._paid = False

    def open(self) -> Opening:
        prompt: str | list[Said] | None = None
        if make := self.agent.maker(self.problem):
            self.environment = made = self._ask("__init__", make)
            self.agent.check(type(made))
            problem, numbered = copy.deepcopy(self.problem), self.agent.numbered
            if isinstance(made, Environment):
                given = self._ask("reset", partial(made.reset, problem, self.seed))
                prompt = checked_messages(given or None, self._name("reset"))
                own = self._ask("tools", lambda: made.tools() if callable(made.tools) else made.tools)
            else:
                given = self._ask("reset", partial(made.reset, **trl.row_for(made.reset, problem, numbered)))
                prompt = trl.opening(self.problem, given, numbered, self._name("reset"))
                own = [getattr(made, name) for name in trl.tool_names(type(made))]
            self._tools = tools.by_name([*self._tools.values(), *own], KEY)
        return Opening(prompt, [tool.schema for tool in self._tools.values()])

    def answer(self, content: str, calls: Sequence[Call]) -> Answer:
        """Calls run in their order. `step` gets a turn that has none, or those that have no function."""
        checked = [self._checked(call) for call in calls]
        said: Said = {"role": "assistant", "content": content}
        if sound := [call for call in checked if not call.fault]:
            said["tool_calls"] = [call.to_json() for call in sound]
        passed_on = [call for call in sound if self._tools[call.name].function is None]
        steps, errors = list[Step](), 0
        for call in checked:
            if call not in passed_on and not (steps and steps[-1].done):
                step, failed = self._run(call)
                steps.append(step)
                errors += failed
        if (passed_on or not calls) and not (steps and steps[-1].done):
            steps.append(self._step(said | {"tool_calls": [c.to_json() for c in passed_on]} if passed_on else said))
        rewards = [step.reward for step in steps]
        return Answer(
            said,
            [message for step in steps for message in step.messages],
            None if None in rewards else sum(filter(None, rewards), 0.0),
            steps[-1].done,
            next((step.correct for step in reversed(steps) if step.correct is not None), None),
            errors,
        )

    def verdict(self) -> Verdict:
        if self.environment is None or isinstance(self.environment, Environment):
            return Verdict(self._paid or self.environment is not None)
        if not hasattr(self.environment, "get_reward"):
            return Verdict(self._paid, 0.0, self._called)
        reward = checked_reward(self._ask("get_reward", self.environment.get_reward), self._name("get_reward"))
        return Verdict(True, reward, self._called)

    def close(self) -> None:
        try:
            if isinstance(self.environment, Environment) or trl.closes(type(self.environment)):
                self._lane.call(self.environment.close)
        except Failed as failure:
            # Without the error's text, which may quote a key.
            logger.warning("%s failed with %s.", self._name("close"), type(failure.error).__name__)
        finally:
            self._lane.close()

    def _checked(self, call: Call) -> Call:
        if call.fault:
            return call
        if call.name not in self._tools:
            return call._replace(fault=f"there is no tool {call.name!r:.60}. The tools are: {', '.join(self._tools)}")
        return self._tools[call.name].checked(call)

    def _run(self, call: Call) -> tuple[Step, bool]:
        step = Step()
        text: str | Step | None = call.fault
        if not (failed := bool(call.fault)):
            function, self._called = self._tools[call.name].function, True
            assert function
            try:
                result = self._lane.call(partial(function, **copy.deepcopy(call.arguments)))
                text = result if isinstance(result, str | Step) else self._lane.call(partial(str, result))
            except Failed as failure:
                if type(failure.error).__name__ == "SandboxError":
                    raise Down(f"the tool {call.name}: {failure}") from failure.error
                failed, text = True, str(failure.error) or str(failure)
        if isinstance(text, Step):
            step, self._paid = checked_step(text, f"The tool {call.name}"), True
            text = "\n".join(message["content"] for message in step.messages)
        content = _shortened(str({"error": text}) if failed else str(text), self.agent.settings.max_result_chars)
        message = {"role": "tool", "name": call.name[:100], "content": content}
        return Step([message], step.reward, step.done, step.correct), failed

    def _step(self, said: Said) -> Step:
        if not isinstance(self.environment, Environment):
            return Step(done=True)
        return checked_step(self._ask("step", partial(self.environment.step, copy.deepcopy(said))), self._name("step"))

    def _ask(self, method: str, function: Callable[[], Any]) -> Any:
        try:
            return self._lane.call(function)
        except Failed as failure:
            if isinstance(failure.error, InputError):
                raise failure.error from None
            raise Down(f"{self._name(method)}: {failure}") from failure.error

    def _name(self, method: str) -> str:
        return f"{'the environment' if self.environment is None else type(self.environment).__name__}.{method}"


def first_opening(agent: Agent, problem: Problem) -> Opening:
    """For showing a prompt. It may raise `Down`."""
    world = World(agent, problem, environment_seed(problem))
    try:
        return side_by_side([world.open], 1)[0]
    finally:
        side_by_side([world.close], 1)


def environment_seed(problem: Problem, *training: int) -> int:
    """Of 31 bits, which every library takes. Those of evaluation are even, and the same in every run and step."""
    return derive_seed("environment", problem.id, *training) % 2**30 * 2 + bool(training)


def _shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: (limit + 1) // 2]}\n[{len(text) - limit:,} characters left out]\n{text[len(text) - limit // 2 :]}"
