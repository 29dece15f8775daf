"""The class to extend for problems that no file holds."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from solorl.errors import InputError
from solorl.records import Message, Problem


class Task:
    """Override the methods that you need. Problems that it gives take the place of `task.train` and `task.eval`."""

    def problems(self) -> Iterable[Problem]:
        """The training problems, the same on every call."""
        raise NotImplementedError

    def eval_problems(self) -> Iterable[Problem] | None:
        """The evaluation problems, or None for a seeded split of the training problems."""
        return None

    def prompt(self, problem: Problem) -> str | list[Message]:
        """What the model is asked: text, or chat messages."""
        return problem.prompt if isinstance(problem.prompt, str) else problem.messages

    def grade(self, problem: Problem, completion: str) -> float | None:
        """The reward, which is also the score in evaluation. If it is not overridden, `task.rewards` grades."""
        raise NotImplementedError


@contextmanager
def blaming(code: str) -> Iterator[None]:
    """Report a failure in a user's task as bad input."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"task.type: {code} raised {type(error).__name__}: {error}") from error


def checked_prompt(prompt: Any, where: str) -> str | tuple[Message, ...]:
    def is_message(turn: Any) -> bool:
        return isinstance(turn, Mapping) and all(isinstance(turn.get(key), str) for key in ("role", "content"))

    if isinstance(prompt, str) and prompt.strip():
        return str(prompt)
    if isinstance(prompt, list | tuple) and prompt and all(map(is_message, prompt)):
        return tuple(map(dict, prompt))
    raise InputError(f"{where}: the prompt is {prompt!r:.60}. Give text, or messages that have a role and a content.")
