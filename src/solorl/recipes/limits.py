"""How large a recipe and its numbers may be. Past these, a run could only hang or exhaust the machine."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from pydantic import BaseModel

from solorl.errors import InputError

MOST_BYTES = 8 << 20
MOST_RUNS = 1000
"""Of an experiment: its arms times its seeds."""
HIGHEST = {
    "rollouts": 2**20,
    "sampling.max_tokens": 2**24,
    "model.lora_rank": 8192,
    "loss.updates_per_batch": 1000,
    "evaluation.samples": 2**16,
    "baseline.window": 10**9,
    "curriculum.pool": 2**20,
    "curriculum.samples": 2**16,
    "curriculum.max_refills": 10**6,
    "sampler.lag": 64,
    "sampler.concurrency": 4096,
    "backend.workers": 4096,
    "backend.deadline_seconds": 10**9,
}
_LOWEST = {"sampling.temperature": 1e-12}
"""Of values other than 0."""
_SMALLEST, _LARGEST, _LARGEST_WHOLE = 1e-30, 1e30, 2**63 - 1  # within float32 and int64
_DEEPEST = 64
_MOST_BITS = 14_000  # Python refuses to print much more
_ITEMS_SEEN = 1000
_DEEP_KEY = re.compile(r"""(?:^|[{\[,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){256}""", re.M)
_FLATTEN = "Keys have the form table.key: `solorl recipe demo` prints an example."


def check_text(text: str, origin: str) -> None:
    """The parser's time and memory grow with the square of a key's parts."""
    if found := _DEEP_KEY.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(f"{origin}, line {line}: a key is nested more than {_DEEPEST} deep. {_FLATTEN}")


def check_shape(value: Any, origin: str, keys: tuple[str, ...] = (), depth: int = 0) -> None:
    """Refuse what could be neither walked nor quoted in a message. Of a long list, such as rows, it sees the start."""
    if depth > _DEEPEST:
        raise InputError(f"{origin}: {'.'.join(keys):.60} is nested more than {_DEEPEST} deep. {_FLATTEN}")
    if isinstance(value, Mapping):
        for key, item in value.items():
            check_shape(item, origin, (*keys, str(key)), depth + 1 + str(key).count("."))
    elif isinstance(value, list | tuple):
        for item in islice(value, _ITEMS_SEEN):
            check_shape(item, origin, keys, depth + 1)
    elif isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise InputError(f"{origin}: {'.'.join(keys):.60} is a number of thousands of digits. Give a smaller one.")


def check_numbers(table: BaseModel, prefix: str = "") -> None:
    for name in type(table).model_fields:
        key, value = prefix + name, getattr(table, name)
        if isinstance(value, BaseModel):
            check_numbers(value, f"{key}.")
        for number in value if isinstance(value, tuple) else [value]:
            if isinstance(number, int | float) and number:
                _check_number(key, number)


def _check_number(key: str, number: float) -> None:
    whole = isinstance(number, int)
    lowest, highest = _LOWEST.get(key, _SMALLEST), HIGHEST.get(key, _LARGEST_WHOLE if whole else _LARGEST)
    if abs(number) > highest:
        raise ValueError(f"{key} is {number!r:.40}, and may be at most {highest:,}. Lower it")
    if abs(number) < lowest:
        greedy = ", or 0 for the likeliest token" * (key == "sampling.temperature")
        raise ValueError(f"{key} is {number:g}, too small for a model's arithmetic. Give at least {lowest:g}{greedy}")
