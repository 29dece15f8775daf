"""From a TOML file, a built-in name or a dict, with overrides, to a `Recipe` or a message that names the key."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from solorl import plugins
from solorl.errors import InputError
from solorl.recipes import built_in_recipes, counterparts, limits
from solorl.recipes.recipe import MANY_RUNS, TYPED, Recipe, plain
from solorl.settings import Settings
from solorl.tasks.files import is_hub_name
from solorl.tasks.files.text import encoding_of
from solorl.tasks.settings import Example

Table = dict[str, Any]
RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Recipe
Overrides = Mapping[str, Any] | Iterable[str]
_WHOLE_EXPERIMENT = ("arms", "experiment", "seed", "epochs", "budget", "max_seconds", "sweep")
_IN_PLACE_OF = {"": {"steps", "epochs"}, "optimizer": {"warmup_steps", "warmup_ratio"}}
"""By table. An override of one takes the other's place."""
_LONGEST_KEY, _MOST_FAULTS = 100, 8


def load_recipe(source: RecipeSource, *layers: Overrides) -> Recipe:
    """Each layer of overrides is `KEY=VALUE` texts, or a mapping from dotted keys to values."""
    if isinstance(source, Recipe | Mapping):
        origin = "The recipe"
        limits.check_shape(source, origin)
        table = _anchored(_nested(_as_table(source)), Path.cwd())
    else:
        origin, table = str(source), _read(os.fspath(source))
    for layer in filter(None, layers):
        texts = [layer] if isinstance(layer, str) else layer
        changes = layer if isinstance(layer, Mapping) else dict(map(_parse, texts))
        limits.check_shape(changes, "An override")
        table = _merged(table, _anchored(_nested(changes), Path.cwd()))
    return _validate(table, origin)


def arm_recipe(recipe: Recipe, arm: str, seed: int) -> Recipe:
    changes = recipe.arms[arm]
    if shared := [key for key in changes if key in _WHOLE_EXPERIMENT]:
        raise InputError(f"arms.{arm}.{shared[0]}: all arms share this key. Set it outside [arms].")
    return _one_run(recipe, {**changes, "seed": seed}, f"The arm {arm}")


def trial_recipe(recipe: Recipe, settings: Table, origin: str) -> Recipe:
    if shared := [key for key in settings if key.partition(".")[0] in (*MANY_RUNS, "max_seconds")]:
        raise InputError(f"sweep.{shared[0]:.100}: this is no setting of one run. Remove it from [sweep].")
    return _one_run(recipe, settings, origin)


def as_given(recipe: Recipe) -> Table:
    """Only the keys that were set, as JSON. Unlike a list of every key, it leaves open what the recipe left open."""
    return plain(_as_table(recipe))


def _one_run(recipe: Recipe, changes: Table, origin: str) -> Recipe:
    table = {key: value for key, value in _as_table(recipe).items() if key not in MANY_RUNS}
    return _validate(_merged(table, _nested(changes)), origin)


def _read(name: str) -> Table:
    if "\0" in name:
        raise InputError(f"{name!r:.200} cannot be a file. Correct the path.")
    path, built_in = Path(os.path.expanduser(name)), built_in_recipes()  # noqa: PTH111
    text = ""
    try:
        with path.open("rb") as file:
            data = file.read(limits.MOST_BYTES + 1)
        if len(data) > limits.MOST_BYTES:
            raise InputError(f"{name} is over {limits.MOST_BYTES >> 20} MiB, so no recipe. Give data as task.train.")
        text = data.decode(encoding_of(data, ("utf-16", "utf-8-sig", "utf-8")) or "utf-8")
        text = re.sub("\r\n?", "\n", text)
        limits.check_text(text, name)
        table = tomllib.loads(text)
    except InputError:
        raise
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        if name in built_in:
            return tomllib.loads(built_in[name])
        hint = _nearest(name, built_in) or f" Those are: {', '.join(built_in)}."
        raise InputError(f"{name:.500} is neither a file nor a built-in recipe.{hint}") from None
    except OSError as error:
        raise InputError(f"{name:.500} cannot be opened: {error.strerror}.") from None
    except UnicodeError as error:
        raise InputError(f"{name:.500} is not a text in UTF-8 ({error}). Save the recipe as UTF-8.") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{name} is not TOML: {error!s:.300}. {_syntax_hint(str(error), text)}") from None
    limits.check_shape(table, name)
    return _anchored(_nested(table), path.resolve().parent)


def _syntax_hint(error: str, text: str) -> str:
    if re.search(r"\\|hex value", error):
        return "Put text with backslashes in 'single quotes'."
    if re.search("overwrite|twice", error):
        return "Give each key and each [table] once."
    if re.search(r"=\s*[\u2018-\u201f]", text):
        return "Replace the curly quotes with straight ones."
    if re.search("\xa0=|=\xa0|^\xa0", text, re.MULTILINE):
        return "Replace the no-break spaces, which come with text that is copied from a web page, with plain ones."
    return 'Write key = value, with text in "quotes" and numbers like 0.001. `solorl recipe demo` prints an example.'


