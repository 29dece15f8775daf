"""A stored recipe as text to read or to pass on."""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import tomlkit
from tomlkit.exceptions import ConvertError

_PATH_KEYS = re.compile(
    r"model\.(name|adapter|tokenizer|chat_template)|task\.(train|eval|eval_sets\..+|validation|rewards)|\w+\.type|callbacks"
)
_PRIVATE = re.compile(r"[._](url|address|key|token|secret|password)$")


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The keys that are set, without the folders of this machine the address of a server, or a credential."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        key = prefix + tomlkit.key(name).as_string()
        if isinstance(value, Mapping):
            flat |= dotted(value, f"{key}.")
        elif value is not None and not _PRIVATE.search(key):
            flat[key] = short_name(value) if _PATH_KEYS.fullmatch(key) else value
    return flat


def as_toml(recipe: Mapping[str, Any]) -> str:
    shared = {key: value for key, value in recipe.items() if key != "arms"}
    return "\n".join(f"{key} = {_toml(value)}" for key, value in dotted(shared).items())


def as_overrides(settings: Mapping[str, Any]) -> str:
    """For a shell."""
    return shlex.join(f"{key}={'none' if value is None else _toml(value)}" for key, value in settings.items())


def short_name(value: Any) -> Any:
    """The last part of an absolute path. Hub names and all else stay as they are."""
    if isinstance(value, list):
        return [short_name(item) for item in value]
    paths = (PurePosixPath(value), PureWindowsPath(value)) if isinstance(value, str) else ()
    return next((path.name for path in paths if path.is_absolute()), value)


def task_name(recipe: Mapping[str, Any]) -> str:
    task = recipe["task"]
    name = short_name(task["name"] or task["train"] or task["type"])
    return ", ".join(map(str, name)) if isinstance(name, list) else str(name).strip("<>")


def _toml(value: Any) -> str:
    """On one line, as it would stand in a list. TOML cannot say None, which an option from Python may hold."""
    values = tomlkit.array()
    with suppress(ConvertError):
        values.append(value)
    return values.as_string()[1:-1] if values else repr(value)
