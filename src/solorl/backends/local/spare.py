"""Hands a loaded model from one learner to the next, for a command that opens many."""

import gc
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_SHELF: ContextVar[dict[Hashable, Any] | None] = ContextVar("shelf", default=None)


@contextmanager
def kept() -> Iterator[None]:
    """Outside this block, nothing is kept."""
    token = _SHELF.set({})
    try:
        yield
    finally:
        take(None)
        _SHELF.reset(token)


def leave(kind: Hashable, model: Any) -> None:
    if (shelf := _SHELF.get()) is not None:
        shelf.clear()
        shelf[kind] = model


def take(kind: Hashable) -> Any:
    """The model that was left, if it is of this kind. Any other is let go, since the caller is about to load one."""
    shelf = _SHELF.get() or {}
    model = shelf.pop(kind, None)
    if shelf:
        shelf.clear()
        gc.collect()
    return model
