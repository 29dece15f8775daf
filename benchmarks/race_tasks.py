"""The tasks of the race, each as the tables of a recipe that leaves the method and the rate open."""

import random
import re
from collections.abc import Callable
from typing import Any, NamedTuple


class Entry(NamedTuple):
    rate: float
    rollouts: int
    """These two are GRPO's best in a search."""
    length: float = 1
    """Multiplies the budget."""


TASKS = {
    "largest": Entry(1e-3, 32),
    "story": Entry(5e-4, 32, length=4),
    "arithmetic": Entry(2.5e-4, 32),
    "after": Entry(5e-4, 32),
}
"""The defaults and these rates were chosen with other seeds than those of the race."""
ITEMS = 200
_SHORT = {"system": "", "prefill": "The answer is", "rewards": ["first_integer"]}
_STORIES = [
    ("{name} has {a} {things} and finds {b} more. How many {things} does {name} have now?", 1),
    ("{name} has {a} {things} and loses {b}. How many {things} does {name} have now?", -1),
    ("{name} has {a} {things}. Kim has {b} more than {name}. How many {things} does Kim have?", 1),
    ("{name} has {a} {things}. Kim has {b} fewer than {name}. How many {things} does Kim have?", -1),
    ("{name} has {a} {things} and Kim has {b}. How many more {things} does {name} have?", -1),
]


def after(rng: random.Random) -> tuple[str, int]:
    numbers = rng.sample(range(10), rng.randint(4, 6))
    place = rng.randrange(len(numbers) - 1)
    return f"In {', '.join(map(str, numbers))}, what comes after {numbers[place]}?", numbers[place + 1]


def story(rng: random.Random) -> tuple[str, int]:
    (text, sign), (b, a) = rng.choice(_STORIES), sorted(rng.sample(range(2, 13), 2))
    name, things = rng.choice(["Tom", "Ann", "Sam", "Eva", "Ben"]), rng.choice(["pens", "eggs", "coins", "books"])
    return text.format(name=name, things=things, a=a, b=b), a + sign * b


def _split(draw: Callable[[random.Random], tuple[str, int]], items: int = ITEMS) -> dict[str, list[dict[str, str]]]:
    rng = random.Random(draw.__name__)
    rows = [{"question": q, "answer": str(a)} for q, a in dict(draw(rng) for _ in range(4000)).items()]
    return {"train": rows[ITEMS:], "eval": rows[:items]}


def last_integer(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [float(re.findall(r"\d+", text)[-1:] == [right]) for text, right in zip(completions, answer, strict=True)]


def tables(name: str) -> dict[str, Any]:
    if name == "story":
        plain = {"system": "", "rewards": [f"{__file__}:last_integer"]}
        return {"task": _split(story, ITEMS // 2) | plain, "sampling": {"max_tokens": 48}}
    task = _split(after) | _SHORT if name == "after" else {"name": name, "eval_size": ITEMS}
    return {"task": task, "sampling": {"max_tokens": 5}}
