"""A recipe made ready: its data read, its parts built, its identity known. Bad input fails here, before any work."""

from collections.abc import Mapping
from typing import Any

from solorl import codehash, plugins
from solorl.algorithms.baselines import Baseline
from solorl.algorithms.curricula import Curriculum
from solorl.backends.protocol import Decoding
from solorl.backends.settings import Blueprint
from solorl.errors import InputError
from solorl.models import pretrained
from solorl.records import fingerprint
from solorl.tasks.workload import Workload
from solorl.training.identity import LATER_KEYS, as_json, recipe_identity
from solorl.training.recipe import Recipe


def load_workload(recipe: Recipe) -> Workload:
    columns = [*recipe.evaluation.by, *filter(None, [getattr(recipe.curriculum, "column", None)])]
    return Workload(recipe.task, recipe.model, recipe.sampling.max_tokens, columns)


class Setup:
    def __init__(
        self, recipe: Recipe, workload: Workload | None = None, weights: str | None = None, trains: bool = True
    ) -> None:
        self.recipe = recipe
        self.workload = workload or load_workload(recipe)
        longest = self.workload.longest_prompt + recipe.sampling.max_tokens
        self.blueprint = Blueprint(recipe.model, recipe.optimizer, recipe.seed, weights, longest, trains)
        baseline = self.new_baseline()
        self.decoding = Decoding(
            recipe.sampling.max_tokens,
            recipe.sampling.temperature,
            self.workload.stop_ids,
            prompt_logprob=baseline.needs_prompt_logprob,
            state_positions=tuple(sorted(set(baseline.state_positions))),
            for_update=not recipe.curriculum.drop_uniform_groups,
            stop_texts=tuple(recipe.sampling.stop),
        )
        self.new_curriculum()
        if plugins.is_reference(recipe.loss.type) and not callable(plugins.load(recipe.loss.type)):
            raise InputError(
                f"loss.type: {recipe.loss.type} is not a function. "
                "Name one that takes logprobs, sampler_logprobs and advantages."
            )
        recipe.backend.check(self.blueprint, self.decoding)
        self.code_hashes = codehash.version_in_use()
        self.identity: dict[str, Any] = as_json(self._identity())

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
        return recipe_identity(recipe) | {
            **self.workload.identity(),
            "model.name": pretrained.weights_digest(recipe.model.name),
            "optimizer.decay_steps": None if recipe.optimizer.decay == "none" else self.decay_steps,
            "evaluation.samples": recipe.evaluation.samples,
            "backend.type": recipe.backend.checkpoints,
        }


def changes(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, str]:
    """What differs, in words, by key. A key that only one side has is a later key, or came with another type."""
    before, after = {**LATER_KEYS, **stored}, {**LATER_KEYS, **current}
    differing = [key for key in before if key in after and before[key] != after[key]]
    return {key: f"{key} was {before[key]!r:.150} and is now {after[key]!r:.150}" for key in differing}
