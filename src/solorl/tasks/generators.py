"""Generated tasks that a small model can learn in minutes. Their problems are the same for every seed of a run."""

import random
import zlib
from collections.abc import Callable
from typing import NamedTuple

from solorl.errors import InputError

EVAL_SIZE, TRAIN_SIZE = 200, 8192
_MOST_MISSES = 5000


class Draw(NamedTuple):
    question: str
    answer: int
    key: list[int | str]
    """Problems with the same key are too alike to stand in both train and eval."""
    kind: str


def largest(rng: random.Random) -> Draw:
    """Two to five distinct numbers, all below 10 or all below 100."""
    numbers = rng.sample(range(rng.choice([10, 100])), rng.randint(2, 5))
    question = f"Largest of {', '.join(map(str, numbers))}?"
    return Draw(question, max(numbers), [*sorted(numbers)], f"{len(numbers)} numbers")


def arithmetic(rng: random.Random) -> Draw:
    """One sum, difference or product: of small numbers, or of a larger one with 1 or 10."""
    sign = rng.choice("+-*")
    if rng.random() < 0.5:
        limit = 10 if sign == "*" else 15
        numbers, kind = [rng.randrange(limit), rng.randrange(limit)], f"{sign} below {limit}"
    else:
        step = rng.choice([1, 10])
        numbers, kind = [rng.randrange(15, 100 if step == 10 else 300), step], f"{sign} {step}"
    first, second = sorted(numbers, reverse=True) if sign == "-" else numbers
    answer = {"+": first + second, "-": first - second, "*": first * second}[sign]
    return Draw(f"What is {first} {sign} {second}?", answer, [sign, *sorted(numbers)], kind)


GENERATORS: dict[str, Callable[[random.Random], Draw]] = {"largest": largest, "arithmetic": arithmetic}


def generate(name: str, train_size: int | None, eval_size: int | None) -> tuple[list[dict], list[dict]]:
    """Rows for training and for evaluation. A hash of the key keeps a fifth of all problems for evaluation."""
    return _rows(name, train_size or TRAIN_SIZE, held_out=False), _rows(name, eval_size or EVAL_SIZE, held_out=True)


def _rows(name: str, count: int, held_out: bool) -> list[dict]:
    rng, rows, asked = random.Random(f"{name} {held_out}"), list[dict](), set()
    misses = 0
    while misses < _MOST_MISSES:
        question, answer, key, kind = GENERATORS[name](rng)
        misses += 1
        if (zlib.crc32(repr(key).encode()) % 5 == 0) == held_out and not (held_out and question in asked):
            misses = 0
            asked.add(question)
            rows.append({"question": question, "answer": str(answer), "kind": kind})
            if len(rows) == count:
                return rows
    raise InputError(f"task.eval_size: {name} has only about {len(rows):,} held-out problems. Ask for fewer.")
