"""A whole run in its folder: claim it, catch up, train, evaluate and export."""

import logging
import threading
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from solorl import durable, plugins, progress
from solorl.errors import Diverged, InputError, Stopped
from solorl.store import folder as folders
from solorl.store import layout
from solorl.store.layout import evaluation_path, sampled_path
from solorl.store.manifest import new_manifest
from solorl.store.scores import graded, mean_value, measure
from solorl.training.diagnosis import Conditions, Diagnosis, Finding, judge_evaluation
from solorl.training.evaluation import Rows
from solorl.training.events import Event, Watcher
from solorl.training.loop import Loop
from solorl.training.regrading import refuse_other_grades
from solorl.training.resume import accept_mending, reopen
from solorl.training.rollout_source import RolloutSource
from solorl.training.served import run_session
from solorl.training.session import Session, closing
from solorl.training.setup import Setup
from solorl.training.state import RunState
from solorl.training.stopping import Stop
from solorl.training.warming import Warming
from solorl.training.weights import fill, keep_best

logger = logging.getLogger(__name__)

_MOST_NONFINITE_STEPS = 5


@dataclass(frozen=True)
class Context:
    """What the runs of one command share."""

    stop: Stop = field(default_factory=Stop)
    watch: Watcher = lambda event: None
    untrained: dict[tuple[str, str], Rows] = field(default_factory=dict)
    """Evaluations of untrained models by evaluator and checkpoint, which an experiment needs only once."""
    evaluating_untrained: threading.Lock = field(default_factory=threading.Lock)
    """Runs that go side by side wait for the first one's evaluation."""
    warned: set[tuple[Path | str, str]] = field(default_factory=set)
    """The kinds of warning given so far, by the folder above the run's: an arm's seeds need only one."""


def train_run(setup: Setup, folder: Path, context: Context, start: Path | None = None) -> dict[str, Any]:
    """Start or resume the run in `folder`, and return its summary. `start` is what `Starts.of` gives for it."""
    with progress.phase(run=folder):
        stored = folders.inspect(folder, "run")
        # Without the lock, so that a finished run is left as it is, and can be read-only.
        if stored and (folder / layout.SUMMARY).exists() and (summary := RunState(setup, folder, stored).summary()):
            logger.info("%s is complete.", folder)
            return summary
        with plugins.pinned(), folders.claim(folder, "run") as stored:
            return Run(RunState(setup, folder, stored), context, start).complete()


def evaluated_so_far(done: int, items: int, samples: int = 1) -> None:
    progress.reached(done * samples, items * samples, "items" if samples == 1 else "rollouts")


