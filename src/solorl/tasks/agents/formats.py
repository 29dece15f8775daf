"""The ways in which model families write calls of tools, and how each is read."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_MOST_CALLS = 64
"""In one turn."""


class Call(NamedTuple):
    name: str = ""
    arguments: Any = None
    fault: str | None = None
    """Why it cannot be run, in words for the model."""
    typed: bool = True
    """False where the format writes every value as bare text."""

    def to_json(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Format(NamedTuple):
    span: re.Pattern[str]
    """Matches a call, finished or not. Its group `body` is read, and `end` is None for one that is left open."""
    read: Callable[[str], list[Call]]

    def parse(self, text: str) -> tuple[str, list[Call]]:
        """The text around the calls, and the calls."""
        calls = list(self._calls(text))
        if len(calls) > _MOST_CALLS:
            calls = [Call(fault=f"a turn may have at most {_MOST_CALLS} calls")]
        return self.span.sub("", text).strip(), calls

    def _calls(self, text: str) -> Iterator[Call]:
        for match in self.span.finditer(text):
            try:
                yield from (
                    self.read(match["body"]) if match["end"] is not None else [Call(fault="the call is not closed")]
                )
            except (ValueError, RecursionError) as error:
                yield Call(fault=f"the call cannot be read ({error!s:.100})")


def loads(text: str) -> Any:
    """Only what a journal can hold: no NaN, no infinity, no half of a character, and no deep nesting."""
    value = json.loads(text, strict=False)
    if "\n" + " " * 32 in json.dumps(value, allow_nan=False, ensure_ascii=False, indent=1).encode().decode():
        raise ValueError("it is nested too deep")
    return value


def _from_object(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError('it needs a "name" and "arguments"')
    return Call(value["name"], value.get("arguments", value.get("parameters", {})))


def _read_json(body: str) -> list[Call]:
    return [_from_object(loads(body))]


def _read_elements(body: str) -> list[Call]:
    if not (match := re.fullmatch(r"<function=([^>\n]+)>(.*)</function>", body.strip(), re.DOTALL)):
        raise ValueError("it needs one <function=NAME> element")
    pairs = _pairs(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", match[2])
    return [Call(match[1], pairs, typed=False)]


def _read_keys_and_values(body: str) -> list[Call]:
    name, mark, rest = body.partition("<arg_key>")
    pairs = _pairs(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", mark + rest)
    return [Call(name.strip(), pairs, typed=False)]


def _pairs(pattern: str, text: str) -> dict[str, str]:
    pairs, place, compiled = {}, 0, re.compile(rf"\s*+{pattern}", re.DOTALL)
    while match := compiled.match(text, place):
        pairs[match[1]], place = match[2], match.end()
    if text[place:].strip():
        raise ValueError("an argument is not in its tags")
    return pairs


def _read_mistral(body: str) -> list[Call]:
    name, mark, arguments = body.partition("[ARGS]")
    if mark:
        return [Call(name.partition("[CALL_ID]")[0].strip(), loads(arguments))]
    listed = loads(body)
    return [*map(_from_object, listed if isinstance(listed, list) and listed else [listed])]


_TAGGED = re.compile(r"<tool_call>(?P<body>.*?)(?:(?P<end></tool_call>)|(?=<tool_call>)|\Z)", re.DOTALL)
_BARE = re.compile(
    r'\A\s*+(?:<\|python_tag\|>|(?=\{\s*"(?:name"|type":\s*"function")))(?P<body>.*)(?P<end>)', re.DOTALL
)
_ANNOUNCED = re.compile(r"\[TOOL_CALLS\](?P<body>.*?)(?P<end>(?=\[TOOL_CALLS\])|\Z)", re.DOTALL)

HERMES = Format(_TAGGED, _read_json)
FORMATS = {
    "Hermes": HERMES,
    "Qwen 3.5": Format(_TAGGED, _read_elements),
    "GLM": Format(_TAGGED, _read_keys_and_values),
    "Llama": Format(_BARE, _read_json),
    "Mistral": Format(_ANNOUNCED, _read_mistral),
}
