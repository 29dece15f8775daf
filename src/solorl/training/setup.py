"""A recipe made ready: its data read, its parts built, its identity known. Bad input fails here, before any work."""

import logging
from collections.abc import Sequence
from typing import Any

from solorl import codehash, plugins
from solorl.algorithms.baselines import Baseline
from solorl.algorithms.curricula import Curriculum
from solorl.algorithms.temperature import Thermostat
from solorl.backends.protocol import Decoding
from solorl.backends.settings import Blueprint
from solorl.errors import InputError
from solorl.models import pretrained
from solorl.recipes.defaults import choices, with_defaults
from solorl.recipes.identity import as_json, recipe_identity
from solorl.recipes.recipe import MANY_RUNS, Recipe
from solorl.recipes.teaching import TeacherSettings, WarmStartSettings
from solorl.records import fingerprint
from solorl.store.manifest import Definition
from solorl.tasks.prepared import PreparedTask
from solorl.training.lengths import in_steps
from solorl.training.origin import resolved
from solorl.training.teacher import find_teacher
from solorl.training.warm_start import find_warm_start

logger = logging.getLogger(__name__)


def prepare_task(recipe: Recipe, needs_validation: bool = False) -> PreparedTask:
    columns = [*recipe.evaluation.by, *filter(None, [getattr(recipe.curriculum, "column", None)])]
    needs_validation |= recipe.evaluation.validates
    return PreparedTask(recipe.task, resolved(recipe).model, recipe.sampling.max_tokens, columns, needs_validation)


def introduce(setups: Sequence["Setup"]) -> None:
    """Say what was chosen, show the first prompt and the first demonstration, and give each warning once."""
    for chosen in dict.fromkeys(setup.choices for setup in setups if setup.choices):
        logger.info(
            "%s", chosen if all(setup.choices for setup in setups) else f"Where an arm leaves it open. {chosen}"
        )
    logger.info("%s", setups[0].task.introduction())
    for warm_start, task in [(setup.warm_start, setup.task) for setup in setups if setup.warm_start][:1]:
        logger.info("%s", warm_start.demonstrations.introduction(task.chat.tokenizer))
    for note in dict.fromkeys(note for setup in setups for note in setup.notes):
        logger.warning(note)


def _with_bounded_loss(recipe: Recipe) -> Recipe:
    """Old weights make the ratio unbounded. `cispo` has the same gradient, with the ratio capped."""
    if recipe.sampler.lag and recipe.loss.type == "importance_sampling":
        return recipe.model_copy(update={"loss": recipe.loss.model_copy(update={"type": "cispo"})})
    return recipe


