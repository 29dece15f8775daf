"""Runs an experiment: preflight, then every arm and seed, then the verdict."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from itertools import pairwise
from pathlib import Path
from typing import Any

from solorl import durable, plugins, progress
from solorl.errors import InputError, RunError, Stopped
from solorl.experiments.evidence import is_settled, judge, judge_look, looks_of
from solorl.experiments.pace import time_to_accuracy
from solorl.experiments.plan import Plan, make_plan, record_plan
from solorl.preflight.run import preflight, require_passed
from solorl.recipes.recipe import Recipe
from solorl.records import fingerprint
from solorl.store import folder as folders
from solorl.store import layout
from solorl.store.manifest import reward_failed_in
from solorl.training.regrading import refuse_other_grades
from solorl.training.resume import accept_mending
from solorl.training.run import Context, train_run
from solorl.training.setup import Setup, introduce
from solorl.training.starts import Starts
from solorl.training.state import RunState

logger = logging.getLogger(__name__)


def run_experiment(recipe: Recipe, folder: Path, context: Context) -> dict[str, Any]:
    """Start or resume the experiment in `folder`, and return its verdict."""
    stored = folders.inspect(folder, "experiment")
    with progress.phase("reading the task and the model's files"):
        plan = make_plan(recipe)
    introduce([setups[0] for setups in plan.setups.values()])
    # Without the lock, so that a finished experiment is left as it is, and can be read-only.
    verdict = durable.read_derived(folder / layout.VERDICT)
    if verdict and _is_done(folder, plan, stored, _survey(plan.runs(folder), context)) and verdict == judge(folder):
        logger.info("%s is complete.", folder)
        return verdict
    with plugins.pinned(), folders.claim(folder, "experiment") as stored:
        record = _reopen(folder, plan, stored, context)
        with _undone_if_refused(folder, stored), folders.recording_failure(folder, dict), recipe.backend.held():
            starts = Starts(folder / layout.STARTS, context.stop)
            if recipe.experiment.preflight:
                _check_once(folder, plan, starts, context)
            verdict = _train_until_settled(folder, plan, record, starts, context)
            with progress.phase("comparing the arms"):
                if pace := time_to_accuracy(folder, plan.terms, verdict):
                    durable.write_json(folder / layout.PACE, pace)
            durable.write_json(folder / layout.VERDICT, verdict)
    return verdict


def _train_until_settled(
    folder: Path, plan: Plan, record: dict[str, Any], starts: Starts, context: Context
) -> dict[str, Any]:
    backends = [setups[0].recipe.backend for setups in plan.setups.values()]
    for done, seeds in pairwise([0, *looks_of(plan.terms)]):
        if done:
            logger.info("A comparison is inconclusive after %d seeds, so the experiment goes on to %d.", done, seeds)
        runs = plan.runs(folder, plan.seeds[done:seeds])
        _train_all(runs, starts, context, min(backend.side_by_side(len(runs)) for backend in backends))
        with progress.phase("comparing the arms"):
            if is_settled(verdict := judge_look(folder, record, seeds)):
                break
    return verdict


@contextmanager
def _undone_if_refused(folder: Path, stored: dict[str, Any] | None) -> Iterator[None]:
    """Some bad input, such as missing weights, shows only when a backend opens. It too leaves nothing behind."""
    try:
        yield
    except InputError:
        if not stored and not layout.run_folders(folder):
            durable.remove_folder(folder / layout.STARTS)
            for name in (layout.FAILURE, layout.PREFLIGHT, layout.PLAN):
                durable.remove_file(folder / name)
        raise


def _survey(runs: dict[Path, Setup], context: Context) -> list[RunState]:
    """The runs that have begun. Bad input for any of them is refused here, before anything is written."""
    states, reward_failed = [], any(map(reward_failed_in, runs))
    for path, setup in runs.items():
        with suppress(durable.Damaged):  # it fails that run in its turn, and costs the others nothing
            if manifest := folders.inspect(path, "run"):
                states.append(state := RunState(setup, path, manifest, reward_failed))
                if not state.allowed_changes and (rows := state.untrained_rows()):
                    context.untrained.setdefault((state.evaluator.id, setup.start_id), rows)
    return states


def _is_done(folder: Path, plan: Plan, stored: dict[str, Any] | None, states: list[RunState]) -> bool:
    if stored is None or stored.get("hash") != fingerprint(plan.terms):
        return False
    seeds = durable.read_derived(folder / layout.VERDICT).get("seeds", plan.seeds)
    return plan.runs(folder, seeds).keys() <= {state.folder for state in states if state.summary()}


def _reopen(folder: Path, plan: Plan, stored: dict[str, Any] | None, context: Context) -> dict[str, Any]:
    """Returns `plan.json`. The verdict goes first, so that no kill leaves it beside a plan or a run it is not of."""
    states = _survey(plan.runs(folder), context)
    if not _is_done(folder, plan, stored, states):
        for state in states:
            refuse_other_grades(state.setup.task, state.folder, state.manifest.data)
        for name in (layout.VERDICT, layout.PACE, layout.REPORT):
            durable.remove_file(folder / name)
    record = record_plan(folder, plan, stored)
    # Every run takes on a mended reward before any trains, since training clears the failure that allows it.
    for state in states:
        if state.allowed_changes:
            with folders.claim(state.folder, "run"):
                accept_mending(state)
    return record


def _check_once(folder: Path, plan: Plan, starts: Starts, context: Context) -> None:
    path = folder / layout.PREFLIGHT
    earlier = durable.read_derived(path)
    if not (earlier.get("passed") and earlier.get("arms") == plan.terms["arms"]):
        logger.info("Preflight, in its short form.")
        result = preflight(plan.setups, starts, context.stop, short=True)
        durable.write_json(path, result | {"arms": plan.terms["arms"]})
        require_passed(result, " To train all the same, set experiment.preflight=false.")


def _train_all(runs: dict[Path, Setup], starts: Starts, context: Context, at_once: int) -> None:
    """A run that fails costs the others nothing."""
    failures: dict[Path, Exception] = {}

    def attempt(path: Path) -> None:
        context.stop.check()
        try:
            train_run(runs[path], path, context, None if (path / layout.SUMMARY).exists() else starts.of(runs[path]))
        except Stopped:
            raise
        except Exception as error:
            logger.error("%s failed: %s", path, error)
            failures[path] = error

    if at_once == 1:
        for path in runs:
            attempt(path)
    else:
        pool = ThreadPoolExecutor(at_once)
        try:
            attempts = [pool.submit(copy_context().run, attempt, path) for path in runs]
            wait(attempts)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # a second Ctrl-C waits for no thread
        for done in attempts:
            done.result()
    if failures:
        path, error = next(iter(failures.items()))
        kind = InputError if all(isinstance(each, InputError) for each in failures.values()) else RunError
        raise kind(
            f"{len(failures)} of {len(runs)} runs failed, so there is no verdict. {path}: {error}\n"
            "The others keep their work: mend the cause, and run the same command again."
        ) from error
