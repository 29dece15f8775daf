"""Runs an experiment: preflight, then every arm and seed, then the verdict."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any

from solorl import durable, plugins, progress
from solorl.errors import InputError, RunError, Stopped
from solorl.experiments.evidence import judge, run_folder
from solorl.experiments.plan import Plan, make_plan, record_plan
from solorl.experiments.preflight import preflight, require_passed
from solorl.experiments.starts import Starts
from solorl.records import fingerprint
from solorl.training import folder as folders
from solorl.training.manifest import reward_failed_in
from solorl.training.recipe import Recipe
from solorl.training.rewinding import accept_mending
from solorl.training.run import Context, train_run
from solorl.training.setup import Setup
from solorl.training.standing import Standing

logger = logging.getLogger(__name__)


def run_experiment(recipe: Recipe, folder: Path, context: Context) -> dict[str, Any]:
    """Start or resume the experiment in `folder`, and return its verdict."""
    stored = folders.inspect(folder, "experiment")
    with progress.phase("reading the task and the model's files"):
        plan = make_plan(recipe)
    for note in dict.fromkeys(note for runs in plan.setups.values() for note in runs[0].workload.notes):
        logger.warning(note)
    # Seed by seed, so that an experiment that is stopped early has tried every arm.
    runs = {
        run_folder(folder, arm, seed): setups[index]
        for index, seed in enumerate(plan.seeds)
        for arm, setups in plan.setups.items()
    }
    # Without the lock, so that a finished experiment is left as it is, and can be read-only.
    verdict = durable.read_derived(folder / "verdict.json")
    if verdict and _is_done(plan, stored, runs, _survey(runs, context)) and verdict == judge(folder):
        logger.info("%s is complete.", folder)
        return verdict
    with plugins.pinned(), folders.claim(folder, "experiment") as stored:
        _reopen(folder, plan, stored, runs, context)
        with _undone_if_refused(folder, stored), folders.recording_failure(folder, dict), recipe.backend.held():
            starts = Starts(folder / ".starts", context.stop)
            if recipe.experiment.preflight:
                _check_once(folder, plan, starts, context)
            backends = [setups[0].recipe.backend for setups in plan.setups.values()]
            _train_all(runs, starts, context, min(backend.side_by_side(len(runs)) for backend in backends))
            with progress.phase("comparing the arms"):
                verdict = judge(folder)
            durable.write_json(folder / "verdict.json", verdict)
    return verdict


@contextmanager
def _undone_if_refused(folder: Path, stored: dict[str, Any] | None) -> Iterator[None]:
    """Some bad input, such as missing weights, shows only when a backend opens. It too leaves nothing behind."""
    try:
        yield
    except InputError:
        if not stored and not any(folder.glob("*/seed-*")):
            durable.remove_folder(folder / ".starts")
            for name in (folders.FAILURE, "preflight.json", "plan.json"):
                durable.remove_file(folder / name)
        raise


def _survey(runs: dict[Path, Setup], context: Context) -> list[Standing]:
    """The runs that have begun. Bad input for any of them is refused here, before anything is written."""
    standings, reward_failed = [], any(map(reward_failed_in, runs))
    for path, setup in runs.items():
        with suppress(durable.Damaged):  # it fails that run in its turn, and costs the others nothing
            if manifest := folders.inspect(path, "run"):
                standings.append(standing := Standing(setup, path, manifest, reward_failed))
                if not standing.mended and (rows := standing.untrained_rows()):
                    context.untrained.setdefault((standing.evaluator.id, setup.start_id), rows)
    return standings


def _is_done(plan: Plan, stored: dict[str, Any] | None, runs: dict[Path, Setup], standings: list[Standing]) -> bool:
    same_plan = stored is not None and stored.get("hash") == fingerprint(plan.terms)
    return same_plan and len(standings) == len(runs) and all(standing.summary() for standing in standings)


def _reopen(folder: Path, plan: Plan, stored: dict[str, Any] | None, runs: dict[Path, Setup], context: Context) -> None:
    """The verdict goes first, so that no kill leaves it beside a plan or a run that it is not of."""
    standings = _survey(runs, context)
    if not _is_done(plan, stored, runs, standings):
        durable.remove_file(folder / "verdict.json")
        durable.remove_file(folder / "report.html")
    record_plan(folder, plan, stored)
    # Every run takes on a mended reward before any trains, since training clears the failure that allows it.
    for standing in standings:
        if standing.mended:
            with folders.claim(standing.folder, "run"):
                accept_mending(standing)


def _check_once(folder: Path, plan: Plan, starts: Starts, context: Context) -> None:
    path = folder / "preflight.json"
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
            train_run(runs[path], path, context, None if (path / "summary.json").exists() else starts.of(runs[path]))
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
