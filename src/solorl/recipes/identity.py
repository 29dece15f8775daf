"""Which recipe keys name a run, such that a new key leaves the hashes in stored folders as they are."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from solorl import plugins
from solorl.errors import InputError
from solorl.recipes.recipe import Recipe
from solorl.settings import Settings
from solorl.tasks.adaptations import ADAPTATIONS, IDENTITY_KEY

LATER_KEYS: dict[str, Any] = {
    "baseline.mean_scaling": False,
    "model.adapter": None,
    "model.lora_targets": None,
    "optimizer.evidence": None,
    "optimizer.target_kl": None,
    "sampler.lag": 0,
    "sampler.type": "learner",
    "sampling.min_temperature": None,
    "sampling.stop": [],
    "sampling.stratified": False,
    "sampling.target_entropy": None,
    "task.tools": [],
    "task.environment": None,
    "task.environment_options": {},
    "task.max_turns": None,
    "task.max_episode_tokens": None,
    "task.max_result_chars": 4000,
    "task.no_answer_reward": None,
    "teacher.name": None,
    "teacher.weight": 1.0,
    "warm_start.batch_size": 8,
    "warm_start.data": None,
    "warm_start.decay": "none",
    "warm_start.epochs": 1,
    "warm_start.lr": 1e-4,
}
"""The keys since 0.1.0 that change results, each with the JSON value that means the behaviour from before it.

At that value a key is left out of the identity, and an identity that lacks the key has that value. A key's default
may change, but its value here never does.
"""
UNHASHED_KEYS: frozenset[str] = frozenset(
    {
        "backend.shard",
        "callbacks",
        "defaults",
        "epochs",
        "evaluation.keep_best",
        "evaluation.patience",
        "experiment.max_seeds",
        "keep_checkpoints",
        "model.chat_template",
        "model.chat_template_kwargs",
        "model.revision",
        "model.trust_remote_code",
        "optimizer.warmup_ratio",
        "sampler.base_url",
        "sampler.concurrency",
        "sampler.folder",
        "sampler.tolerance",
        "sweep",
        "task.adapt_prompts",
        "task.code_memory_gb",
        "task.code_seconds",
        "task.eval_sets",
        "task.reward_retries",
        "task.reward_seconds",
        "task.template",
        "task.tool_seconds",
        "task.tool_workers",
        "task.validation",
        "task.validation_size",
        "teacher.device",
        "teacher.revision",
        "teacher.trust_remote_code",
        "warm_start.completion_column",
    }
)
"""The keys since 0.1.0 that change no result, or do so only through something that is hashed, such as the problems."""

_UNADAPTED = "task.adapt_prompts"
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
    hashes: dict[int, str] = {}

    def identity(code: Any) -> str:
        if id(code) not in hashes:
            hashes[id(code)] = plugins.identity(code)
        return hashes[id(code)]

    return json.loads(json.dumps(value, default=identity))


def changes(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, str]:
    """What differs, in words, by key. A key that only one side has is a later key, or came with another type."""
    before, after = {**LATER_KEYS, **stored}, {**LATER_KEYS, **current}
    differing = [key for key in before if key in after and before[key] != after[key]]
    changed = {key: f"{key} was {before[key]!r:.150} and is now {after[key]!r:.150}" for key in differing}
    then, now = stored.get(IDENTITY_KEY, []), current.get(IDENTITY_KEY, [])
    if now and not then:
        changed[_UNADAPTED] = ", and ".join(ADAPTATIONS[name] for name in now)
    elif then and not now:
        changed[IDENTITY_KEY] = "its prompts were adapted (task.adapt_prompts), and now are not"
    return changed


def refuse_changes(folder: Path, changed: dict[str, str]) -> None:
    if _UNADAPTED in changed:
        raise InputError(
            f"{folder} was started with prompts that were not adapted, as in solorl 0.1.0, and now "
            f"{changed[_UNADAPTED]}. Its results stay readable. Set task.adapt_prompts = false to resume it as it "
            "began, or choose another --out."
        )
    if changed:
        advice = "Undo that to resume it, or choose another --out."
        if [*changed] == ["optimizer.decay_steps"]:
            advice += " It follows steps unless it is set: to extend the run, set it to its old value."
        raise InputError(f"{folder} was started with other settings or data: {'; '.join(changed.values())}. {advice}")


def mends_reward(stored: dict[str, Any], current: dict[str, Any], changed: dict[str, str]) -> bool:
    """Whether only the code of users' rewards differs: not the terms, their weights, or which one judges."""

    def without_code(terms: dict[str, str]) -> dict[str, str]:
        return {name: re.sub(r"@[0-9a-f]{16}(?=, weight)", "", text) for name, text in terms.items()}

    # A task that grades is a reward's code too.
    code = {"task.rewards", "task.type"} if "grade" in current["task.rewards"] else {"task.rewards"}
    code |= {"task.environment"} if stored.get("task.environment") and current.get("task.environment") else set()
    return changed.keys() <= code and without_code(stored["task.rewards"]) == without_code(current["task.rewards"])
