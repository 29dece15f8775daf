"""Reads whole conversations, with their tool calls, as chat APIs and data sets save them."""

import json
import re
from typing import Any

from solorl.tasks.files.reading import BadRow, quoted
from solorl.tasks.files.values import json_value

Turn = dict[str, Any]
"""A chat message. An assistant's may have `tool_calls`, `reasoning_content`, and a `weight` of 0."""

_ROLES = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt model bot chatgpt function_call tool_call",
    "tool": "tool function observation ipython function_response tool_response",
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names.split()}
_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*(["'])(?:role|content|from|value|tool_calls)\1\s*:""")


def messages_in(value: Any) -> list[Turn] | None:
    """None if `value` is not made of messages, as an object that is itself the wanted reply is not."""
    if isinstance(value, str) and (quote := _AS_TEXT.match(value)):
        if quote[1] == "'":
            raise BadRow("the messages are a printed Python list", "Save the data as JSON Lines or Parquet")
        value = _parsed(value, "the list of messages")
    items = value if isinstance(value := json_value(value), list) else [value]
    return read_messages(items) if items and _is_message(items[0]) else None


def _is_message(item: Any) -> bool:
    fields = _fields(item)
    role = str(fields.get("role", fields.get("from"))).strip().casefold()
    return {"role", "content"} <= fields.keys() or role in _ROLE_OF


def read_messages(items: list[Any]) -> list[Turn]:
    """A tool's result gets the name of the call that it answers."""
    turns: list[Turn] = []
    called: dict[Any, str] = {}
    for item in items:
        fields = _fields(item)
        given = str(fields.get("role", fields.get("from"))).strip().casefold()
        if given not in _ROLE_OF:
            raise BadRow(f"{quoted(item)} is no message with a known role", "Use system, user, assistant or tool")
        turn: Turn = {"role": _ROLE_OF[given], "content": _text(fields.get("content", fields.get("value")))}
        calls = fields.get("tool_calls") or fields.get("function_call")
        if given.endswith("_call"):
            calls, turn["content"] = turn["content"], ""
        if turn["role"] == "assistant":
            turn |= _extras(fields)
            calls = _objects(calls, "a tool call")
            if calls:
                turn["tool_calls"] = [*map(_call, calls)]
            called = {str(call.get("id") or n): _call(call)["function"]["name"] for n, call in enumerate(calls)}
        elif turn["role"] == "tool":
            key = fields.get("tool_call_id")
            asked = called.pop(str(key) if str(key) in called else next(iter(called), None), "")
            turn["name"] = str(fields.get("name") or asked)
        turns.append(turn)
    return turns


def read_tools(value: Any) -> list[dict[str, Any]]:
    """As schemas in the form that chat templates take."""
    functions = [tool.get("function") or tool for tool in _objects(json_value(value), "the list of tools")]
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
        raise BadRow("a tool has no name", "Give each tool's JSON schema")
    return [{"type": "function", "function": _unpadded(function)} for function in functions]


def _fields(item: Any) -> dict[str, Any]:
    pairs = item.items() if isinstance(item, dict) else ()
    return {key.casefold(): value for key, value in pairs if value is not None}


def _text(content: Any) -> str:
    if isinstance(content, list) and content and all("type" in _fields(part) for part in content):
        content = [part.get("text") for part in content]
        if not all(isinstance(part, str) for part in content):
            raise BadRow("a message holds something other than text, such as an image", "Remove it")
        return "".join(content)
    return "" if content is None else content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _extras(fields: dict[str, Any]) -> Turn:
    thought = _text(fields.get("reasoning_content", fields.get("reasoning", fields.get("thinking"))))
    return ({"reasoning_content": thought} if thought else {}) | ({"weight": 0} if fields.get("weight") == 0 else {})


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = _fields(call.get("function") or call)
    arguments = function.get("arguments", function.get("parameters")) or {}
    # Arguments that are saved as text have not been padded, so a null among them is meant.
    arguments = _parsed(arguments, "a tool call's arguments") if isinstance(arguments, str) else _unpadded(arguments)
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        raise BadRow(f"the tool call {quoted(call)} needs a name, and an object of arguments")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Of one object or a list of them, any of which may be JSON text."""
    if isinstance(value, str):
        value = _parsed(value, what) if value.strip() else None
    items = value if isinstance(value, list) else [value] if value else []
    items = [_parsed(item, what) if isinstance(item, str) else item for item in items]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{what} is {quoted(value)}", "Give JSON objects")
    return items


def _parsed(text: str, what: str) -> Any:
    try:
        return json_value(json.loads(text))
    except (ValueError, RecursionError):
        raise BadRow(f"{quoted(text)} is not valid JSON, as {what} must be") from None


def _unpadded(value: Any) -> Any:
    """Parquet gives every object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    return [*map(_unpadded, value)] if isinstance(value, list) else value
