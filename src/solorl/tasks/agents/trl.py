"""TRL's environment classes, which have `reset(**row)`, tools as methods, and perhaps `get_reward()`."""

import inspect
from typing import Any

from solorl.errors import RewardError
from solorl.records import Message, Problem


def tool_names(kind: type) -> list[str]:
    """Looked up on the class, so that no property runs. `close` is called at the end, and is no tool."""
    names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")]
    return [name for name in names if name not in ("reset", "get_reward") and (name != "close" or not closes(kind))]


def closes(kind: type) -> bool:
    close = getattr(kind, "close", None)
    return inspect.isfunction(close) and len(inspect.signature(close).parameters) == 1


def row_for(reset: Any, problem: Problem, numbered: bool) -> dict[str, Any]:
    """Those of the problem's columns that `reset` takes."""
    row = {} if numbered else {"prompt": problem.prompt if isinstance(problem.prompt, str) else problem.messages}
    row |= {} if problem.reference is None else {"answer": problem.reference}
    row |= problem.columns
    parameters = inspect.signature(reset).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {key: value for key, value in row.items() if takes_all or key in parameters}


def opening(problem: Problem, observation: Any, numbered: bool, source: str) -> str | list[Message]:
    """The observation is joined to the last message, with nothing between."""
    if not isinstance(observation, str | None) or (numbered and not observation):
        wanted = "the prompt as text, or set task.train" if numbered else "text or None"
        raise RewardError(
            f"{source} returned {observation!r:.100}. Return {wanted}. A class that returns messages must extend "
            "solorl.Environment."
        )
    if numbered or isinstance(problem.prompt, str):
        return ("" if numbered else str(problem.prompt)) + (observation or "")
    *earlier, last = problem.messages
    return [*earlier, {**last, "content": last["content"] + (observation or "")}]
