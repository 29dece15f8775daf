"""What a warm start is made of, and the source that hands its demonstrations to the loop."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from solorl.algorithms.schedules import rate_factor
from solorl.errors import InputError
from solorl.models import pretrained
from solorl.recipes.recipe import Recipe
from solorl.recipes.teaching import WarmStartSettings
from solorl.records import Loss, derive_seed
from solorl.store.folder import read_manifest
from solorl.store.journal import Batch, Journal
from solorl.tasks.demonstrations import Demonstrations, Example, read_demonstrations
from solorl.tasks.prepared import PreparedTask

_READ: WeakKeyDictionary[PreparedTask, dict[Any, tuple[Any, Demonstrations]]] = WeakKeyDictionary()
"""So that all arms and seeds of a task read their file once."""


@dataclass
class WarmStart:
    """A `Source` without state: a step's number decides its batch."""

    settings: WarmStartSettings
    demonstrations: Demonstrations
    seed: int
    steps: int
    memory: int | None = 0

    @property
    def notes(self) -> list[str]:
        return self.demonstrations.notes

    def prepare(self, step: int) -> Batch:
        examples, settings = self.demonstrations.examples, self.settings
        epoch, place = divmod(step - 1, math.ceil(len(examples) / settings.batch_size))
        order = _order(len(examples), derive_seed(self.seed, "warm start", epoch))
        chosen = [examples[index] for index in order[place * settings.batch_size :][: settings.batch_size]]
        tokens = sum(int(example.mask.sum()) for example in chosen)
        return Batch(
            step=step,
            datums=[example.datum(1 / tokens) for example in chosen],
            loss=Loss("cross_entropy"),
            temperature=1.0,
            lr=settings.lr * rate_factor(step, 0, settings.decay, self.steps),
            updates=1,
            metrics={"epoch": epoch + 1, "demonstrations": len(chosen), "trained_tokens": tokens},
        )

    def observe(self, batch: Batch) -> None: ...


@functools.lru_cache(maxsize=4)
def _order(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


def find_warm_start(recipe: Recipe, task: PreparedTask) -> WarmStart:
    settings, known = recipe.warm_start, _READ.setdefault(task, {})
    source = settings.data
    key = str(source) if isinstance(source, str | Path) else id(source), settings.completion_column
    if key not in known:
        known[key] = source, _read(recipe, task)  # with the source, so that no other object gets its id
    demonstrations = known[key][1]
    steps = settings.epochs * math.ceil(len(demonstrations.examples) / settings.batch_size)
    return WarmStart(settings, demonstrations, recipe.seed, steps)


def _read(recipe: Recipe, task: PreparedTask) -> Demonstrations:
    source, config = recipe.warm_start.data, pretrained.load_config(recipe.model)
    if isinstance(source, str | Path) and Path(source).is_dir() and (manifest := read_manifest(Path(source))):
        return _right_episodes(Path(source), manifest, task)
    limits = pretrained.context_length(config), config.get_text_config().vocab_size
    return read_demonstrations(source, recipe.warm_start.completion_column, task, *limits)


def _right_episodes(run: Path, manifest: dict[str, Any], task: PreparedTask) -> Demonstrations:
    """With the very ids that were sampled, and each only once."""
    if manifest["kind"] != "run":
        raise InputError(f"warm_start.data: {run} is no single run. Give the --out of a `solorl train`, or a file.")
    if any(manifest["identity_parts"][key] != value for key, value in task.chat.identity().items()):
        raise InputError(
            f"warm_start.data: {run} has another tokenizer or chat template than this model. Save its replies as "
            "messages, and give that file."
        )
    journal = Journal(run)
    batches = map(journal.batch, range(1, journal.committed + 1))
    right = dict.fromkeys(
        (rollout.prompt_ids + rollout.sampled_ids, (0,) * len(rollout.prompt_ids) + rollout.action_mask)
        for batch in batches
        for rollout in (*batch.rollouts, *batch.discarded)
        if (rollout.score.correct or 0) >= 1 and (rollout.stop_reason == "stop" or not task.needs_ending)
    )
    if not right:
        raise InputError(f"warm_start.data: no episode of {run} is right and finished. Give a file of demonstrations.")
    return Demonstrations([Example.of(*pair) for pair in right], [], f"the right episodes of {run}")
