"""On-policy distillation: a teacher scores the student's own tokens, and the gap between them is an advantage."""

import re
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from solorl import progress
from solorl.backends.local.options import LocalOptions
from solorl.backends.local.settings import LocalSettings
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.engine.tree import count_nodes
from solorl.errors import InputError
from solorl.models import pretrained
from solorl.models.settings import ModelSettings
from solorl.recipes.recipe import Recipe
from solorl.records import Datum, Rollout
from solorl.tasks.chat import Chat
from solorl.tasks.prepared import PreparedTask
from solorl.training.origin import resolved
from solorl.training.session import Session, closing
from solorl.training.stopping import Stop

_ROUNDING = 1e-4
"""A smaller gap counts as none, since Adam takes a full step along any gradient."""


class Lesson(NamedTuple):
    """What a teacher made of a step's rollouts."""

    logprobs: list[list[float]]
    advantages: list[np.ndarray]
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Teacher:
    blueprint: Blueprint
    backend: LocalSettings
    weight: float
    digest: str
    embeddings: int
    notes: list[str]

    def opened(self, stop: Stop) -> AbstractContextManager[Session]:
        return closing(Session(self.backend, self.blueprint, stop))

    def lesson(self, session: Session, rollouts: Sequence[Rollout], temperature: float) -> Lesson:
        """Minus the gradient of the reverse KL at each position, as a sampled token estimates it."""
        # Two models with one tokenizer may differ in their unused embeddings, which a student can sample all the same.
        known = [np.array(rollout.sampled_ids) < self.embeddings for rollout in rollouts]
        datums = [
            replace(Datum.of(rollout, ()), sampled_ids=(*(rollout.sampled_ids * mask).tolist(),))
            for rollout, mask in zip(rollouts, known, strict=True)
        ]
        started = time.monotonic()
        with progress.phase("asking the teacher"):
            logprobs = session.call(lambda learner: learner.logprobs(datums, temperature))
        session.advanced()
        gaps = [
            np.subtract(rollout.sampler_logprobs, values) * rollout.action_mask * mask
            for rollout, values, mask in zip(rollouts, logprobs, known, strict=True)
        ]
        metrics = {
            "teacher_kl": float(np.concatenate(gaps).sum()) / sum(sum(rollout.action_mask) for rollout in rollouts),
            "teacher_tokens": count_nodes([datum.prompt_ids + datum.sampled_ids[:-1] for datum in datums]),
            "teacher_seconds": time.monotonic() - started,
        }
        return Lesson(logprobs, [np.where(abs(gap) < _ROUNDING, 0.0, -self.weight * gap) for gap in gaps], metrics)


def find_teacher(recipe: Recipe, task: PreparedTask, longest: int) -> Teacher:
    """Refuse one that cannot read the student's tokens. None of its weights is loaded yet."""
    name = recipe.teacher.name
    try:
        # A new adapter changes no output, and keeps the base frozen, which is its fastest and smallest form.
        own_keys = recipe.teacher.model_dump(include={"name", "revision", "trust_remote_code"})
        model = ModelSettings(**own_keys, lora_rank=1, dtype=recipe.model.dtype)
        model = resolved(recipe.model_copy(update={"model": model})).model
        config, tokenizer = pretrained.load_config(model), pretrained.load_tokenizer(model)
        digest = "+".join(
            pretrained.weights_digest(each, model.revision) for each in (model.name, model.adapter) if each
        )
        stop_ids = {*pretrained.stop_ids(model, config, tokenizer), *Chat(tokenizer).end_of_turn()}
    except InputError as error:
        message = re.sub(r"\bmodel\.(name|revision|trust_remote_code)\b", r"teacher.\1", str(error))
        raise InputError(
            message.replace("model.adapter:", "teacher.name:").replace(", or set model.tokenizer", "")
        ) from error
    if difference := _difference(tokenizer, task.chat.tokenizer):
        raise InputError(
            f"teacher.name: {name} has another vocabulary than {recipe.model.name}: {difference}. Choose a teacher "
            "with the student's tokenizer, or have it write demonstrations for [warm_start]."
        )
    if (context := pretrained.context_length(config)) and context < longest:
        raise InputError(
            f"teacher.name: {name} reads at most {context:,} tokens, and a prompt with its reply may have {longest:,}. "
            "Lower sampling.max_tokens, or choose another teacher."
        )
    notes = []
    if stop_ids.isdisjoint(task.stop_ids):
        notes.append(f"The teacher {name} ends its replies with another token than the student, which may never stop.")
    own = recipe.backend if isinstance(recipe.backend, LocalSettings) else LocalSettings()
    options = own.model_dump(include={*LocalOptions.model_fields}) | {"device": recipe.teacher.device or own.device}
    blueprint = Blueprint(model, OptimizerSettings(), 0, longest=longest, trains=False)
    embeddings = config.get_text_config().vocab_size
    return Teacher(blueprint, LocalSettings(**options), recipe.teacher.weight, digest, embeddings, notes)


def _difference(teacher: Any, student: Any) -> str | None:
    theirs, ours = ({index: token for token, index in each.get_vocab().items()} for each in (teacher, student))
    if theirs == ours:
        return None
    index = min(index for index in theirs.keys() | ours.keys() if theirs.get(index) != ours.get(index))
    first, second = (repr(each[index]) if index in each else "missing" for each in (theirs, ours))
    return f"token {index:,} is {first:.60} in the teacher's, and {second:.60} in the student's"
