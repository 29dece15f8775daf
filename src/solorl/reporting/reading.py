"""What a run's or an experiment's files say, whether it is finished, under way or failed."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from solorl import durable
from solorl.errors import InputError
from solorl.reporting.formats import are_fractions
from solorl.store import layout
from solorl.store.budgets import SPENT
from solorl.store.folder import read_manifest
from solorl.store.scores import is_accuracy, mean_value

T = TypeVar("T")
Rows = list[dict[str, Any]]

_MOST_EVALUATIONS = 100


@dataclass(frozen=True)
class RunFiles:
    folder: Path
    arm: str
    seed: int
    manifest: dict[str, Any] = field(default_factory=dict)
    """Empty for a planned run that has not started."""
    metrics: dict[str, list[Any]] = field(default_factory=dict)
    """By column, with a value or None for each step."""
    accuracies: dict[int, float] = field(default_factory=dict)
    """By step, for the evaluations that are complete."""
    summary: dict[str, Any] = field(default_factory=dict)
    """Empty unless the run is finished."""
    final_rows: Rows = field(default_factory=list)
    failure: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def warm_start(self) -> Rows:
        """The metrics of its steps on demonstrations."""
        with suppress(durable.Damaged):
            return durable.read_rows(self.folder / layout.WARM_START / layout.METRICS)
        return []

    @property
    def validations(self) -> dict[int, float]:
        return {int(step): value for step, value in self.summary.get("validation", {}).get("scores", {}).items()}

    @property
    def name(self) -> str:
        return f"{self.arm}, seed {self.seed}"

    @property
    def steps(self) -> int:
        return len(self.metrics.get("step", ()))

    @property
    def status(self) -> str:
        if self.summary:
            return "finished"
        if self.failure:
            return "failed"
        return "not finished" if self.manifest else "not started"

    def spent(self, key: str) -> list[float]:
        """The total of a metric after each step, from step 0."""
        return [0, *accumulate(value or 0 for value in self.metrics.get(key, ()))]


@dataclass(frozen=True)
class Study:
    """All that one report is about. A single run is a study of one arm, and a sweep has one for each trial."""

    kind: str
    recipe: dict[str, Any]
    arms: dict[str, list[RunFiles]]
    plan: dict[str, Any] = field(default_factory=dict)
    preflight: dict[str, Any] = field(default_factory=dict)
    verdict: dict[str, Any] = field(default_factory=dict)
    """Empty unless the runs' files bear it out."""
    failure: dict[str, Any] = field(default_factory=dict)
    """An experiment's own, as in its preflight."""
    pace: dict[str, Any] = field(default_factory=dict)
    """The time to accuracy, beside a verdict."""
    sweep: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def fractions(self) -> bool:
        """Whether the scores are accuracies, and so are shown as percentages."""
        return all(is_accuracy(run.summary, run.manifest) for run in self.runs if run.manifest) and are_fractions(
            value for run in self.runs for value in (*run.accuracies.values(), run.summary.get("accuracy"))
        )

    @property
    def runs(self) -> list[RunFiles]:
        return [run for runs in self.arms.values() for run in runs]

    def index(self, arm: str) -> int:
        return list(self.arms).index(arm)


