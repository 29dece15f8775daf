"""Which recipe keys name a run, such that a new key leaves the hashes in stored folders as they are."""

import json
from typing import Any

from solorl import plugins
from solorl.settings import Settings
from solorl.training.recipe import Recipe

LATER_KEYS: dict[str, Any] = {"baseline.mean_scaling": False, "sampling.stop": []}
"""The keys since 0.1.0 that change results, each with the JSON value that means the behaviour from before it.

At that value a key is left out of the identity, and an identity that lacks the key has that value. A key's default
may change, but its value here never does.
"""
UNHASHED_KEYS: frozenset[str] = frozenset({"task.template"})
"""The keys since 0.1.0 that change no result, or do so only through something that is hashed, such as the problems."""

_TABLES = ("model", "sampling", "baseline", "curriculum", "loss", "optimizer")


def recipe_identity(recipe: Recipe) -> dict[str, Any]:
    """The part of a run's identity that stands in its recipe, by dotted key."""
    identity = {key: getattr(recipe, key) for key in ("seed", "rollouts", "group_size")}
    for name in _TABLES:
        identity |= _table_identity(name, getattr(recipe, name))
    identity = {key: value for key, value in identity.items() if key not in LATER_KEYS.keys() | UNHASHED_KEYS}
    for key, earlier in LATER_KEYS.items():
        name, _, field = key.rpartition(".")
        table = getattr(recipe, name) if name else recipe
        if field in type(table).model_fields and (value := as_json(getattr(table, field))) != earlier:
            identity[key] = value
    return identity


def _table_identity(name: str, table: Settings) -> dict[str, Any]:
    values = {key: getattr(table, key) for key in type(table).model_fields}
    if table.model_extra is not None:
        values["options"] = table.model_extra
    if plugins.is_reference(values.get("type")):
        values["type"] = plugins.identity(plugins.load(values["type"]))
    return {f"{name}.{key}": value for key, value in values.items()}


def as_json(value: Any) -> Any:
    """As a manifest gives it back, with users' code as its hash."""
    return json.loads(json.dumps(value, default=plugins.identity))
