"""The numbers that reward functions report by TRL's `log_metric`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

_MOST_NAMES, _LONGEST_NAME = 256, 200


class Logged:
    def __init__(self) -> None:
        self._values: dict[str, list[float]] = {}

    def add(self, name: Any, value: Any) -> None:
        """What is no finite number is passed over: a metric is no reason to stop training."""
        key = f"logged/{name!s:.{_LONGEST_NAME}}"
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if math.isfinite(number := float(value)) and (key in self._values or len(self._values) < _MOST_NAMES):
                self._values.setdefault(key, []).append(number)

    def means(self) -> dict[str, float]:
        """The same in whichever order threads have reported."""
        return {key: math.fsum(each / len(values) for each in values) for key, values in sorted(self._values.items())}


_current: ContextVar[Logged] = ContextVar("logged")


@contextmanager
def collecting() -> Iterator[Logged]:
    token = _current.set(logged := Logged())
    try:
        yield logged
    finally:
        _current.reset(token)


def recorder() -> Callable[[Any, Any], None]:
    """A `log_metric` for any thread. Outside `collecting`, as in an evaluation, it keeps nothing."""
    return _current.get(Logged()).add
