"""Evaluating a model or an adapter outside a run."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from solorl import durable, progress
from solorl.backends.tinker.settings import TinkerSettings
from solorl.errors import InputError
from solorl.models import pretrained
from solorl.recipes.identity import changes, refuse_changes
from solorl.recipes.recipe import Recipe
from solorl.records import fingerprint
from solorl.store import folder as folders
from solorl.store import layout
from solorl.store.manifest import new_manifest
from solorl.tasks.adaptations import IDENTITY_KEY
from solorl.training.diagnosis import Conditions, judge_evaluation
from solorl.training.evaluation import Evaluator
from solorl.training.regrading import refuse_other_grades
from solorl.training.run import Context, evaluated_so_far
from solorl.training.session import Session, closing
from solorl.training.setup import Setup
from solorl.training.side_evaluations import NamedSets
from solorl.training.stored_recipes import without_training
from solorl.training.weights import find, opened

logger = logging.getLogger(__name__)


def evaluate_weights(recipe: Recipe, folder: Path, weights: str | None, context: Context) -> dict[str, Any]:
    """Write `eval.jsonl` and `summary.json` for the recipe's model, or for `weights` in its place."""
    recipe = without_training(recipe)
    if weights is None or "://" in weights:
        return _evaluate(recipe, folder, weights, weights, context)
    given = Path(weights).expanduser().resolve()
    if not (saved := find(given)):
        weights = str(_weights_folder(given))
        return _evaluate(recipe, folder, weights, pretrained.weights_digest(weights), context)
    folders.inspect(folder, "evaluation")
    with opened(saved, here=not isinstance(recipe.backend, TinkerSettings)) as ready:
        if ready == saved.folder:
            return _evaluate(recipe, folder, str(ready), pretrained.weights_digest(str(ready)), context)
        name = fingerprint([saved.manifest["identity"], saved.step])
        return _evaluate(recipe, folder, str(ready), name, context, str(given))


def _evaluate(
    recipe: Recipe, folder: Path, weights: str | None, name: str | None, context: Context, origin: str | None = None
) -> dict[str, Any]:
    """`name` tells the weights from all others. `origin` is where they come from, if their folder will not last."""
    with progress.phase("reading the task and the model's files"):
        setup = Setup(recipe, weights=weights, trains=False)
    for note in setup.task.notes:
        logger.warning(note)
    evaluator, checkpoint_id = Evaluator(setup), setup.start_id
    if weights:
        checkpoint_id = fingerprint([checkpoint_id, name])
    identity: dict[str, Any] = {
        "the evaluator": evaluator.id,
        "the weights": checkpoint_id,
        "evaluation.samples": recipe.evaluation.samples,
    }
    if setup.task.adaptations:
        identity[IDENTITY_KEY] = setup.task.adaptations
    if recipe.evaluation.samples:
        identity |= {"sampling.temperature": recipe.sampling.temperature, "seed": recipe.seed}

    session, greedy = Session(recipe.backend, setup.blueprint, context.stop), folder / layout.EVALUATION
    with folders.claim(folder, "evaluation") as stored, closing(session):
        if stored and greedy.exists():
            refuse_changes(folder, changes(stored["identity_parts"], identity))
            if not (folder / layout.SUMMARY).exists():
                refuse_other_grades(setup.task, folder, stored)
        else:
            durable.remove_file(folder / layout.SUMMARY)
            manifest = new_manifest("evaluation", setup.definition, session.call(lambda learner: learner.describe()))
            manifest |= {"identity": fingerprint(identity), "identity_parts": identity, "weights": origin or weights}
            durable.write_json(folder / layout.MANIFEST, manifest)
        with folders.recording_failure(folder, dict):
            with progress.phase("evaluating"):
                rows, sampled = evaluator.run(session, greedy, checkpoint_id, evaluated_so_far), []
                (sets := NamedSets(setup, folder)).run(session, None, checkpoint_id, evaluated_so_far)
            for finding in judge_evaluation(rows, Conditions.of(setup)):
                logger.warning("%s", finding.message)
            if recipe.evaluation.samples:
                on_progress = partial(evaluated_so_far, samples=recipe.evaluation.samples)
                with progress.phase("sampling for pass@k"):
                    sampled = evaluator.run_sampled(
                        session, folder / layout.SAMPLED_EVALUATION, checkpoint_id, on_progress
                    )
            summary = evaluator.summarize(greedy, rows, sampled) | sets.summary(None)
            durable.write_json(folder / layout.SUMMARY, summary)
    return summary


def _weights_folder(given: Path) -> Path:
    folder = given / layout.FINAL if (given / layout.FINAL).is_dir() else given
    if not folder.is_dir() or not any(folder.glob("*.json")) or (folder / layout.MANIFEST).exists():
        raise InputError(
            f"--weights: {given} holds no model or adapter. Give one, or a run, or its best/ or a checkpoint."
        )
    return folder
