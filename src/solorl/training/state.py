"""Where a run's folder stands, read without writing: whether a recipe may resume it, and whether it is complete."""

import logging
from pathlib import Path
from typing import Any

from solorl import durable
from solorl.errors import InputError
from solorl.models import checksums
from solorl.recipes.identity import changes, mends_reward, refuse_changes
from solorl.records import fingerprint
from solorl.store import layout
from solorl.store.checkpoints import Checkpoints
from solorl.store.journal import Journal
from solorl.store.layout import evaluation_path
from solorl.store.manifest import Manifest, reward_failed_in
from solorl.training.evaluation import Evaluator, Rows
from solorl.training.metrics import Totals
from solorl.training.regrading import refuse_other_answers
from solorl.training.setup import Setup
from solorl.training.side_evaluations import NamedSets
from solorl.training.validation import Validation

logger = logging.getLogger(__name__)


class RunState:
    """Making one refuses a changed identity, a damaged journal, and a recipe that asks for less than is done."""

    def __init__(self, setup: Setup, folder: Path, stored: dict[str, Any] | None, reward_failed: bool = False) -> None:
        """`reward_failed` says that a reward failed in another run of the experiment, and so may be mended here too."""
        self.setup, self.folder, self.evaluator = setup, folder, Evaluator(setup)
        # Read before the journal, so that neither is ahead of it while another process trains here.
        reached = max([self._logged_steps(), *Checkpoints(folder).steps()])
        self.journal = Journal(folder, setup.recipe.loss.type, overlapped=setup.recipe.sampler.lag > 0)
        self.manifest = Manifest(folder, stored or {})
        self.journal.verify(reached)
        self.allowed_changes = self._allowed_changes(reward_failed) if stored else {}
        self.sets = NamedSets(setup, folder)
        self.validation = Validation(setup, folder) if setup.recipe.evaluation.validates else None
        self.totals, self.metrics = Totals(), bytearray()
        for step in range(1, self.journal.committed + 1):
            if self.spent(step - 1):
                raise InputError(
                    f"{folder} has trained {self.journal.committed} steps, more than the recipe now asks for. "
                    "Raise steps or budget.amount again, or choose another --out."
                )
            self.totals.add(record := self.journal.commitment(step))
            self.metrics += durable.encode_rows([record["metrics"]])

    def _allowed_changes(self, reward_failed: bool) -> dict[str, str]:
        """Refuse a changed identity, except the mending of whatever made the run fail."""
        stored, current = self.manifest.data["identity_parts"], self.setup.identity
        changed = changes(stored, current)
        never_began = self.journal.empty and (self.folder / layout.FAILURE).exists()
        reward_failed = reward_failed or reward_failed_in(self.folder)
        if not never_began and not (reward_failed and mends_reward(stored, current, changed)):
            refuse_other_answers(self.setup.task, self.folder, self.manifest.data, changed)
            refuse_changes(self.folder, changed)
        return changed

    def _logged_steps(self) -> int:
        """The last step that `metrics.jsonl` shows. The file is rebuilt from the journal, so its damage is no error."""
        path = self.folder / layout.METRICS
        lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
        return len(lines) if lines and lines[-1].startswith(b'{"step": %d,' % len(lines)) else 0

    def spent(self, steps: int | None = None) -> bool:
        """Whether training is over, by default at the last commit."""
        recipe = self.setup.recipe
        if steps is None and self.validation and self.validation.out_of_patience(self.journal.committed):
            return True
        if recipe.budget.amount is not None:
            return getattr(self.totals, recipe.budget.unit) >= recipe.budget.amount
        return (self.journal.committed if steps is None else steps) >= recipe.steps

    def goes_on(self) -> bool:
        """Whether a step will follow the one under way, if that costs what the others did."""
        recipe, done = self.setup.recipe, self.journal.committed
        if recipe.budget.amount is None:
            return not self.spent(done + 1)
        return done > 0 and getattr(self.totals, recipe.budget.unit) * (done + 1) < recipe.budget.amount * done

    def checkpoint_id(self) -> str:
        step = self.journal.committed
        return fingerprint([self.manifest.data["identity"], step]) if step else self.setup.start_id

    def on_curve(self, step: int) -> bool:
        """Whether a run that goes past this step evaluates there."""
        every = self.setup.recipe.evaluation.every
        return step == 0 or (every > 0 and step % every == 0)

    def untrained_rows(self) -> Rows | None:
        """The whole evaluation before training, if this evaluator made it."""
        rows = durable.read_rows(evaluation_path(self.folder, 0))
        whole = len(rows) == len(self.evaluator.problems)
        return rows if whole and all(row.get("evaluator_id") == self.evaluator.id for row in rows) else None

    def summary(self) -> dict[str, Any] | None:
        """The summary of a complete run, or None if there is anything left to do or to write again."""
        folder, summary = self.folder, durable.read_derived(self.folder / layout.SUMMARY)
        if self.allowed_changes or not self.spent() or summary.get("steps") != self.journal.committed:
            return None
        rows = self.evaluator.stored(folder / layout.EVALUATION, self.checkpoint_id())
        complete = (
            len(rows) == len(self.evaluator.problems)
            and set(summary.get("accuracy_by", ())) == set(self.setup.recipe.evaluation.by)
            and all(summary.get(key) == value for key, value in self.side_summary().items())
            and not (self.validation and self.validation.best_is_due(verify=True))
            and any((folder / layout.FINAL).glob("*"))
            and durable.holds(folder / layout.EVALUATION, durable.encode_rows(rows))
            and durable.holds(folder / layout.METRICS, self.metrics)
        )
        if complete and (damaged := checksums.first_damaged(folder / layout.FINAL)):
            logger.warning("%s is damaged, so %s/ is written again from the checkpoint.", damaged, layout.FINAL)
            return None
        return summary if complete else None

    def side_summary(self) -> dict[str, Any]:
        """What the named sets and the validations add to the summary."""
        step = self.journal.committed
        return self.sets.summary(step) | (self.validation.summary(step) if self.validation else {})

    def check_curve(self) -> None:
        """Name a damaged evaluation of weights that are gone, now and not when the training is done."""
        for step in layout.evaluated_steps(self.folder):
            if self.journal.begun(step + 1) and self.on_curve(step):
                path = evaluation_path(self.folder, step)
                found, items = sum("value" in row for row in durable.read_rows(path)), len(self.evaluator.problems)
                if found != items:
                    raise durable.Damaged(f"{path} has {found} of {items} rows. Restore it from a copy, or remove it.")