def _parse(override: str) -> tuple[str, Any]:
    """The value is read as TOML, unless the key's type shows that the shell has taken its quotes or brackets."""
    key, equals, text = override.partition("=")
    if not equals or not (key := key.strip()):
        raise InputError(
            f"'{override:.200}' is not an override. Write KEY=VALUE without spaces, such as optimizer.lr=1e-4."
        )
    kinds, value = _kinds(key), _literal(text)
    if text.lower() in ("none", "null") and kinds & {NoneType, Any}:
        return key, None
    if key.endswith("sampling.stop") and not key.startswith("sweep.") and not isinstance(value, list):
        # Commas, spaces and brackets may be the stop string itself, so nothing is split or stripped.
        if text.startswith("[") and text.endswith("]"):
            raise InputError(
                f"""{key:.100}: {text:.60} is no list of strings. Quote it whole: '{key}=["one", "two"]'."""
            )
        return key, value if isinstance(value, str) else text
    if kinds & {list, tuple} and not isinstance(value, list):
        return key, [_literal(item.strip()) for item in text.strip("[]()").split(",") if item.strip()]
    return key, text if str in kinds and not isinstance(value, str) else value


def _kinds(key: str) -> set[Any]:
    """The types that a key takes, without their parameters."""
    if key.startswith("sweep."):
        return {list}
    field = known_fields().get(re.sub(r"^arms\.[^.]+\.", "", key))
    annotation = field.annotation if field else Any
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return {get_origin(member) or member for member in members}


def _literal(text: str) -> Any:
    try:
        limits.check_text(text, "An override")
        return tomllib.loads(f"value = {text}")["value"]
    except (RecursionError, ValueError):
        return text


