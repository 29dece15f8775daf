"""A task's tools and environment, loaded and checked before any training."""

import copy
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from solorl import codehash, plugins
from solorl.errors import InputError
from solorl.records import Problem, fingerprint
from solorl.tasks.agents import games, tools, trl
from solorl.tasks.agents.environment import Environment
from solorl.tasks.files import ProblemSet
from solorl.tasks.generators import EVAL_SIZE, TRAIN_SIZE
from solorl.tasks.rewards import Rewards
from solorl.tasks.settings import TaskSettings
from solorl.tasks.task import Task

KEY, TERM = "task.environment", "environment"
_TURNS, _GAME_TURNS = 10, 100


class Agent:
    def __init__(self, settings: TaskSettings, rewards: Rewards, own: Task | None) -> None:
        self.settings = settings
        owns_problems = own is not None and type(own).problems is not Task.problems
        self.numbered = settings.train is None and settings.name is None and not owns_problems
        self.tools = tools.by_name(settings.tools, "task.tools")
        self.max_turns = settings.max_turns or (_GAME_TURNS if games.is_game(settings.environment) else _TURNS)
        self.graded_by_terms, self.judged_by_terms = bool(rewards.identity()), rewards.judged
        self.warned: set[str] = set()
        self.rewards_read_objects = "environments" in repr([*map(codehash.describe, rewards.own_code)])
        given, named = settings.environment, None
        if games.is_game(given):
            given, named = games.game(given)
        given = _loaded(given)
        self._makers: dict[str | None, Any] = {}
        if given is not None:
            pairs = given.items() if isinstance(given, Mapping) else [(None, given)]
            self._makers = {name: self._checked(_loaded(maker)) for name, maker in pairs}
        self.code = [*self._makers.values(), *(tool.function for tool in self.tools.values())]
        # Taken now, because counters that the code keeps would change it as the run goes.
        hashes = (f"{name or ''} {plugins.identity(maker)}".strip() for name, maker in self._makers.items())
        self.identity: dict[str, Any] = {
            "task.tools": [_tool_identity(tool) for tool in self.tools.values()],
            KEY: named or ", ".join(hashes) or None,
            "task.max_turns": self.max_turns,
        }
        options = json.dumps(settings.environment_options, default=plugins.identity, sort_keys=True)
        self.environment_identity = self.identity[KEY] and [self.identity[KEY], options]
        """What decides an item's problem and its score."""
        self.evaluator_identity = [self.identity, settings.max_episode_tokens, settings.max_result_chars]

    @property
    def has_environment(self) -> bool:
        return bool(self._makers)

    def maker(self, problem: Problem) -> Callable[[], Any] | None:
        if not self._makers:
            return None
        name = None if None in self._makers else str(problem.columns.get("environment"))
        if name not in self._makers:
            raise InputError(
                f"{KEY}: the column 'environment' of problem {problem.id} holds {name!r:.60}. "
                f"Give one of: {', '.join(map(str, self._makers))}."
            )
        maker, options = self._makers[name], self.settings.environment_options
        return lambda: maker(**copy.deepcopy(options)) if callable(maker) else copy.deepcopy(maker)

    def _checked(self, maker: Any) -> Any:
        if callable(maker):
            try:
                inspect.signature(maker).bind(**self.settings.environment_options)
            except TypeError as error:
                raise InputError(
                    f"{KEY}: {plugins.name_of(maker)} cannot be made: {error}. Its arguments are the keys of "
                    "task.environment_options."
                ) from None
        if isinstance(maker, type) or not callable(maker):
            self.check(maker if isinstance(maker, type) else type(maker))
        return maker

    def check(self, kind: type) -> None:
        """A factory's class is known only once it has made an object."""
        if issubclass(kind, Environment):
            return
        name, reset = kind.__name__, getattr(kind, "reset", None)
        if not callable(reset):
            raise InputError(f"{KEY}: {name} has no `reset`. Give a solorl.Environment, or a class written for TRL.")
        if hasattr(kind, "step") and [*inspect.signature(reset).parameters][1:] == ["problem", "seed"]:
            raise InputError(f"{KEY}: {name} has the methods of a solorl.Environment. Have it extend that class.")
        tools.by_name([*self.tools.values(), *(getattr(kind, each) for each in trl.tool_names(kind))], KEY)
        if not (hasattr(kind, "get_reward") or self.graded_by_terms):
            raise InputError(f"{KEY}: {name} has no `get_reward`, so nothing gives a reward. Set task.rewards.")


def _loaded(given: Any) -> Any:
    return plugins.load(given) if plugins.is_reference(given) else given


def _tool_identity(tool: tools.Tool) -> str:
    if getattr(tool.function, "__module__", None) == tools.PYTHON.partition(":")[0]:
        return f"{tool.name}, {plugins.load('solorl.tasks.rewards.sandbox:identity')()}"
    return f"{tool.name}@{fingerprint([tool.schema, plugins.identity(tool.function)])}"


def with_numbered_problems(settings: TaskSettings) -> TaskSettings:
    """For an environment that makes its own problems from the seed."""
    held_out, cut = settings.eval_size or EVAL_SIZE, 0 if settings.validation else settings.validation_size or 0
    train = _numbered(range(held_out + 1, held_out + 1 + (settings.train_size or TRAIN_SIZE) + cut))
    return settings.model_copy(update={"train": train, "eval": settings.eval or _numbered(range(1, held_out + 1))})


def _numbered(numbers: range) -> ProblemSet:
    problems = ProblemSet()
    for number in numbers:
        problems.add((str(number), f"Problem {number}", None, {}), "the environment's problems", number)
    problems.finish(named_ids=True)
    return problems