class Run:
    def __init__(self, state: RunState, context: Context, start: Path | None) -> None:
        self.state, self.context = state, context
        self.setup, self.recipe, self.folder = state.setup, state.setup.recipe, state.folder
        self.journal, self.manifest, self.evaluator = state.journal, state.manifest, state.evaluator
        warm = self.folder / layout.WARM_START
        self.warming = Warming(self.setup, warm, context.stop, start) if self.setup.warm_start else None
        self._untrained = layout.untrained_path(self.folder) if self.warming else evaluation_path(self.folder, 0)
        blueprint, start = (self.warming.blueprint, None) if self.warming else (self.setup.blueprint, start)
        self.session = run_session(
            self.setup, context.stop, self.journal, start, self._restored, state.goes_on, blueprint
        )
        self.session.checkpoints.kept = self.recipe.keep_checkpoints
        self.conditions = Conditions.of(self.setup)
        self._nonfinite_steps, self._resumed = 0, bool(self.manifest.data)

    def complete(self) -> dict[str, Any]:
        self.state.check_curve()
        refuse_other_grades(self.setup.task, self.folder, self.manifest.data)
        if self.state.allowed_changes and self.journal.empty:
            durable.remove_file(layout.untrained_path(self.folder))
        accept_mending(self.state)
        with (
            closing(self.session, lambda status: self._tell("end", status=status)),
            folders.recording_failure(self.folder, self._where),
        ):
            if self.warming:
                self._warm_up(self.warming)
            else:
                self._begin(self.session)
            with self.setup.teacher.opened(self.context.stop) if self.setup.teacher else nullcontext() as teacher:
                self._train(teacher)
            return self._finish()

    def _warm_up(self, warming: Warming) -> None:
        """Begin, evaluate the model as it came, and train it on the demonstrations."""
        due = self.journal.empty and len(durable.read_rows(self._untrained)) < len(self.evaluator.problems)
        if warming.done and not due:
            self._begin(self.session)
            warming.complete()
            return
        with nullcontext() if warming.shared else self.recipe.backend.held():
            with closing(Session(self.recipe.backend, self.setup.blueprint, self.context.stop)) as session:
                self._begin(session)
                if self.journal.empty:
                    rows = self._rows(session, self._untrained, self.setup.untrained_id)
                    name = measure(rows, self.setup.task.rewards.judged)
                    logger.info("Before the warm start: %s %.3f", name, mean_value(rows))
            warming.complete()

    def _begin(self, session: Session) -> None:
        state, backend = self.state, self._open_backend(session)
        reopen(state)
        self.manifest.data = self.manifest.data or new_manifest("run", self.setup.definition, backend)
        self.manifest.follow(self.setup.definition.recipe, backend, self.journal.committed)
        (self.folder / layout.FAILURE).unlink(missing_ok=True)
        durable.write_if_changed(self.folder / layout.METRICS, bytes(state.metrics))
        state.metrics.clear()
        reached = {"step": self.journal.committed, **state.totals.to_json()}
        task = self.setup.task
        meanings = {
            # Without a term that judges, accuracy is only the reward again.
            "judged": task.rewards.judged,
            "needs_ending": self.conditions.needs_ending or self.conditions.masks_truncated,
        }
        curves = state.sets.curves() | ({"validation": dict(state.validation.scores)} if state.validation else {})
        self._tell("start", recipe=self.recipe.to_json(), backend=backend, side_curves=curves, **reached, **meanings)

    def _open_backend(self, session: Session) -> dict[str, Any]:
        """Bad input leaves no folder behind. Any other failure gets a manifest for its record to stand beside."""
        try:
            return session.describe()
        except Exception as error:
            if not self.manifest.data and not isinstance(error, InputError | Stopped):
                self.manifest.data = new_manifest("run", self.setup.definition, {})
                self.manifest.write()
            raise

    def _train(self, teacher: Session | None) -> None:
        self._keep_up()
        diagnosis = Diagnosis(self.conditions, [row["value"] for row in graded(self.state.untrained_rows() or ())])
        source = RolloutSource(self.setup, self.journal, self.session, teacher)
        loop = Loop(source, self.journal, self.session, diagnosis.observe)
        if not self.state.spent():
            self.manifest.raise_format()
            diagnosis.recall(map(self.journal.batch, range(self.journal.committed, 0, -1)))
            self._warn(diagnosis.findings())
        while not self.state.spent():
            self._stop_if_asked()
            record = loop.step(self.journal.committed + 1)
            self.state.totals.add(record)
            durable.append_rows(self.folder / layout.METRICS, [record["metrics"]])
            self._report(record["metrics"])
            self._warn(diagnosis.findings(ended=self.state.spent()))
            self._keep_up()

    def _stop_if_asked(self) -> None:
        try:
            self.context.stop.check()
        except Stopped:
            self.session.checkpoint()
            raise

    def _keep_up(self) -> None:
        """Validate, checkpoint and evaluate the current weights, where that is due and not yet done."""
        self._validate()
        step, spent = self.journal.committed, self.state.spent()
        if (step % self.recipe.checkpoint_every == 0 or spent) and (step or not self.recipe.backend.seeded):
            self.session.checkpoint()
        # Once the next step is under way, this one's evaluation is over.
        if self.state.on_curve(step) and not spent and not self.journal.begun(step + 1):
            self._evaluate()

    def _validate(self) -> None:
        step, validation, spent = self.journal.committed, self.state.validation, self.state.spent()
        if not validation:
            return
        if step not in validation.scores and (spent or step % validation.every == 0):
            with progress.phase("validating"):
                rows = validation.run(self.session, step, self.state.checkpoint_id(), self._evaluating)
            self._tell_score("validated", rows, best_step=validation.best)
        if validation.best_is_due(verify=spent):
            keep_best(self.session, validation.best, self.recipe.loss.type, self.setup.task.chat.tokenizer)

    def _tell_score(self, kind: str, rows: Rows, **data: Any) -> None:
        counts = {"items": len(rows), "ungraded": len(rows) - len(graded(rows))}
        name = measure(rows, self.setup.task.rewards.judged)
        self._tell(kind, step=self.journal.committed, accuracy=mean_value(rows), measure=name, **counts, **data)

    def _evaluate(self) -> Rows:
        step, key = self.journal.committed, (self.evaluator.id, self.state.checkpoint_id())
        rows = self._rows(self.session, evaluation_path(self.folder, step), key[1])
        self._tell_score("evaluated", rows)
        with progress.phase("evaluating"):
            for name, others in self.state.sets.run(self.session, step, key[1], self._evaluating).items():
                self._tell_score("evaluated_set", others, name=name)
        self._warn(judge_evaluation(rows, self.conditions), shared_by="/".join(key))
        return rows

    def _rows(self, session: Session, path: Path, checkpoint_id: str) -> Rows:
        step, key = self.journal.committed, (self.evaluator.id, checkpoint_id)
        with progress.phase("evaluating"), self.context.evaluating_untrained if step == 0 else nullcontext():
            if key in self.context.untrained and not path.exists():
                durable.write_bytes(path, durable.encode_rows(self.context.untrained[key]))
            rows = self.evaluator.run(session, path, checkpoint_id, self._evaluating)
            if step == 0:
                self.context.untrained[key] = rows
        return rows

    def _finish(self) -> dict[str, Any]:
        step, rows, sampled = self.journal.committed, self._evaluate(), []
        if self.recipe.evaluation.samples:
            path = sampled_path(self.folder, step)
            evaluating = partial(self._evaluating, samples=self.recipe.evaluation.samples)
            with progress.phase("sampling for pass@k"):
                sampled = self.evaluator.run_sampled(self.session, path, self.state.checkpoint_id(), evaluating)
        with progress.phase("saving the weights"), durable.write_folder(self.folder / layout.FINAL) as final:
            fill(final, self.session, self.setup.task.chat.tokenizer)
        durable.write_if_changed(self.folder / layout.EVALUATION, durable.encode_rows(rows))
        before = durable.read_rows(self._untrained)
        summary = {
            "steps": step,
            **self.state.totals.to_json(),
            "accuracy_before": mean_value(before) if graded(before) else None,
            **self.evaluator.summarize(evaluation_path(self.folder, step), rows, sampled),
            **self.state.side_summary(),
            **({"warm_start": self.warming.summary()} if self.warming else {}),
            "skipped_rows": self.setup.task.skipped,
            "path": self.manifest.data["backend"].get("path"),
        }
        durable.write_json(self.folder / layout.SUMMARY, summary)
        return summary

    def _report(self, row: dict[str, Any]) -> None:
        self._tell("step", **row)
        self._nonfinite_steps = self._nonfinite_steps + 1 if row["nonfinite_updates"] else 0
        advice = "The last good weights are kept. Check the reward's scale, or lower optimizer.lr."
        if self._nonfinite_steps >= _MOST_NONFINITE_STEPS:
            raise Diverged(f"The loss or gradient was not finite in {self._nonfinite_steps} steps in a row. {advice}")
        if self._nonfinite_steps:
            logger.warning(
                "Step %d: the loss or gradient is not finite, so there is no update. %s", row["step"], advice
            )

    def _warn(self, findings: Iterable[Finding], shared_by: str | None = None) -> None:
        """`shared_by` names evidence that other arms may have too, and that needs one warning for them all."""
        for kind, message in findings:
            keys = {(self.folder.parent, kind), (shared_by or self.folder.parent, kind)}
            if self.context.warned.isdisjoint(keys):
                logger.warning("%s, step %d: %s", self.folder, self.journal.committed, message)
            self.context.warned.update(keys)

    def _restored(self, restore: dict[str, Any]) -> None:
        if self.manifest.data and (self._resumed or restore["cause"] != "resumed"):
            self.manifest.record("restores", **restore | {"cause": folders.without_secrets(restore["cause"])})

    def _where(self) -> dict[str, Any]:
        step = self.journal.committed
        row = self.journal.commitment(step)["metrics"] if step else {}
        return {"steps_done": step, "last_step": {key: row[key] for key in row if key.endswith("seconds")}}

    def _evaluating(self, done: int, items: int, samples: int = 1) -> None:
        if self.journal.committed:
            self._stop_if_asked()
        evaluated_so_far(done, items, samples)

    def _tell(self, kind: Any, /, **data: Any) -> None:
        self.context.watch(Event(kind, self.folder, data))
