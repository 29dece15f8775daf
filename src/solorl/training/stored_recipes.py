"""The recipe in a folder's manifest, made fit to evaluate the run's weights or to talk to them."""

import re
from collections.abc import Mapping
from glob import glob
from pathlib import Path
from typing import Any

from solorl.errors import InputError
from solorl.recipes.loading import Overrides, load_recipe
from solorl.recipes.recipe import Recipe
from solorl.training.weights import Saved, base_model

_WAYS = {"rewards": "file.py:function", "type": "file.py:Name"}


def from_python(value: Any) -> bool:
    """Whether a manifest holds only the name of this value, or of a part of it."""
    if isinstance(value, list | dict):
        return any(map(from_python, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(re.fullmatch("<.*>", Path(value).name))  # loading may take it for a path


def stored_task(manifest: Mapping[str, Any]) -> dict[str, Any]:
    task = {"adapt_prompts": False} | manifest["recipe"]["task"]  # 0.1.0 had no such key, and adapted nothing
    if task["type"] and [*manifest["identity_parts"].get("task.rewards", ())] == ["grade"]:
        del task["rewards"]  # only the default, which a task that grades does not use
    return task


def stored_model(saved: Saved) -> dict[str, Any]:
    """Without the adapter that the run began from, which its own weights contain."""
    model, changes = saved.model(), dict[str, Any](adapter=None)
    if saved.folder and not model.lora_rank:
        changes["name"] = str(saved.folder)
    elif not saved.on_tinker:
        model = base_model(saved)
    if saved.folder:  # its tokenizer has the run's template, wherever that came from
        changes |= {"tokenizer": str(saved.folder), "chat_template": None, "chat_template_kwargs": {}}
    return model.model_dump() | changes


def recipe_to_evaluate(saved: Saved, *layers: Overrides) -> Recipe:
    stored = saved.manifest["recipe"]
    table = {key: stored[key] for key in ("seed", "sampling", "evaluation")}
    table |= {"model": stored_model(saved), "task": stored_task(saved.manifest), "backend": saved.backend()}
    recipe = without_training(load_recipe(table, *layers))
    for key in ("eval", "train", "eval_sets", "rewards", "type"):
        if from_python(getattr(recipe.task, key)):
            wanted = "eval" if key == "train" else key
            raise InputError(
                f"{saved.run} got task.{key} from Python, so its folder does not hold it. Add the override "
                f"task.{wanted}{'.NAME' * (key == 'eval_sets')}={_WAYS.get(key, 'FILE')}, or evaluate from Python "
                "with the run's own recipe and weights=."
            )
    return recipe


def without_training(recipe: Recipe) -> Recipe:
    """An evaluation reads training problems only to hold some out, or to warn of those that it shares with them."""
    task = recipe.task
    changes: dict[str, Any] = {"validation": None, "validation_size": None}
    if task.eval is not None and _is_gone(task.train):
        changes["train"] = None
    evaluation = recipe.evaluation.model_copy(update={"keep_best": False, "patience": None})
    return recipe.model_copy(update={"task": task.model_copy(update=changes), "evaluation": evaluation})


def _is_gone(source: Any) -> bool:
    if isinstance(source, list):
        return any(map(_is_gone, source))
    if not isinstance(source, str):
        return False
    is_path = Path(source).is_absolute()
    return from_python(source) or (is_path and not Path(source).exists() and not glob(source, recursive=True))  # noqa: PTH207
