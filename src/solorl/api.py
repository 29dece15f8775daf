"""What the commands do, for Python. A recipe is a path, a built-in name, a dict or a `Recipe`."""

import logging
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from solorl import codehash, progress
from solorl.algorithms.baselines import Baseline
from solorl.errors import InputError, RunError
from solorl.experiments.compare import run_experiment
from solorl.experiments.plan import arm_setups
from solorl.experiments.sweep import run_sweep
from solorl.models import publishing
from solorl.preflight.run import preflight
from solorl.recipes.loading import Overrides, RecipeSource, arm_recipe, load_recipe
from solorl.recipes.recipe import NOTHING_TO_TRAIN, Recipe
from solorl.reporting.callbacks import Callbacks
from solorl.reporting.model_card import model_card
from solorl.reporting.progress import Display
from solorl.reporting.reading import read_study
from solorl.reporting.trackers import Trackers, require_installed
from solorl.reporting.upkeep import Reports
from solorl.results import CheckResult, ExperimentResult, RunResult, SweepResult
from solorl.store import folder as folders
from solorl.tasks.rewards.patience import heeding
from solorl.tasks.task import Task
from solorl.training.evaluate import evaluate_weights
from solorl.training.events import Event, Watcher
from solorl.training.export import export_run, summary_at, to_export
from solorl.training.run import Context, train_run
from solorl.training.setup import Setup, introduce
from solorl.training.starts import Starts
from solorl.training.stopping import Stop
from solorl.training.stored_recipes import recipe_to_evaluate
from solorl.training.weights import find

logger = logging.getLogger(__name__)

Folder = str | os.PathLike[str]
RewardFunctions = Callable[..., Any] | Sequence[str | Callable[..., Any]]


@contextmanager
def _contained() -> Iterator[None]:
    """Users' code of any kind neither ends the caller's program nor leaves it in another folder."""
    try:
        with chdir(os.curdir):
            yield
    except SystemExit as error:
        frames = traceback.extract_tb(error.__traceback__)
        # Not the library that stands in for `sys.exit`, as W&B does.
        place = next(frame for frame in reversed(frames) if frame.name != "exit" and not frame.filename.startswith("<"))
        raise RunError(
            f"{place.filename}, line {place.lineno}: {place.name} raised SystemExit({error.code!r}) before the work "
            "was done. Remove the call that exits, and run the same command again."
        ) from error


@_contained()
def train(
    recipe: RecipeSource,
    out: Folder,
    overrides: Overrides = (),
    *,
    rewards: RewardFunctions | None = None,
    task: Task | None = None,
    baseline: Baseline | None = None,
    quiet: bool = False,
) -> RunResult:
    """Train one run in `out`. The same call again resumes it, or changes nothing if it is complete.

    `overrides` maps dotted keys to values, as in `{"optimizer.lr": 1e-4}`. `rewards`, `task` and `baseline` take the
    place of the recipe's own. `quiet` shows warnings only.
    """
    loaded = _as_begun(folder := _fixed(out), _load(recipe, overrides, rewards, task, baseline))
    if not (loaded.steps or loaded.warm_start.on):  # its arms might train, so the recipe itself lets this pass
        raise InputError(f"{NOTHING_TO_TRAIN}.")
    require_installed(loaded.trackers)
    with _reporting(loaded, folder, quiet) as context:
        folders.inspect(folder, "run")
        with progress.phase("reading the task and the model's files"):
            setup = _noted(Setup(loaded))
        return RunResult(_folder(out), train_run(setup, folder, context), setup.task.own)


@_contained()
def compare(
    recipe: RecipeSource,
    out: Folder,
    overrides: Overrides = (),
    *,
    rewards: RewardFunctions | None = None,
    task: Task | None = None,
    baseline: Baseline | None = None,
    quiet: bool = False,
) -> ExperimentResult:
    """Train every arm and seed at equal budget, and decide. It resumes, and takes its arguments, as `train` does.

    An arm's own keys win over `overrides`, `rewards`, `task` and `baseline`.
    """
    loaded = _as_begun(folder := _fixed(out), _load(recipe, overrides, rewards, task, baseline))
    require_installed(_trackers_of_arms(loaded))
    with _reporting(loaded, folder, quiet) as context:
        return ExperimentResult(_folder(out), run_experiment(loaded, folder, context))


@_contained()
def sweep(
    recipe: RecipeSource,
    out: Folder,
    overrides: Overrides = (),
    *,
    rewards: RewardFunctions | None = None,
    task: Task | None = None,
    baseline: Baseline | None = None,
    quiet: bool = False,
) -> SweepResult:
    """Try the values of `[sweep]` on validation problems. It resumes, and takes its arguments, as `train` does."""
    loaded = _as_begun(folder := _fixed(out), _load(recipe, overrides, rewards, task, baseline))
    require_installed(loaded.trackers)
    with _reporting(loaded, folder, quiet) as context:
        return SweepResult(_folder(out), run_sweep(loaded, folder, context))


