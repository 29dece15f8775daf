"""Tools and environments for the tests."""

import json
import os
import random
from pathlib import Path

import solorl

END = "<|im_end|>"
DOWN = "SOLORL_TEST_DOWN"


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def echo(text: str) -> str:
    """Say it back."""
    return text


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def user(text):
    return [{"role": "user", "content": text}]


class Dice(solorl.Environment):
    """Five turns that a random model earns about half of. It draws from the global generator, as many games do."""

    def reset(self, problem, seed):
        self.turns = 0
        return user(f"Roll {random.randint(1, 99)}.")

    def step(self, message):
        if Path(os.environ.get(DOWN, "nowhere")).exists():
            raise ConnectionError("refused")
        self.turns += 1
        paid = sum(message["content"].encode()) % 2
        return solorl.Step(user(f"<|im_end|>{random.randint(1, 6)}"), paid / 5, self.turns == 5, paid)
