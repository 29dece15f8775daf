"""A recipe made ready: its data read, its parts built, its identity known. Bad input fails here, before any work."""

import json
from collections.abc import Mapping
from typing import Any

from solorl import plugins
from solorl.algorithms.baselines import Baseline
from solorl.algorithms.curricula import Curriculum
from solorl.backends.protocol import Decoding
from solorl.backends.settings import Blueprint
from solorl.errors import InputError
from solorl.models import pretrained
from solorl.records import fingerprint
from solorl.settings import Settings
from solorl.tasks.workload import Workload
from solorl.training.recipe import Recipe


def load_workload(recipe: Recipe) -> Workload:
    columns = [*recipe.evaluation.by, *filter(None, [getattr(recipe.curriculum, "column", None)])]
    return Workload(recipe.task, recipe.model, recipe.sampling.max_tokens, columns)


class Setup:
    def __init__(self, recipe: Recipe, workload: Workload | None = None, weights: str | None = None) -> None:
        self.recipe = recipe
        self.workload = workload or load_workload(recipe)
        self.blueprint = Blueprint(recipe.model, recipe.optimizer, recipe.seed, weights)
        baseline = self.new_baseline()
        self.decoding = Decoding(
            recipe.sampling.max_tokens,
            recipe.sampling.temperature,
            self.workload.stop_ids,
            prompt_logprob=baseline.needs_prompt_logprob,
            state_positions=tuple(sorted(set(baseline.state_positions))),
            for_update=not recipe.curriculum.drop_uniform_groups,
        )
        self.new_curriculum()
        if plugins.is_reference(recipe.loss.type) and not callable(plugins.load(recipe.loss.type)):
            raise InputError(
                f"loss.type: {recipe.loss.type} is not a function. "
                "Name one that takes logprobs, sampler_logprobs and advantages."
            )
        recipe.backend.check(self.blueprint, self.decoding)
        self.identity: dict[str, Any] = json.loads(json.dumps(self._identity(), default=plugins.identity))

    def new_baseline(self) -> Baseline:
        return self.recipe.baseline.build(self.workload.questions())

    def new_curriculum(self) -> Curriculum:
        return self.recipe.curriculum.build(self.workload.train, self.recipe.seed)

    @property
    def decay_steps(self) -> int:
        return self.recipe.optimizer.decay_steps or self.recipe.steps

    @property
    def start_id(self) -> str:
        """Names the untrained model. A new adapter changes no output, so every seed and rank starts from this one."""
        keys = ("model.name", "model.dtype", "model.tokenizer", "model.chat_template", "backend.type")
        return fingerprint([self.identity[key] for key in keys])

    def _identity(self) -> dict[str, Any]:
        """All that changes a run's results, by recipe key. How long it runs, where, and who watches are left out."""
        recipe = self.recipe
        identity = {key: getattr(recipe, key) for key in ("seed", "rollouts", "group_size")}
        for name in ("model", "sampling", "baseline", "curriculum", "loss", "optimizer"):
            identity |= _table_identity(name, getattr(recipe, name))
        return identity | {
            **self.workload.identity(),
            "model.name": pretrained.weights_digest(recipe.model.name),
            "optimizer.decay_steps": None if recipe.optimizer.decay == "none" else self.decay_steps,
            "evaluation.samples": recipe.evaluation.samples,
            "backend.type": recipe.backend.checkpoints,
        }


def _table_identity(name: str, table: Settings) -> dict[str, Any]:
    values = {key: getattr(table, key) for key in type(table).model_fields}
    if table.model_extra is not None:
        values["options"] = table.model_extra
    if plugins.is_reference(values.get("type")):
        values["type"] = plugins.identity(plugins.load(values["type"]))
    return {f"{name}.{key}": value for key, value in values.items()}


def changes(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, str]:
    """What differs, in words, by key. A key that only one side has came with another type or a later release."""
    differing = [key for key in stored if key in current and stored[key] != current[key]]
    return {key: f"{key} was {stored[key]!r:.150} and is now {current[key]!r:.150}" for key in differing}
