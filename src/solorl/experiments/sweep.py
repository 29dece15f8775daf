"""Runs a sweep: all trials train a little, the better half goes on, and so on to the full length."""

import logging
import math
from pathlib import Path
from typing import Any

from solorl import codehash, durable, plugins, progress
from solorl.errors import Diverged, InputError, RunError
from solorl.experiments.trials import Trial, in_words, make_trials, round_shares
from solorl.recipes.loading import as_given
from solorl.recipes.recipe import Recipe
from solorl.store import folder as folders
from solorl.store import layout
from solorl.store.formats import FORMATS
from solorl.training.run import Context, train_run
from solorl.training.setup import introduce
from solorl.training.starts import Starts

logger = logging.getLogger(__name__)

Row = dict[str, Any]


def run_sweep(recipe: Recipe, folder: Path, context: Context) -> dict[str, Any]:
    """Start or resume the sweep in `folder`, and return its `sweep.json`."""
    stored = folders.inspect(folder, "sweep")
    with progress.phase("reading the task and the model's files"):
        trials = make_trials(recipe)
    introduce([trial.setup for trial in trials])
    plan = _plan(recipe, trials, stored, folder)
    # Without the lock, so that a finished sweep is left as it is, and can be read-only.
    if (result := _result(plan))["best"] and result == durable.read_derived(folder / layout.SWEEP):
        logger.info("%s is complete.", folder)
        return result
    with plugins.pinned(), folders.claim(folder, "sweep") as stored, recipe.backend.held():
        plan = _plan(recipe, trials, stored, folder)
        _record(folder, plan)
        with folders.recording_failure(folder, dict):
            while job := _next_job(plan):
                index, share = job
                plan["trials"][index] |= _train(trials[index], share, plan["trials"][index], folder, context)
                _record(folder, plan)
            if not (result := _result(plan))["best"]:
                raise RunError(
                    "Every trial diverged. Check the reward's scale, or lower optimizer.lr in another --out."
                )
    return result


def _plan(recipe: Recipe, trials: list[Trial], stored: dict[str, Any] | None, folder: Path) -> dict[str, Any]:
    """The stored plan, with its scores so far, or a new one. Until there is a score, the recipe may change."""
    if stored and any(row["rounds"] or "error" in row for row in stored["trials"]):
        if [row["identity"] for row in stored["trials"]] != [trial.identity for trial in trials]:
            raise InputError(
                f"{folder} was started with other values, settings or data, and its trials were ranked by them. "
                "Undo that to resume it, or choose another --out."
            )
        return stored
    return {
        "format": FORMATS["sweep"],
        "kind": "sweep",
        "created": folders.now(),
        "recipe": recipe.to_json(),
        "given": as_given(recipe),
        "code_hashes": codehash.version_in_use(),
        "shares": round_shares(len(trials)),
        "trials": [
            {"name": trial.name, "settings": trial.settings, "identity": trial.identity, "rounds": []}
            for trial in trials
        ],
    }


def _record(folder: Path, plan: dict[str, Any]) -> None:
    durable.write_json(folder / layout.PLAN, plan)
    durable.write_json(folder / layout.SWEEP, _result(plan))


def _train(trial: Trial, share: float, row: Row, folder: Path, context: Context) -> Row:
    """What a round adds to the trial's row. Only divergence is the trial's own fault; other errors end the command."""
    context.stop.check()
    logger.info("%s: %s, to %.3g%% of its length.", trial.name, in_words(trial.settings), 100 * share)
    run = folder / trial.name
    try:
        warmed = Starts(folder / layout.STARTS, context.stop).of(trial.setup) if trial.setup.warm_start else None
        summary = train_run(trial.cut_to(share), run, context, warmed)
        if any(row["nonfinite_updates"] for row in durable.read_rows(run / layout.METRICS)[-1:]):
            raise Diverged(f"The loss or gradient was not finite in step {summary['steps']}.")
    except Diverged as error:
        logger.warning("%s diverged, and the sweep goes on without it. %s", trial.name, error)
        return {"error": str(error), "steps": len(durable.read_rows(run / layout.METRICS))}
    return {"rounds": [*row["rounds"], {"steps": summary["steps"], "score": summary["accuracy"]}]}


def _ranked(rows: list[Row], number: int) -> list[int]:
    """Those with a score in this round, the best first. Ties go by the rounds before, and then to the earlier trial."""
    scored = [index for index, row in enumerate(rows) if len(row["rounds"]) > number and "error" not in row]
    return sorted(scored, key=lambda index: [-each["score"] for each in rows[index]["rounds"][number::-1]])


def _next_job(plan: dict[str, Any]) -> tuple[int, float] | None:
    """A trial, and the share of its length to train it to. A trial that diverges gives its place to the next best."""
    rows = plan["trials"]
    for number, share in enumerate(plan["shares"]):
        going = _ranked(rows, number - 1)[: math.ceil(len(rows) / 2**number)] if number else range(len(rows))
        for index in sorted(going):
            if len(rows[index]["rounds"]) == number and "error" not in rows[index]:
                return index, share
    return None


def _result(plan: dict[str, Any]) -> dict[str, Any]:
    rows, rounds, over = plan["trials"], len(plan["shares"]), _next_job(plan) is None
    best: Row = next((rows[index] for index in _ranked(rows, rounds - 1) if over), {})

    def outcome(row: Row) -> Row:
        if "error" in row:
            return {"status": "failed", "steps": row["steps"], "score": None, "error": row["error"]}
        status = "finished" if len(row["rounds"]) == rounds else "dropped" if over else "not finished"
        return {"status": status, **(row["rounds"][-1] if row["rounds"] else {"steps": 0, "score": None})}

    return {
        "best": best.get("settings"),
        "best_trial": best.get("name"),
        "trials": [{key: row[key] for key in ("name", "settings", "rounds")} | outcome(row) for row in rows],
    }
