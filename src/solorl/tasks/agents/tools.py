"""A function as a tool: its schema, and the check of a call's arguments against it."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from solorl import plugins
from solorl.errors import InputError
from solorl.tasks.agents.formats import Call, loads

PYTHON = "solorl.tasks.rewards.python_tool:python"
_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
    "null": type(None),
}


class Tool(NamedTuple):
    schema: dict[str, Any]
    function: Callable[..., Any] | None
    """None for one that an environment's `step` answers."""

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    def checked(self, call: Call) -> Call:
        """With its arguments as the function takes them, or with a fault."""
        parameters = self.schema["function"].get("parameters", {})
        known = parameters.get("properties", {})
        if not isinstance(call.arguments, dict):
            return call._replace(fault="the arguments must be an object of names and values")
        if unknown := [name for name in call.arguments if name not in known]:
            return call._replace(fault=f"{self.name} has no argument {unknown[0]!r:.60}")
        if missing := [name for name in parameters.get("required", ()) if name not in call.arguments]:
            return call._replace(fault=f"{self.name} needs the argument {missing[0]!r}")
        try:
            arguments = {name: _fitted(name, value, known[name], call.typed) for name, value in call.arguments.items()}
        except ValueError as error:
            return call._replace(fault=str(error))
        return call._replace(arguments=arguments)


def _fitted(name: str, value: Any, schema: Mapping[str, Any], typed: bool) -> Any:
    """A value is taken in another spelling too, such as "3" or 3.0 for 3, and 3 for "3"."""
    listed = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type", [])
    kinds, forms = [*listed, *["null"] * bool(listed and schema.get("nullable"))], [value]
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            read = loads(value if typed else {"True": "true", "False": "false", "None": "null"}.get(value, value))
            forms.insert(1 if typed or "string" in kinds else 0, read)
    elif isinstance(value, int | float):
        forms.append(json.dumps(value))
    forms += [int(form) for form in forms if isinstance(form, float) and form.is_integer()]
    for form in forms:
        fits = not kinds or any(_is(form, kind) for kind in kinds)
        if fits and (form is None or form in schema.get("enum", [form])):
            return form
    wanted = f"one of {json.dumps(schema['enum'])}" if "enum" in schema else f"of type {' or '.join(kinds)}"
    raise ValueError(f"the argument {name!r} must be {wanted}")


def _is(value: Any, kind: str) -> bool:
    if isinstance(value, bool) and kind in ("integer", "number"):
        return False
    return isinstance(value, _TYPES.get(kind, object))


def by_name(given: Iterable[Any], key: str) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for entry in given:
        tool = entry if isinstance(entry, Tool) else _tool(entry, key)
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"{key}: two tools are named {tool.name}. Rename one.")
    return tools


def _tool(entry: Any, key: str) -> Tool:
    if isinstance(entry, Mapping) and isinstance((inner := entry.get("function", entry)).get("name"), str):
        return Tool({"type": "function", "function": dict(inner)}, None)
    if isinstance(entry, str) and (entry == "python" or plugins.is_reference(entry)):
        entry = plugins.load(PYTHON if entry == "python" else entry)
    if not (inspect.isroutine(entry) or isinstance(entry, functools.partial)):
        raise InputError(f'{key}: {entry!r:.100} is not a function. Name one as "file.py:function", or give "python".')
    if not isinstance(entry, functools.partial):
        return Tool(schema_of(getattr(entry, "__func__", entry), key), entry)
    function, left = schema_of(entry.func, key)["function"], inspect.signature(entry).parameters.keys() - entry.keywords
    parameters = {
        "properties": {name: value for name, value in function["parameters"]["properties"].items() if name in left},
        "required": [name for name in function["parameters"].get("required", ()) if name in left],
    }
    return Tool({"type": "function", "function": function | {"parameters": {"type": "object", **parameters}}}, entry)


@functools.lru_cache(maxsize=2048)
def schema_of(function: Callable[..., Any], key: str) -> dict[str, Any]:
    """transformers' schema. An argument that the docstring leaves out has an empty description."""
    from transformers.utils import chat_template_utils as utils

    name = plugins.name_of(function)
    if not (text := inspect.getdoc(function)):
        raise InputError(f"{key}: {name} has no docstring, from which the model learns what it does. Write one.")
    described = utils.parse_google_format_docstring(text)
    arguments = inspect.signature(function).parameters

    @functools.wraps(function)
    def documented() -> None: ...

    lines = "".join(f"\n    {each}: {described[1].get(each) or '_'}" for each in arguments)
    documented.__doc__ = f"{described[0]}\n\nArgs:{lines}" + f"\n\nReturns:\n    {described[2]}" * bool(described[2])
    documented.__annotations__ = {
        each: hint for each, hint in function.__annotations__.items() if each != "return" or described[2]
    }
    try:
        schema = utils.get_json_schema(function if described[1].keys() >= arguments.keys() - {"self"} else documented)
    except Exception as error:  # A type hint may raise anything as it is resolved.
        raise InputError(
            f"{key}: {name} cannot be described to the model: {error}. Give each argument a type hint such as "
            "str, int, float, bool or list[str]."
        ) from error
    for argument in schema["function"]["parameters"]["properties"].values():
        argument["description"] = "" if argument["description"] == "_" else argument["description"]
    return schema
