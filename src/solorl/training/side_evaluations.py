"""Evaluations beside the one that a run is judged by: on its named sets, and on its validation problems."""

from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Any

from solorl import durable
from solorl.store import layout
from solorl.store.scores import mean_value
from solorl.tasks.splits import Split
from solorl.training.evaluation import Evaluator, Rows
from solorl.training.session import Session
from solorl.training.setup import Setup


class SideEvaluator(Evaluator):
    """Its problems are no part of the run's identity, so rows of other problems are passed over and not refused."""

    def __init__(self, setup: Setup, problems: Split) -> None:
        setup = copy(setup)
        setup.task = copy(setup.task)
        setup.task.eval = problems
        setup.recipe = setup.recipe.model_copy(
            update={"evaluation": setup.recipe.evaluation.model_copy(update={"by": []})}
        )
        super().__init__(setup)

    def whole(self, path: Path) -> Rows | None:
        rows = durable.read_rows(path)
        return rows if len(rows) == len(self.problems) and rows[0].get("evaluator_id") == self.id else None

    def run(self, session: Session, path: Path, checkpoint_id: str, on_progress: Callable[[int, int], None]) -> Rows:
        if any(row.get("evaluator_id") != self.id for row in durable.read_rows(path)):
            durable.remove_file(path)
        return super().run(session, path, checkpoint_id, on_progress)


class NamedSets:
    """Those of `task.eval_sets`. A `step` of None is that of an evaluation outside a run."""

    def __init__(self, setup: Setup, folder: Path) -> None:
        self.folder = folder
        self.evaluators = {name: SideEvaluator(setup, problems) for name, problems in setup.task.eval_sets.items()}

    def run(
        self, session: Session, step: int | None, checkpoint_id: str, on_progress: Callable[[int, int], None]
    ) -> dict[str, Rows]:
        return {
            name: evaluator.run(session, layout.set_path(self.folder, name, step), checkpoint_id, on_progress)
            for name, evaluator in self.evaluators.items()
        }

    def curves(self) -> dict[str, dict[int, float]]:
        """Each set's scores so far, by step."""
        steps = layout.evaluated_steps(self.folder)
        return {
            f"eval/{name}": {
                step: mean_value(rows)
                for step in steps
                if (rows := evaluator.whole(layout.set_path(self.folder, name, step)))
            }
            for name, evaluator in self.evaluators.items()
        }

    def summary(self, step: int | None) -> dict[str, Any]:
        """Its part of `summary.json`. A set that is not wholly evaluated has None."""
        sets = {name: self._summary_of(name, step) for name in self.evaluators}
        return {"sets": sets} if sets else {}

    def _summary_of(self, name: str, step: int | None) -> dict[str, Any] | None:
        evaluator, path = self.evaluators[name], layout.set_path(self.folder, name, step)
        if not (rows := evaluator.whole(path)):
            return None
        before = evaluator.whole(layout.set_path(self.folder, name, 0))
        return {"accuracy_before": before and mean_value(before), **evaluator.summarize(path, rows, [])}