@_contained()
def evaluate(
    recipe: RecipeSource,
    out: Folder,
    overrides: Overrides = (),
    *,
    weights: Folder | None = None,
    rewards: RewardFunctions | None = None,
    task: Task | None = None,
    quiet: bool = False,
) -> RunResult:
    """Evaluate the recipe's model, or `weights`: a run, a checkpoint, an adapter, a model or a `tinker://` path.

    A run's folder, its `best/` or a checkpoint can stand as `recipe`, for those weights under the run's own recipe.
    """
    folder = _fixed(out)
    if isinstance(recipe, str | os.PathLike) and (saved := find(_folder(recipe))):
        weights = weights or _fixed(recipe)
        loaded = recipe_to_evaluate(saved, overrides, _own(rewards, task, None))
    else:
        loaded = _load(recipe, overrides, rewards, task, None)
    with _reporting(loaded, folder, quiet) as context:
        return RunResult(
            _folder(out), evaluate_weights(loaded, folder, (weights and os.fspath(weights)) or None, context)
        )


@_contained()
def check(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    rewards: RewardFunctions | None = None,
    task: Task | None = None,
    baseline: Baseline | None = None,
    quiet: bool = False,
) -> CheckResult:
    """Run preflight and a three-step pilot of each arm, or of the one run, and leave no files."""
    loaded = _load(recipe, overrides, rewards, task, baseline)
    require_installed(_trackers_of_arms(loaded) if loaded.arms else loaded.trackers)
    with _context(loaded, None, quiet) as context, tempfile.TemporaryDirectory(prefix="solorl-check-") as scratch:
        with progress.phase("reading the task and the model's files"):
            setups = arm_setups(loaded, loaded.experiment.seeds or [loaded.seed]) or {"run": [Setup(loaded)]}
        _noted(next(iter(setups.values()))[0])
        with loaded.backend.held():
            return CheckResult(**preflight(setups, Starts(Path(scratch), context.stop), context.stop, short=False))


@_contained()
def export(run: Folder, out: Folder, *, push_to_hub: str | None = None) -> Path:
    """Write a run's weights as a plain transformers model, with its tokenizer and a model card, and return `out`.

    `run` is a run's folder, finished or not, or its `final/`, its `best/` or a checkpoint. `out` must be new or empty.
    `push_to_hub` names a repository to upload it to, as `owner/name`.
    """
    saved, folder = to_export(_folder(run)), _folder(out)
    if push_to_hub is not None:
        publishing.check_name(push_to_hub)
    (files,) = read_study(saved.run).runs
    export_run(saved, folder, partial(model_card, replace(files, summary=summary_at(saved))))
    if push_to_hub is not None:
        publishing.push(folder, push_to_hub)
    return folder


def _load(recipe: RecipeSource, overrides: Overrides, rewards: Any, task: Any, baseline: Any) -> Recipe:
    return load_recipe(recipe, overrides, _own(rewards, task, baseline))


def _as_begun(folder: Path, recipe: Recipe) -> Recipe:
    """A folder goes on with the defaults that it began with."""
    edition = recipe.defaults if "defaults" in recipe.model_fields_set else folders.defaults_of(folder)
    return recipe.model_copy(update={"defaults": edition or recipe.defaults})


def _own(rewards: Any, task: Any, baseline: Any) -> dict[str, Any]:
    own = {"task.rewards": rewards, "task.type": task, "baseline.type": baseline}
    changes = {key: value for key, value in own.items() if value is not None}
    if task is not None:
        changes["task.name"] = None
    return changes


def _folder(out: Folder) -> Path:
    return Path(out).expanduser()


def _fixed(out: Folder) -> Path:
    """Taken before any of the user's code is loaded, since that may change the working folder."""
    return _folder(out).absolute()


def _noted(setup: Setup) -> Setup:
    introduce([setup])
    return setup


def _trackers_of_arms(recipe: Recipe) -> list[str]:
    return [name for arm in recipe.arms for name in arm_recipe(recipe, arm, recipe.seed).trackers]


@contextmanager
def _reporting(recipe: Recipe, folder: Path, quiet: bool) -> Iterator[Context]:
    reports = Reports(folder)
    with (
        codehash.using_version(folders.code_hashes(folder)),
        _context(recipe, folder, quiet, Trackers(folder), reports, Callbacks(recipe.callbacks)) as context,
        reports.kept(),
    ):
        yield context


@contextmanager
def _context(recipe: Recipe, folder: Path | None, quiet: bool, *watchers: Watcher) -> Iterator[Context]:
    with Display(folder, quiet).showing() as display, Stop(recipe.max_seconds).on_signals() as stop:

        def watch(event: Event) -> None:
            display(event)
            for watcher in watchers:
                watcher(event)

        with heeding(lambda: stop.reason if stop.reason in ("SIGINT", "SIGTERM") else None):
            yield Context(stop, watch)