class Setup:
    def __init__(
        self, recipe: Recipe, task: PreparedTask | None = None, weights: str | None = None, trains: bool = True
    ) -> None:
        if trains and not recipe.task.can_train:
            raise InputError("The recipe has only task.eval, which is enough for `solorl eval`. Set task.train too.")
        self.choices = choices(recipe) if recipe.steps else None
        recipe = _with_bounded_loss(resolved(with_defaults(recipe) if trains else recipe))
        self.task = task or prepare_task(recipe)
        self.recipe = recipe = in_steps(recipe, len(self.task.train))
        longest = self.task.longest_prompt + recipe.sampling.max_tokens
        self.blueprint = Blueprint(recipe.model, recipe.optimizer, recipe.seed, weights, longest, trains)
        baseline = self.new_baseline()
        sampling = recipe.sampling
        target = sampling.target_entropy if trains else None
        self.thermostat = Thermostat(sampling.temperature, target, sampling.min_temperature)
        self.decoding = Decoding(
            recipe.sampling.max_tokens,
            self.thermostat.first,
            self.task.stop_ids,
            prompt_logprob=baseline.needs_prompt_logprob,
            state_positions=tuple(sorted(set(baseline.state_positions))),
            for_update=not recipe.curriculum.drop_uniform_groups,
            stop_texts=tuple(recipe.sampling.stop),
            goes_on=self.task.agent is not None,
        )
        self.new_curriculum()
        if plugins.is_reference(recipe.loss.type) and not callable(plugins.load(recipe.loss.type)):
            raise InputError(
                f"loss.type: {recipe.loss.type} is not a function. "
                "Name one that takes logprobs, sampler_logprobs and advantages."
            )
        if trains and sampling.stratified and not recipe.own_sampler:
            raise InputError("sampling.stratified: a Tinker or vLLM server draws each rollout on its own. Remove it.")
        recipe.sampler.check(recipe.backend, self.blueprint, self.decoding)
        recipe.backend.check(self.blueprint, self.decoding)
        pays = self.task.settings.rewards or self.task.own or getattr(recipe.task, "environment", None)
        if trains and recipe.steps and not (pays or recipe.teacher.on):
            raise InputError("task.rewards is empty, so nothing would be learned. Name a reward, or set teacher.name.")
        self.warm_start = find_warm_start(recipe, self.task) if trains and recipe.warm_start.on else None
        self.teacher = find_teacher(recipe, self.task, longest) if trains and recipe.teacher.on else None
        self.notes = [
            *self.task.notes,
            *(note for part in (self.warm_start, self.teacher) if part for note in part.notes),
        ]
        self.code_hashes = codehash.version_in_use()
        self.identity: dict[str, Any] = as_json(self._identity())

    def new_baseline(self) -> Baseline:
        return self.recipe.baseline.build(self.task.questions())

    def new_curriculum(self) -> Curriculum:
        return self.recipe.curriculum.build(self.task.train, self.recipe.seed)

    @property
    def decay_steps(self) -> int:
        return self.recipe.optimizer.decay_steps or self.recipe.steps

    @property
    def start_id(self) -> str:
        """Names the weights before step 1."""
        if not self.warm_start:
            return self.untrained_id
        of_rl = [f"optimizer.{key}" for key in ("lr", "warmup_steps", "decay", "decay_steps")]
        tables = ("seed", "model.", "warm_start.", "optimizer.", "backend.")
        return fingerprint({k: v for k, v in self.identity.items() if k.startswith(tables) and k not in of_rl})

    @property
    def untrained_id(self) -> str:
        """Names the untrained model. A new adapter changes no output, so every seed and rank starts from this one."""
        keys = ("model.name", "model.dtype", "model.tokenizer", "model.chat_template", "backend.type")
        adapter = [self.identity["model.adapter"]] if self.recipe.model.adapter else []
        return fingerprint([*(self.identity[key] for key in keys), *self.task.adaptations, *adapter])

    @property
    def definition(self) -> Definition:
        recipe = {key: value for key, value in self.recipe.to_json().items() if key not in MANY_RUNS}
        return Definition(recipe, self.identity, self.code_hashes, self.notes)

    def _identity(self) -> dict[str, Any]:
        """All that changes a run's results, by recipe key. How long it runs, where, and who watches are left out."""
        recipe, validates = self.recipe, self.recipe.evaluation.validates
        warm_start, teacher = WarmStartSettings(), TeacherSettings()
        if self.warm_start:
            warm_start = recipe.warm_start.model_copy(update={"data": self.warm_start.demonstrations.digest})
        if self.teacher:
            teacher = recipe.teacher.model_copy(update={"name": self.teacher.digest})
        return recipe_identity(recipe.model_copy(update={"warm_start": warm_start, "teacher": teacher})) | {
            **self.task.identity(),
            "model.name": pretrained.weights_digest(recipe.model.name, recipe.model.revision),
            **({"model.adapter": pretrained.weights_digest(recipe.model.adapter)} if recipe.model.adapter else {}),
            "optimizer.decay_steps": None if recipe.optimizer.decay == "none" else self.decay_steps,
            "evaluation.samples": recipe.evaluation.samples,
            **({"task.validation": self.task.validation.digest} if validates and self.task.validation else {}),
            "backend.type": recipe.backend.checkpoints,
        }
