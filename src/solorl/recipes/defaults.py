"""What a recipe leaves open: the method, rate and pace. A stored run keeps the edition that it began with."""

import json
from typing import Any, NamedTuple

from solorl.algorithms.baselines.group import GroupSettings
from solorl.recipes.recipe import Recipe

_ROLLOUTS = 32
_GROUP_SIZES = (8, 6, 10, 7, 9, 12, 5, 4, 11, 13)
"""The first that divides `rollouts` among two prompts or more is taken."""
_ENTROPY, _BETAS = 0.3, (0.3, 0.95)


class _Addition(NamedTuple):
    """A key that the pace has from this edition on, unless the recipe sets it."""

    edition: int
    table: str
    key: str
    value: Any
    words: str


_ADDITIONS = (
    _Addition(4, "optimizer", "evidence", 10, "shorter steps on fewer mistakes"),
    _Addition(5, "optimizer", "evidence", 6, "shorter steps on fewer mistakes"),
    _Addition(5, "optimizer", "target_kl", 1.0, "a set distance for each update"),
    _Addition(5, "sampling", "min_temperature", 0.6, "no cooling below the start"),
    _Addition(5, "sampling", "stratified", True, "rollouts spread evenly over each group"),
)


def with_defaults(recipe: Recipe) -> Recipe:
    changes = _method(recipe) | _rate(recipe) | _pace(recipe)
    return recipe.model_copy(update=changes) if changes else recipe


def choices(recipe: Recipe) -> str | None:
    """What `with_defaults` chooses, in words."""
    parts = []
    if method := _method(recipe):
        size = method["group_size"]
        parts.append(
            f"{method['rollouts'] // size} prompts a step with {size} rollouts each, hard ones weighed up (rollouts = "
            f'{method["rollouts"]}, group_size = {size}, baseline.type = "group", baseline.mean_scaling = true)'
        )
    if _pace(recipe):
        parts.append(f"a temperature that keeps replies varied (sampling.target_entropy = {_ENTROPY})")
        parts.append(f"little momentum (optimizer.betas = {list(_BETAS)})")
        parts += [f"{each.words} ({each.table}.{each.key} = {json.dumps(each.value)})" for each in _additions(recipe)]
    if rate := _rate(recipe):
        norm = rate["optimizer"].max_gradient_norm
        parts.append(f'a rate that sets itself (optimizer.lr = "auto", optimizer.max_gradient_norm = {norm:g})')
    return f"Chosen by default: {'; '.join(parts)}." if parts else None


def _method(recipe: Recipe) -> dict[str, Any]:
    """A teacher teaches every rollout, and at temperature 0 a group's are all alike, so those keep one a prompt."""
    given = recipe.model_fields_set
    rollouts = recipe.rollouts if "rollouts" in given else _ROLLOUTS
    sizes = [size for size in _GROUP_SIZES if rollouts % size == 0 and rollouts > size]
    left_open = "group_size" not in given and not ("baseline" in given and recipe.baseline.model_fields_set)
    if recipe.defaults < 2 or not (left_open and sizes and recipe.sampling.temperature) or recipe.teacher.on:
        return {}
    return {"rollouts": rollouts, "group_size": sizes[0], "baseline": GroupSettings(type="group", mean_scaling=True)}


def _rate(recipe: Recipe) -> dict[str, Any]:
    optimizer = recipe.optimizer
    if recipe.defaults < 2 or "lr" in optimizer.model_fields_set or optimizer.type != "adamw":
        return {}
    norm = optimizer.max_gradient_norm if "max_gradient_norm" in optimizer.model_fields_set else 1.0
    return {"optimizer": optimizer.model_copy(update={"lr": "auto", "max_gradient_norm": norm})}


def _pace(recipe: Recipe) -> dict[str, Any]:
    """The temperature and the momentum. They change what a rate does, so a recipe that sets its rate gets neither.

    A server may be unable to score at any temperature but 1, and a warm start would share the momentum.
    """
    given = recipe.sampling.model_fields_set | recipe.optimizer.model_fields_set
    left_open = not given & {"temperature", "target_entropy", "betas"} and _method(recipe) and _rate(recipe)
    if recipe.defaults < 3 or recipe.warm_start.on or not (left_open and recipe.own_sampler):
        return {}
    tables = {
        "sampling": recipe.sampling.model_copy(update={"target_entropy": _ENTROPY}),
        "optimizer": _rate(recipe)["optimizer"].model_copy(update={"betas": _BETAS}),
    }
    for each in _additions(recipe):
        tables[each.table] = tables[each.table].model_copy(update={each.key: each.value})
    return tables


def _additions(recipe: Recipe) -> list[_Addition]:
    latest = {each.key: each for each in _ADDITIONS if each.edition <= recipe.defaults}
    return [each for each in latest.values() if each.key not in getattr(recipe, each.table).model_fields_set]
