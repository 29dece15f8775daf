"""Trains a warm start in a folder of its own, which has a journal and checkpoints as a run's does."""

import logging
import math
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from solorl import durable, progress
from solorl.backends.settings import Blueprint
from solorl.errors import Diverged, Stopped
from solorl.store import layout
from solorl.store.checkpoints import is_sound, write_checkpoint
from solorl.store.journal import Journal
from solorl.store.scores import graded, mean_value
from solorl.training.loop import Loop
from solorl.training.session import RunSession, closing
from solorl.training.setup import Setup
from solorl.training.stopping import Stop

logger = logging.getLogger(__name__)

_NAME = "identity"
_METRICS = (
    "step",
    "epoch",
    "demonstrations",
    "trained_tokens",
    "loss",
    "gradient_norm",
    "lr",
    "computed_tokens",
    "seconds",
)
_LOGGED_STEPS = 20


class Warming:
    def __init__(self, setup: Setup, folder: Path, stop: Stop, shared: Path | None = None) -> None:
        """`shared` is the folder of the same warm start in an experiment or a sweep, where it is done."""
        assert setup.warm_start
        self.setup, self.source, self.folder, self.stop = setup, setup.warm_start, folder, stop
        self.weights, self.shared = folder / layout.WARM_WEIGHTS, shared

    @property
    def blueprint(self) -> Blueprint:
        """Of what follows: it has a new optimizer, and these weights as the reference of a KL penalty."""
        return replace(self.setup.blueprint, weights=str(self.weights))

    @property
    def _is_ours(self) -> bool:
        """A run that failed before its first step may go on with other settings."""
        return durable.holds(self.folder / _NAME, self.setup.start_id.encode())

    @property
    def done(self) -> bool:
        return self._is_ours and is_sound(self.weights)

    def complete(self) -> None:
        if self.shared and not self.done:
            with durable.write_folder(self.folder) as partial:
                shutil.copytree(self.shared, partial, dirs_exist_ok=True)
        if not self.done:
            with progress.phase("warm start"):
                self._train()
        if self.setup.recipe.backend.seeded:  # the journal can make the weights again
            durable.remove_folder(self.folder / layout.CHECKPOINTS)

    def _train(self) -> None:
        recipe, steps = self.setup.recipe, self.source.steps
        if not self._is_ours:
            durable.remove_folder(self.folder)
            durable.write_bytes(self.folder / _NAME, self.setup.start_id.encode())
        journal, metrics = Journal(self.folder), self.folder / layout.METRICS
        journal.verify()
        durable.write_bytes(metrics, durable.encode_rows(_rows(journal)))
        blueprint = replace(self.setup.blueprint, longest=self.source.demonstrations.longest)
        with closing(session := RunSession(recipe.backend, blueprint, self.stop, journal, None, lambda restore: None)):
            loop = Loop(self.source, journal, session)
            session.call(lambda learner: learner.describe())  # loading is no part of a step's seconds
            while (done := journal.committed) < steps:
                progress.reached(done, steps, "steps")
                if done % recipe.checkpoint_every == 0 and (done or not recipe.backend.seeded):
                    session.checkpoint()
                try:
                    self.stop.check()
                except Stopped:
                    session.checkpoint()
                    raise
                record = loop.step(done + 1)
                durable.append_rows(metrics, [_row(record)])
                self._report(record["metrics"])
            with progress.phase("saving the weights"):
                write_checkpoint(self.weights, lambda partial: session.call(lambda learner: learner.export(partial)))

    def _report(self, row: dict[str, Any]) -> None:
        step, steps = row["step"], self.source.steps
        if row["nonfinite_updates"]:
            raise Diverged(
                f"In step {step} of the warm start, the loss or gradient was not finite. Lower warm_start.lr."
            )
        if step in (1, steps) or step % math.ceil(steps / _LOGGED_STEPS) == 0:
            logger.info("Warm start: step %d/%d  loss %.3f", step, steps, row["loss"])

    def summary(self) -> dict[str, Any]:
        rows = _rows(Journal(self.folder))
        totals = {key: sum(row[key] for row in rows) for key in ("trained_tokens", "computed_tokens")}
        counts = {"steps": len(rows), "demonstrations": len(self.source.demonstrations.examples)}
        after = durable.read_rows(layout.evaluation_path(self.folder.parent, 0))
        losses = {"first_loss": rows[0]["loss"], "last_loss": rows[-1]["loss"]}
        return counts | totals | losses | {"accuracy": mean_value(after) if graded(after) else None}


def _row(record: dict[str, Any]) -> dict[str, Any]:
    return {key: record["metrics"][key] for key in _METRICS}


def _rows(journal: Journal) -> list[dict[str, Any]]:
    return [_row(journal.commitment(step)) for step in range(1, journal.committed + 1)]
