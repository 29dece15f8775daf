"""A run's scores on its validation problems, and what follows from them: the best step, and when to stop."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from solorl import durable
from solorl.models import checksums
from solorl.store import layout
from solorl.store.scores import mean_value, measure
from solorl.training.evaluation import Rows
from solorl.training.session import Session
from solorl.training.setup import Setup
from solorl.training.side_evaluations import SideEvaluator


class Validation:
    """All of it is read from the rows in `validations/`, so a resumed run decides as an uninterrupted one does."""

    def __init__(self, setup: Setup, folder: Path) -> None:
        assert setup.task.validation
        self.folder, self.settings = folder, setup.recipe.evaluation
        self.evaluator = SideEvaluator(setup, setup.task.validation)
        self.every = self.settings.every or setup.recipe.checkpoint_every
        found = ((step, self._rows(step)) for step in layout.validated_steps(folder))
        self.scores = {step: mean_value(rows) for step, rows in found if rows}

    def _rows(self, step: int) -> Rows | None:
        return self.evaluator.whole(layout.validation_path(self.folder, step))

    def run(self, session: Session, step: int, checkpoint_id: str, on_progress: Callable[[int, int], None]) -> Rows:
        rows = self.evaluator.run(session, layout.validation_path(self.folder, step), checkpoint_id, on_progress)
        self.scores[step] = mean_value(rows)
        return rows

    def _best_of(self, steps: Iterable[int]) -> int:
        """A tie is no new best."""
        return max(steps, key=lambda step: (self.scores[step], -step))

    @property
    def best(self) -> int:
        return self._best_of(self.scores)

    def out_of_patience(self, step: int) -> bool:
        """Validations at the ends of shorter runs do not count, so an extended run stops where a whole one would."""
        regular = [each for each in self.scores if each % self.every == 0]
        if not self.settings.patience or step not in regular:
            return False
        best = self._best_of(regular)
        return sum(each > best for each in regular) >= self.settings.patience

    def best_is_due(self, verify: bool) -> bool:
        """Whether `best/` is wanted, and does not hold the best weights. To `verify` is to read them all."""
        folder = self.folder / layout.BEST
        if not (self.settings.keep_best and self.scores):
            return False
        other = durable.read_derived(folder / layout.BEST_STEP).get("step") != self.best
        return other or (verify and checksums.first_damaged(folder) is not None)

    def summary(self, step: int) -> dict[str, Any]:
        """Its part of the `summary.json` of a run that ends at `step`."""
        rows = self._rows(step) or []
        return {
            "validation": {
                "measure": measure(rows, self.evaluator.task.rewards.judged),
                "items": len(rows),
                "scores": {str(each): self.scores[each] for each in sorted(self.scores)},
            },
            "best_step": self.best if self.scores else None,
            "stopped_early": self.out_of_patience(step),
        }
