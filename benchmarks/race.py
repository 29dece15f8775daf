"""Held-out accuracy against CPU seconds of training: solorl's defaults, tuned GRPO, supervised training and TRL.

Every entrant gets the same seconds on a task, and TRL a number of steps. Each is evaluated at the end, and the defaults
also at fixed shares of the way.
Each finished run is appended to OUT/results.jsonl and never repeated, so the same command resumes.
An entrant with a rate, as in `--entrant grpo@5e-4`, is how rates are searched for: give those other seeds.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, product
from pathlib import Path
from typing import Any

import numpy as np
from race_tasks import TASKS, tables
from workloads import MODEL

import solorl
from solorl import durable
from solorl.recipes.defaults import with_defaults
from solorl.recipes.loading import load_recipe
from solorl.recipes.recipe import Recipe
from solorl.records import Datum, Loss
from solorl.store.journal import Batch, Journal
from solorl.store.scores import mean_value
from solorl.training.evaluation import Evaluator
from solorl.training.loop import Loop
from solorl.training.rollout_source import RolloutSource
from solorl.training.session import RunSession, closing
from solorl.training.setup import Setup
from solorl.training.stopping import Stop

SHARES = (0.5, 1.0)
TRL_STEPS = 24
Point = tuple[float, float, int]
"""Spent, accuracy, steps."""


class Answers:
    """A source of the true answers, for as many prompts a step as GRPO has."""

    memory = 0

    def __init__(self, setup: Setup) -> None:
        self.setup, self.order = setup, setup.new_curriculum()

    def prepare(self, step: int) -> Batch:
        task, recipe, datums = self.setup.task, self.setup.recipe, []
        for index in self.order.draw(recipe.rollouts // recipe.group_size, lambda *_: []):
            text = f"{'' if recipe.task.resolved().prefill else 'The answer is'} {task.train[index].reference}."
            ids = (*task.chat.tokenizer.encode(text, add_special_tokens=False), task.stop_ids[0])
            ones = (1,) * len(ids)
            datums.append(Datum(task.prompt(task.train[index]).ids, ids, ones, (0.0,) * len(ids), ones))
        return Batch(step, datums, Loss("cross_entropy"), 1.0, recipe.optimizer.lr, updates=1)

    def observe(self, batch: Batch) -> None:
        pass


def _at_rate(rate: float) -> dict[str, Any]:
    """What the defaults choose, written out, since a recipe that sets a rate gets less of it."""
    chosen = with_defaults(load_recipe({"model.name": MODEL, "task.name": "largest"}))
    tables = {name: getattr(chosen, name) for name in ("optimizer", "sampling")}
    keys = {f"{name}.{key}": getattr(table, key) for name, table in tables.items() for key in table.model_fields_set}
    return keys | {"optimizer.lr": rate}


def settings_of(entrant: str, task: str) -> dict[str, Any]:
    name, _, rate = entrant.partition("@")
    if name == "defaults":
        return _at_rate(float(rate)) if rate else {}
    tuned = {"rollouts": TASKS[task].rollouts, "optimizer.lr": float(rate or TASKS[task].rate)}
    return tuned | {"group_size": 8, "baseline.type": "group", "optimizer.max_gradient_norm": 1.0}


def curve(setup: Setup, supervised: bool, marks: list[float], clock: str, folder: Path) -> Iterator[Point]:
    journal, spent = Journal(folder), 0.0
    with closing(RunSession(setup.recipe.backend, setup.blueprint, Stop(), journal, None, lambda _: None)) as session:
        session.call(lambda learner: None)  # loading is not training
        loop = Loop(Answers(setup) if supervised else RolloutSource(setup, journal, session), journal, session)
        for step in count(1):
            spent += loop.step(step)["metrics"][clock]
            if spent + spent / step / 2 >= marks[0]:  # the step that ends nearest to the mark
                rows = Evaluator(setup).run(session, folder / f"{step}.jsonl", str(step), lambda *_: None)
                yield spent, mean_value(rows), step
                if not (marks := marks[1:]):
                    return


def trl_curve(setup: Setup, recipe: Recipe, folder: Path) -> Iterator[Point]:
    from race_trl import trl_trainer

    trainer = trl_trainer(setup, TRL_STEPS, folder)
    started = time.process_time()
    trainer.train()
    spent = time.process_time() - started
    trainer.save_model(folder / "adapter")
    yield spent, solorl.evaluate(recipe, folder / "eval", weights=folder / "adapter", quiet=True).accuracy, TRL_STEPS


def race(task: str, entrant: str, seed: int, arguments: argparse.Namespace) -> list[Point]:
    table = {"seed": seed, "model": {"name": MODEL}, **tables(task)}
    recipe = load_recipe(table, settings_of(entrant, task), arguments.overrides)
    shares = SHARES if entrant == "defaults" else SHARES[-1:]
    marks = [share * arguments.budget * TASKS[task].length for share in shares]
    with tempfile.TemporaryDirectory(dir=arguments.out) as folder:
        if entrant.startswith("trl"):
            return list(trl_curve(Setup(recipe), recipe, Path(folder)))
        return list(curve(Setup(recipe), entrant.startswith("supervised"), marks, arguments.clock, Path(folder)))


def spent_to_reach(target: float, mean: np.ndarray) -> float:
    """mean: [points, 3]. Along straight lines between evaluations; before the first, its whole cost counts."""
    reached = np.flatnonzero(mean[:, 1] >= target)
    if not len(reached):
        return np.inf
    pair = mean[max(0, reached[0] - 1) : reached[0] + 1]
    return float(np.interp(target, pair[:, 1], pair[:, 0]))


def print_table(rows: list[dict[str, Any]]) -> None:
    runs: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        runs[row["task"]][row["entrant"]].append(row["curve"])
    print(f"| task | entrant | seeds | spent | steps | mean accuracy at {', '.join(map(str, SHARES))} of it ", end="")
    print("| worst seed | share of the rival's cost to its final mean |\n" + "|---" * 8 + "|")
    for task, entrants in runs.items():
        means = {entrant: np.mean(curves, 0) for entrant, curves in entrants.items()}
        ends = {name: mean[-1] for name, mean in means.items() if name == "grpo" or name.startswith("trl")}
        for entrant, mean in means.items():
            rivals = {name: end for name, end in ends.items() if name != entrant}
            shares = [f"{name} {spent_to_reach(end[1], mean) / end[0]:.3f}" for name, end in rivals.items()]
            cells = [task, entrant, len(entrants[entrant]), f"{mean[-1, 0]:.0f}", f"{mean[-1, 2]:.0f}"]
            cells += [", ".join(f"{100 * accuracy:.1f}" for accuracy in mean[:, 1])]
            cells += [f"{100 * min(each[-1][1] for each in entrants[entrant]):.1f}", ", ".join(shares)]
            print("| " + " | ".join(map(str, cells)).replace("inf", "not reached") + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every run's recipe")
    parser.add_argument("--out", type=Path, default=Path("runs/race-benchmark"))
    parser.add_argument("--task", choices=list(TASKS), action="append", help="by default, all")
    parser.add_argument("--entrant", action="append", help="defaults, grpo, supervised or trl; by default not trl")
    parser.add_argument("--seed", type=int, action="append", help="by default, 17 to 22")
    parser.add_argument("--clock", choices=["cpu_seconds", "computed_tokens"], default="cpu_seconds")
    parser.add_argument("--budget", type=float, default=24, help="on that clock; long replies get four times as much")
    parser.add_argument("--table", action="store_true", help="only print the results so far")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    path, terms = arguments.out / "results.jsonl", [arguments.clock, arguments.budget, arguments.overrides]

    def results() -> list[dict[str, Any]]:
        return [row for row in durable.read_rows(path) if row["terms"] == terms]

    entrants = arguments.entrant or ["defaults", "grpo", "supervised"]
    jobs = [] if arguments.table else product(arguments.seed or range(17, 23), arguments.task or TASKS, entrants)
    with load_recipe({"model.name": MODEL, "task.name": "largest"}).backend.held():
        for seed, task, entrant in jobs:
            job = {"task": task, "entrant": entrant, "seed": seed, "terms": terms}
            if not any(row.items() >= job.items() for row in results()):
                durable.append_rows(path, [row := job | {"curve": race(task, entrant, seed, arguments)}])
                print(json.dumps(row), flush=True)
    print_table(results())


if __name__ == "__main__":
    main()
