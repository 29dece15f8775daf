"""Gives each episode its own generators behind `random` and `numpy.random`, while episodes run side by side."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any
from unittest.mock import patch

import numpy as np


class Generators:
    def __init__(self, seed: int) -> None:
        self.seed, self.python = seed, random.Random(seed)

    @cached_property
    def numpy(self) -> np.random.RandomState:
        return np.random.RandomState(self.seed)


current: ContextVar[Generators | None] = ContextVar("solorl_generators", default=None)
_lock, _undo, _users = threading.Lock(), ExitStack(), list[None]()


@contextmanager
def routed() -> Iterator[None]:
    """In this block, code that has `current` generators draws from them. Other code notices nothing."""
    with _lock:
        if not _users:
            _route()
        _users.append(None)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                _undo.close()


def _route() -> None:
    shared = random.choice.__self__  # type: ignore[attr-defined]
    places: list[tuple[Any, str, Any]] = [
        (random, "python", [name for name in random.__all__ if hasattr(shared, name)]),
        # A function that was imported by its name draws through these two.
        (shared, "python", ["random", "getrandbits"]),
        (np.random, "numpy", [name for name in np.random.__all__ if hasattr(np.random.RandomState, name)]),
    ]
    for place, kind, names in places:
        _undo.enter_context(
            patch.multiple(place, **{name: _router(getattr(place, name), kind, name) for name in names})
        )


def _router(original: Callable[..., Any], kind: str, name: str) -> Any:
    def draw(*args: Any, **kwargs: Any) -> Any:
        own = current.get()
        return (getattr(getattr(own, kind), name) if own else original)(*args, **kwargs)

    return draw
