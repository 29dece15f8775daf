"""Where a run's folder stands, read without writing: whether a recipe may resume it, and whether it is complete."""

from pathlib import Path
from typing import Any

from solorl import durable
from solorl.errors import InputError
from solorl.records import fingerprint
from solorl.training.checkpoints import Checkpoints
from solorl.training.evaluation import Evaluator, Rows
from solorl.training.journal import Journal
from solorl.training.manifest import Manifest
from solorl.training.metrics import Totals
from solorl.training.setup import Setup


def evaluation_path(run: Path, step: int) -> Path:
    return run / "evaluations" / f"{step:06d}.jsonl"


def sampled_path(run: Path, step: int) -> Path:
    return run / "evaluations" / "sampled" / f"{step:06d}.jsonl"


class Standing:
    """Making one refuses a changed identity, a damaged journal, and a recipe that asks for less than is done."""

    def __init__(self, setup: Setup, folder: Path, stored: dict[str, Any] | None, reward_failed: bool = False) -> None:
        """`reward_failed` says that a reward failed in another run of the experiment, and so may be mended here too."""
        self.setup, self.folder, self.evaluator = setup, folder, Evaluator(setup)
        # Read before the journal, so that neither is ahead of it while another process trains here.
        reached = max([self._logged_steps(), *Checkpoints(folder).steps()])
        self.journal, self.manifest = Journal(folder, setup.recipe.loss.type), Manifest(folder, stored or {})
        self.journal.verify(reached)
        self.mended = self.manifest.check_identity(setup, self.journal, reward_failed) if stored else {}
        self.totals, self.metrics = Totals(), bytearray()
        for step in range(1, self.journal.committed + 1):
            if self.spent(step - 1):
                raise InputError(
                    f"{folder} has trained {self.journal.committed} steps, more than the recipe now asks for. "
                    "Raise steps or budget.amount again, or choose another --out."
                )
            self.totals.add(record := self.journal.commitment(step))
            self.metrics += durable.encode_rows([record["metrics"]])

    def _logged_steps(self) -> int:
        """The last step that `metrics.jsonl` shows. The file is rebuilt from the journal, so its damage is no error."""
        path = self.folder / "metrics.jsonl"
        lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
        return len(lines) if lines and lines[-1].startswith(b'{"step": %d,' % len(lines)) else 0

    def spent(self, steps: int | None = None) -> bool:
        """Whether training is over, by default at the last commit."""
        recipe = self.setup.recipe
        if recipe.budget.amount is not None:
            return getattr(self.totals, recipe.budget.unit) >= recipe.budget.amount
        return (self.journal.committed if steps is None else steps) >= recipe.steps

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
        folder, summary = self.folder, durable.read_derived(self.folder / "summary.json")
        if self.mended or not self.spent() or summary.get("steps") != self.journal.committed:
            return None
        rows = self.evaluator.stored(folder / "eval.jsonl", self.checkpoint_id())
        complete = (
            len(rows) == len(self.evaluator.problems)
            and set(summary.get("accuracy_by", ())) == set(self.setup.recipe.evaluation.by)
            and any((folder / "final").glob("*"))
            and durable.holds(folder / "eval.jsonl", durable.encode_rows(rows))
            and durable.holds(folder / "metrics.jsonl", self.metrics)
        )
        return summary if complete else None

    def check_curve(self) -> None:
        """Name a damaged evaluation of weights that are gone, now and not when the training is done."""
        for path in sorted(self.folder.glob("evaluations/[0-9]*.jsonl")):
            if path.stem.isdecimal() and self.journal.begun(int(path.stem) + 1) and self.on_curve(int(path.stem)):
                found, items = sum("value" in row for row in durable.read_rows(path)), len(self.evaluator.problems)
                if found != items:
                    raise durable.Damaged(f"{path} has {found} of {items} rows. Restore it from a copy, or remove it.")