def read_study(folder: Path) -> Study:
    manifest = read_manifest(folder)
    if manifest is None:
        found = "holds no run or experiment" if folder.is_dir() else "is no folder"
        raise InputError(f"{folder} {found}. Give the --out of a `solorl train`, `compare`, `sweep` or `eval`.")
    recipe = manifest["recipe"]
    failure = durable.read_derived(folder / layout.FAILURE)
    if manifest["kind"] == "sweep":
        names = [trial["name"] for trial in manifest["trials"]]
        trials = {name: [_read_planned(folder / name, name, recipe["seed"])] for name in names}
        return Study(
            "sweep", recipe, trials, manifest, failure=failure, sweep=durable.read_derived(folder / layout.SWEEP)
        )
    if manifest["kind"] != "experiment":
        run = _read_run(folder, "run", recipe["seed"])
        return Study(manifest["kind"], recipe, {run.arm: [run]})
    terms = manifest["terms"]
    preflight, verdict = durable.read_derived(folder / layout.PREFLIGHT), durable.read_derived(folder / layout.VERDICT)
    preflight = preflight if preflight.get("arms") == terms["arms"] else {}
    verdict = verdict if verdict.get("plan_hash") == manifest["hash"] else {}
    seeds = verdict.get("seeds", terms["seeds"])
    arms = {
        arm: [_read_planned(layout.run_folder(folder, arm, seed), arm, seed, terms["budget"]) for seed in seeds]
        for arm in terms["arms"]
    }
    if not (verdict and _bears_out(arms, verdict)):
        return Study("experiment", recipe, arms, manifest, preflight, failure=failure)
    pace = durable.read_derived(folder / layout.PACE)
    return Study("experiment", recipe, arms, manifest, preflight, verdict, failure, pace)


def _read_planned(folder: Path, arm: str, seed: int, budget: dict[str, Any] | None = None) -> RunFiles:
    """A damaged run is shown as a failed one, so that the others can still be seen."""
    try:
        return _read_run(folder, arm, seed, budget)
    except durable.Damaged as error:
        return RunFiles(folder, arm, seed, failure={"error": type(error).__name__, "message": str(error)})


def _read_run(folder: Path, arm: str, seed: int, budget: dict[str, Any] | None = None) -> RunFiles:
    manifest, summary = read_manifest(folder) or {}, durable.read_derived(folder / layout.SUMMARY)
    final_rows = durable.read_rows(folder / layout.EVALUATION)
    short = summary.get("steps") and budget and summary[SPENT[budget["unit"]]] < budget["amount"]
    if short or len(final_rows) != summary.get("eval_items"):
        summary, final_rows = {}, []
    rows = durable.read_rows(folder / layout.METRICS)
    metrics = {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}
    accuracies = read_accuracies(folder, manifest, len(rows), _MOST_EVALUATIONS)
    failure = durable.read_derived(folder / layout.FAILURE)
    return RunFiles(folder, arm, seed, manifest, metrics, accuracies, summary, final_rows, failure)


def read_accuracies(folder: Path, manifest: dict[str, Any], steps: int, most: int | None = None) -> dict[int, float]:
    """Accuracy by step, up to `steps`. An evaluation that was cut short is left out."""
    evaluated = [step for step in layout.evaluated_steps(folder) if step <= steps]
    accuracies = {}
    for step in spread(evaluated, most or len(evaluated)) if manifest else ():
        rows = durable.read_rows(layout.evaluation_path(folder, step))
        if manifest["identity_parts"]["task.eval"].startswith(f"{len(rows)} problems"):
            accuracies[step] = mean_value(rows)
    return accuracies


def _bears_out(arms: dict[str, list[RunFiles]], verdict: dict[str, Any]) -> bool:
    """Whether every run is finished, and still the one that the verdict was drawn from."""
    for arm, runs in arms.items():
        if not all(run.summary for run in runs):
            return False
        if any(values != [run.summary[key] for run in runs] for key, values in verdict["arms"][arm].items()):
            return False
        if any(abs(mean_value(run.final_rows) - run.summary["accuracy"]) > 1e-9 for run in runs):
            return False
    means = {arm: mean([run.summary["accuracy"] for run in runs]) for arm, runs in arms.items()}
    if any(run.summary.get("ungraded_items") for runs in arms.values() for run in runs):
        return True  # the verdict is then on the items that every run scored
    return verdict["metric"] != "accuracy" or all(
        abs(sum(means[arm] * weight for arm, weight in each["weights"].items()) - each["difference"]) < 1e-6
        for each in verdict["comparisons"]
    )


def mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def spread(values: Sequence[T], most: int) -> list[T]:
    """At most `most` (two or more) evenly spaced values, with the first and the last."""
    if len(values) <= most:
        return list(values)
    return [values[round(index * (len(values) - 1) / (most - 1))] for index in range(most)]