def _as_table(value: Any) -> Any:
    """The keys that were set, with Python objects left as they are."""
    if isinstance(value, Settings):
        keys = [key for key, _ in value if key in value.model_fields_set]
        typed = {"type": kind} if isinstance(kind := getattr(value, "type", None), str) else {}
        return typed | {key: _as_table(getattr(value, key)) for key in keys}
    return {key: _as_table(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _nested(table: Mapping[str, Any]) -> Table:
    """Turn dotted keys into tables."""
    result: Table = {}
    for key, value in table.items():
        head, dot, rest = str(key).partition(".")
        part = _nested({rest: value}) if dot else _as_table(value) if isinstance(value, Settings) else value
        both = isinstance(part, dict) and isinstance(result.get(head), dict)
        result[head] = _merged(result[head], part, head) if both else part
    return result


def _dotted(table: Table, prefix: str = "") -> Table:
    """Turn tables into dotted keys."""
    result: Table = {}
    for key, value in table.items():
        result |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return result


def _merged(base: Table, changes: Table, name: str = "") -> Table:
    rivals = _IN_PLACE_OF.get(name, set())
    replaced = rivals if any(changes.get(key) is not None for key in rivals) else ()
    result = {key: value for key, value in base.items() if key not in replaced}
    for key, value in changes.items():
        old = result.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            value = _merged(_inherited(key, old, value["type"]) if "type" in value else old, value, key)
        result[key] = value
    return result


def _inherited(name: str, table: Table, kind: Any) -> Table:
    """A table that changes its type sheds the keys that belonged to the old one."""
    if name == "loss" and kind != table.get("type", kind):
        return {key: value for key, value in table.items() if key not in ("clip_low", "clip_high")}
    if name in TYPED and kind != table.get("type", next(iter(TYPED[name]))):
        known = TYPED[name].get(str(kind))
        return {key: value for key, value in table.items() if known and key in known.model_fields}
    return table


def _anchored(value: Any, folder: Path, keys: tuple[str, ...] = ()) -> Any:
    """Make the paths in a table absolute."""
    is_data = keys[-2:] in (("task", "train"), ("task", "eval"), ("task", "validation"), ("warm_start", "data"))
    is_data |= keys[-3:-1] == ("task", "eval_sets")
    if keys == ("sweep",) and isinstance(value, dict):
        return {key: _each_anchored(values, folder, key) for key, values in _dotted(value).items()}
    if isinstance(value, dict) and not is_data:
        table = _nested(value) if keys[-2:-1] == ("arms",) else value
        return {key: _anchored(item, folder, (*keys, key)) for key, item in table.items()}
    if isinstance(value, list) and all(isinstance(item, str | Path) or callable(item) for item in value):
        return [_anchored(item, folder, keys) for item in value]
    if not isinstance(value, str | Path):
        return value
    text = str(value)
    if keys[-1] in ("type", "rewards", "eval_reward", "callbacks", "tools") or "environment" in keys[-2:]:
        return plugins.anchor(text, folder)
    if keys[-2:] == ("model", "chat_template") and "{%" not in text and "{{" not in text:
        return os.path.normpath(folder / os.path.expanduser(text))  # noqa: PTH111
    if text and keys[-2:] == ("sampler", "folder"):
        return os.path.normpath(folder / os.path.expanduser(text))  # noqa: PTH111
    is_model = keys[-2:] in (("model", "name"), ("model", "adapter"), ("model", "tokenizer"), ("teacher", "name"))
    if not text or not (is_data or is_model):
        return value
    path = folder / os.path.expanduser(text)  # noqa: PTH111
    remote = not text.startswith((".", "~", "/"))
    if is_data:
        remote = "://" in text or (is_hub_name(text) and not os.path.exists(path.parent))  # noqa: PTH110
    return text if remote and not os.path.exists(path) else os.path.normpath(path)  # noqa: PTH110


def _each_anchored(values: Any, folder: Path, key: str) -> Any:
    if not isinstance(values, list | tuple):
        return values
    return [_anchored(value, folder, tuple(key.split("."))) for value in values]


def _validate(table: Table, origin: str) -> Recipe:
    try:
        return Recipe.model_validate(table)
    except ValidationError as error:
        lines = list(dict.fromkeys(_explain(detail) for detail in error.errors()[: _MOST_FAULTS**2]))
        raise InputError(f"{origin}: " + "\n  ".join(map(_abridged, lines[:_MOST_FAULTS]))) from None
    except UnicodeEncodeError as error:  # pydantic cannot hold a validator's message that quotes such text
        raise InputError(f"{origin}: a value is not valid UTF-8, so type it again: {error.object!a:.300}.") from None


def _abridged(line: str) -> str:
    return line if len(line) < 1000 else f"{line[:500]} ... {line[-300:]}"


def _explain(detail: Any) -> str:
    place = [str(part)[:_LONGEST_KEY] for part in detail["loc"]]
    key = ".".join(place)
    if detail["type"] == "extra_forbidden":
        return f"there is no key '{key}'.{_suggest(place, detail['input'])}"
    if detail["type"] == "missing":
        example = {"model": " Set model.name.", "task": " Set task.train to a file, or task.name."}
        return f"{key} is missing.{example.get(key, '')}"
    if detail["type"] == "value_error":
        return f"{key + ': ' if key else ''}{str(detail['ctx']['error']).rstrip('.')}."
    if detail["type"] == "model_type":
        first_keys = dict.fromkeys((*TYPED, "loss", "optimizer", "sampler"), "type") | {"warm_start": "data"}
        inner = "name" if key in ("model", "task", "teacher") else first_keys.get(key, "KEY")
        return f"{key} is a table, not {detail['input']!r:.60}. Set {key}.{inner}."
    return f"{key} is {detail['input']!r:.60}. {detail['msg']}."


def _suggest(place: list[str], value: Any) -> str:
    """A key is offered only if it is the same word, a slip of the keys, or known to mean the same."""
    known, name, table = known_fields(), _usual(place[-1]), ".".join(place[:-1])
    if types := [kind for kind, settings in TYPED.get(table, {}).items() if place[-1] in settings.model_fields]:
        return f' It belongs to {table}.type = "{types[0]}".'
    if place[:2] == ["task", "examples"]:
        return f" An example has {' and '.join(Example.model_fields)}."
    if table and name in known:
        return f" Did you mean '{name}'? In a file, it goes above the first [table]."
    if not table and isinstance(value, dict) and value:
        if hint := _nearest(name, Recipe.model_fields, 0.75) or _nearest(name, _starting_with(name), 0):
            return hint
        name = _usual(str(next(iter(value))))  # perhaps a table of another program's, such as [lora]
    beside = {key.rpartition(".")[2]: key for key in known if key.rpartition(".")[0] == table}
    if advice := counterparts.advice_on(f"{table}.{name}") or counterparts.advice_on(name):
        return f" {advice}"
    if same := [key for key in known if key.rpartition(".")[2] == name]:
        return _nearest(f"{table}.{name}", same, 0)
    if not table:
        beside = {key.rpartition(".")[2]: key for key in known} | beside
    swapped = [other for other in beside if sorted(other) == sorted(name)]
    if near := swapped or difflib.get_close_matches(name[:_LONGEST_KEY], beside, 1, 0.8):
        return f" Did you mean '{beside[near[0]]}'?"
    if table:
        return f" [{table}] has: {', '.join(beside)}."
    return _nearest(name, Recipe.model_fields, 0.8) or f" The top level has: {', '.join(Recipe.model_fields)}."


def _usual(name: str) -> str:
    return name.lower().replace("-", "_")


def _starting_with(name: str) -> list[str]:
    return [key for key in Recipe.model_fields if len(name) > 3 and key.startswith(name)]


def known_fields() -> dict[str, FieldInfo]:
    """Every dotted key of the built-in tables and types."""
    fields: dict[str, FieldInfo] = {}
    for name, field in Recipe.model_fields.items():
        tables = TYPED[name].values() if name in TYPED else [field.annotation]
        inner = [table.model_fields for table in tables if isinstance(table, type) and issubclass(table, BaseModel)]
        fields |= {f"{name}.{key}": each for table in inner for key, each in table.items()} or {name: field}
    return fields


def _nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    return "".join(
        f" Did you mean '{near}'?"
        for near in difflib.get_close_matches(name.lower()[:_LONGEST_KEY], list(known), 1, cutoff)
    )
