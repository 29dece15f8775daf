"""A stored recipe as text to read or to pass on."""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import tomlkit
from tomlkit.exceptions import ConvertError

_PATH_KEYS = re.compile(
    r"(arms\.[^.]+\.)?(model\.(name|adapter|tokenizer|chat_template)|\w+\.type|callbacks|warm_start\.data|teacher\.name"
    r"|sampler\.folder|task\.(train|eval|eval_sets\..+|validation|rewards|eval_reward|tools|environment(\..+)?))"
)
_PRIVATE = re.compile(r"[._](url|address|key|token|secret|password)$")


def dotted(table: Mapping[str, Any], prefix: str = "", folders: bool = False) -> dict[str, Any]:
    """The keys that are set, without the address of a server or a credential. `folders` keeps paths whole."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        key = prefix + tomlkit.key(name).as_string()
        if isinstance(value, Mapping):
            flat |= dotted(value, f"{key}.", folders)
        elif value is not None and not _PRIVATE.search(key):
            flat[key] = (_from_home if folders else short_name)(value) if _PATH_KEYS.fullmatch(key) else value
    return flat


def as_toml(recipe: Mapping[str, Any]) -> str:
    shared = {key: value for key, value in _in_use(recipe).items() if key != "arms"}
    return "\n".join(f"{key} = {_toml(value)}" for key, value in dotted(shared).items())


def to_run_again(recipe: Mapping[str, Any]) -> str:
    """With its arms, and with whole paths. An arm that sets nothing is an empty table."""
    keys = dotted({"defaults": 1} | _in_use(recipe), folders=True)
    lines = [f"{key} = {_toml(value)}" for key, value in keys.items()]
    arms = [f"arms.{tomlkit.key(arm).as_string()}" for arm in recipe.get("arms", ())]
    of_arms = [[line for line in lines if line.startswith(f"{arm}.")] or [f"{arm} = {{}}"] for arm in arms]
    shared = [line for line in lines if not line.startswith("arms.")]
    return "\n\n".join(map("\n".join, [shared, *of_arms]))


def _in_use(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Without the tables that stand only as their defaults, which a recipe would be refused for."""
    needs = {"warm_start": "data", "teacher": "name", "sampler": "base_url"}
    unused = [name for name, key in needs.items() if recipe.get(name, {}).get(key, True) is None]
    return {name: value for name, value in recipe.items() if name not in unused}


def _from_home(value: Any) -> Any:
    """The home folder is written as ~, since its name is usually its owner's."""
    if isinstance(value, list):
        return [_from_home(item) for item in value]
    home = f"{Path.home()}/"
    return f"~/{value.removeprefix(home)}" if isinstance(value, str) and value.startswith(home) else value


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
