"""The games of GEM and TextArena as environments."""

import difflib
import importlib
import logging
from collections.abc import Callable, Collection
from functools import partial
from importlib import metadata
from typing import Any

from solorl.errors import InputError, missing_extra
from solorl.records import Problem
from solorl.tasks.agents.environment import Environment, Said, Step
from solorl.tasks.grading.thoughts import split_thought


class Gem(Environment):
    def __init__(self, make: Callable[..., Any], name: str, /, **options: Any) -> None:
        self.game = make(name, **options)

    def reset(self, problem: Problem, seed: int) -> list[Said]:
        return _gem_messages(*self.game.reset(seed))

    def step(self, message: Said) -> Step:
        text, reward, terminated, truncated, info = self.game.step(message["content"])
        done = terminated or truncated
        # A game that is lost narrowly earns nearly 1.
        return Step([] if done else _gem_messages(text, info), reward, done, done and reward >= 1)


def _gem_messages(text: str, info: dict[str, Any]) -> list[Said]:
    parts = [info.get("prefix", ""), text, info.get("suffix", "")]
    return [{"role": "user", "content": "\n".join(part.strip("\n") for part in parts if part)}]


class TextArena(Environment):
    def __init__(self, make: Callable[..., Any], name: str, /, **options: Any) -> None:
        self.game, self.name = make(name, **options), name

    def reset(self, problem: Problem, seed: int) -> list[Said]:
        try:
            self.game.reset(num_players=1, seed=seed)
        except (AssertionError, ValueError) as error:
            raise InputError(
                f"task.environment: {self.name} is no game for one player ({error}). Choose one."
            ) from None
        return self._observed()

    def step(self, message: Said) -> Step:
        move = split_thought(message["content"]).said.strip()
        done, _ = self.game.step(move if "[" in move or "]" in move else f"[{move}]")  # as its own wrapper does
        if not done:
            return Step(self._observed(), correct=False)
        reward = (self.game.close()[0] or {}).get(0)
        return Step([], reward, True, (reward or 0) >= 1)

    def _observed(self) -> list[Said]:
        _, items = self.game.get_observation()
        return [{"role": "user", "content": "\n".join(text for _, text, kind in items if kind.name != "PLAYER_ACTION")}]


_PACKAGES = {"gem": "gem-llm", "textarena": "textarena"}


def is_game(given: Any) -> bool:
    return isinstance(given, str) and given.partition(":")[0] in _PACKAGES


def game(given: str) -> tuple[Callable[..., Environment], str]:
    """What makes the game, and its identity."""
    package, _, name = given.partition(":")
    registration = imported(f"{package}.envs.registration", f"task.environment = {given!r:.100}", package)
    raw = name.removesuffix("-raw").removesuffix("-train") + "-raw"  # The others repeat the history in each turn.
    if package == "textarena" and raw in registration.ENV_REGISTRY:
        name = raw
    if name not in registration.ENV_REGISTRY:
        raise unknown("task.environment", package, name, registration.ENV_REGISTRY)
    make = partial(Gem if package == "gem" else TextArena, registration.make, name)
    return make, f"{package}:{name} {metadata.version(_PACKAGES[package])}"


def imported(module: str, purpose: str, extra: str) -> Any:
    """GEM sets up the root logger as it loads, which it leaves alone if that has a handler."""
    logging.root.addHandler(blocker := logging.NullHandler())
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(purpose, extra) from error
    finally:
        logging.root.removeHandler(blocker)


def unknown(key: str, package: str, name: str, known: Collection[str]) -> InputError:
    near = ", ".join(difflib.get_close_matches(name[:100], known, 3, 0.0))
    return InputError(f"{key}: {package} has no {name!r:.100}. The nearest are {near}.")
