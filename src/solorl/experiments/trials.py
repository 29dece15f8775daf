"""A sweep's plan: its trials, made ready to be scored on validation problems, and the length of each round."""

import json
import math
from dataclasses import dataclass
from itertools import product
from typing import Any

from solorl.errors import InputError
from solorl.recipes.loading import trial_recipe
from solorl.recipes.recipe import Recipe, plain
from solorl.records import fingerprint
from solorl.tasks.prepared import PreparedTask
from solorl.training.evaluation import Evaluator
from solorl.training.setup import Setup, prepare_task

_MOST_ROUNDS = 4
_READ_BY_THE_TASK = ("task", "model", "evaluation", "curriculum", "sampling")


@dataclass(frozen=True)
class Trial:
    name: str
    settings: dict[str, Any]
    """As JSON, by dotted key."""
    setup: Setup
    """At its full length."""

    def cut_to(self, share: float) -> Setup:
        """The first part of the run, on the whole run's schedule, so that going on gives the whole run's weights."""
        recipe, budget = self.setup.recipe, self.setup.recipe.budget
        if budget.amount is not None:
            amount = budget.amount * share if budget.unit == "seconds" else float(math.ceil(budget.amount * share))
            changes: dict[str, Any] = {"budget": budget.model_copy(update={"amount": amount})}
        else:
            optimizer = recipe.optimizer.model_copy(update={"decay_steps": self.setup.decay_steps})
            changes = {"steps": math.ceil(recipe.steps * share), "optimizer": optimizer}
        return Setup(recipe.model_copy(update=changes), self.setup.task)

    @property
    def identity(self) -> str:
        recipe = self.setup.recipe
        return fingerprint([self.setup.identity, recipe.steps, recipe.budget.model_dump()])


def round_shares(trials: int) -> list[float]:
    """Of the full length. Halving the trials after each round leaves two or more for the last."""
    rounds = min(max(math.ceil(math.log2(trials)), 1), _MOST_ROUNDS)
    return [0.5**later for later in reversed(range(rounds))]


def make_trials(recipe: Recipe) -> list[Trial]:
    if not recipe.sweep:
        raise InputError(
            'sweep needs values to try. Add a [sweep] table with a line such as "optimizer.lr" = [1e-4, 3e-4, 1e-3], '
            "or the override sweep.optimizer.lr=1e-4,3e-4,1e-3."
        )
    trials: list[Trial] = []
    tasks: dict[tuple[int, ...], PreparedTask] = {}
    for number, choice in enumerate(product(*map(enumerate, recipe.sweep.values())), 1):
        chosen = dict(zip(recipe.sweep, choice, strict=True))
        settings = {key: value for key, (_, value) in chosen.items()}
        own = trial_recipe(recipe, settings, f"The trial with {in_words(plain(settings))}")
        reading = tuple(place for key, (place, _) in chosen.items() if key.startswith(_READ_BY_THE_TASK))
        if reading not in tasks:
            tasks[reading] = prepare_task(own, needs_validation=True).on_validation()
        trials.append(Trial(f"trial-{number}", plain(settings), Setup(own, tasks[reading])))
    _check_comparable(trials)
    return trials


def in_words(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False):.80}" for key, value in settings.items())


def _check_comparable(trials: list[Trial]) -> None:
    items = Evaluator(trials[0].setup).items_id
    for trial in {id(trial.setup.task): trial for trial in trials}.values():
        if Evaluator(trial.setup).items_id != items:
            raise InputError(
                f"The trials with {in_words(trials[0].settings)} and with {in_words(trial.settings)} are scored on "
                "other problems or by another grader. Give all trials one task.validation and one task.eval_reward."
            )
