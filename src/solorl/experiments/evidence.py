"""An experiment's verdict, from its files alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from solorl import durable
from solorl.errors import InputError, RunError
from solorl.experiments.looks import alpha_shares
from solorl.experiments.scores import Scores
from solorl.experiments.verdict import Comparison, decide
from solorl.records import fingerprint
from solorl.store import layout
from solorl.store.budgets import SPENT
from solorl.store.folder import read_manifest
from solorl.store.layout import evaluation_path, run_folder

Terms = Mapping[str, Any]
_REPORTED = (*SPENT.values(), "distinct_problems", "accuracy_before", "accuracy")


def judge(folder: Path | str) -> dict[str, Any]:
    """The content of `verdict.json`. Every run up to the deciding look must be complete."""
    plan = _read_plan(folder := Path(folder))
    for seeds in looks_of(plan["terms"]):
        if is_settled(verdict := judge_look(folder, plan, seeds)):
            break
    return verdict


def looks_of(terms: Terms) -> list[int]:
    return terms.get("looks", [len(terms["seeds"])])


def is_settled(verdict: Mapping[str, Any]) -> bool:
    return all(each["verdict"] != "inconclusive" for each in verdict["comparisons"])


def judge_look(folder: Path, plan: Mapping[str, Any], count: int) -> dict[str, Any]:
    """The verdict on the first `count` seeds, at that look's share of the error rate."""
    terms, changes = plan["terms"], [what for change in plan["changes"] for what in change["what"]]
    seeds, looks = terms["seeds"][:count], looks_of(terms)
    runs = {arm: [_Run(run_folder(folder, arm, seed), arm, terms) for seed in seeds] for arm in terms["arms"]}
    scores = {arm: [run.scores() for run in group] for arm, group in runs.items()}
    bounds, caveat = _bounds_that_hold(scores, terms["bounds"]), ""
    if len(looks) > 1:
        planned = f"{', '.join(map(str, looks[:-1]))} and {looks[-1]}"
        caveat += f" Looks were planned at {planned} seeds, and share the error rate."
    if bounds != terms["bounds"]:
        caveat += (
            f" Scores fell outside experiment.bounds, so {bounds[0]:g} and {bounds[1]:g} were taken from the scores; "
            "the interval holds only if no score can lie far beyond them."
        )
    if changes:
        changed = "; ".join(changes)
        caveat += f" The plan changed after training began ({changed}), so the stated error rate may be too low."
    alpha = terms["alpha"] * alpha_shares(looks)[looks.index(count)]
    comparisons = compare_scores(scores, terms | {"bounds": bounds, "alpha": alpha})
    return ({"seeds": seeds, "looks": looks} if len(looks) > 1 else {}) | {
        "comparisons": [
            replace(comparison, sentence=comparison.sentence + caveat).to_json()
            | {"bounds": bounds}
            | {key: contrast[key] for key in ("weights", "name") if key in contrast}
            for comparison, contrast in zip(comparisons, terms["contrasts"], strict=True)
        ],
        "metric": terms["metric"],
        "budget": terms["budget"],
        "plan_hash": plan["hash"],
        "plan_changes": changes,
        "arms": {arm: {key: [run.summary[key] for run in group] for key in _REPORTED} for arm, group in runs.items()},
    }


def compare_scores(scores: Mapping[str, Sequence[Scores]], terms: Terms) -> list[Comparison]:
    shared = {key: terms[key] for key in ("margin", "alpha", "method")}
    shared |= {"bounds": tuple(terms["bounds"]), "comparisons": len(terms["contrasts"])}
    return [
        decide(scores, contrast["weights"], control=contrast["control"], treatment=contrast["treatment"], **shared)
        for contrast in terms["contrasts"]
    ]


def _read_plan(folder: Path) -> dict[str, Any]:
    plan = read_manifest(folder)
    if plan is None or plan["kind"] != "experiment":
        raise InputError(f"{folder} holds no experiment. Give the --out of a `solorl compare`.")
    if plan.get("hash") != fingerprint(plan.get("terms")):
        raise InputError(f"{folder / layout.PLAN} no longer matches its hash. Undo the edit, and change the recipe.")
    return plan


def _bounds_that_hold(scores: Mapping[str, Sequence[Scores]], planned: list[float]) -> list[float]:
    """A user's own reward can have any range, and that must not cost a finished experiment its verdict."""
    values = [value for runs in scores.values() for run in runs for value in run.values.values()]
    slack = 1e-9 * (planned[1] - planned[0])
    inside = planned[0] - slack <= min(values) and max(values) <= planned[1] + slack
    return planned if inside else [float(min(planned[0], *values)), float(max(planned[1], *values))]


class _Run:
    """A finished run's evidence. Anything partial is refused."""

    def __init__(self, folder: Path, arm: str, terms: Terms) -> None:
        self.folder, self.arm, self.terms = folder, arm, terms
        self.unit, self.amount = SPENT[terms["budget"]["unit"]], terms["budget"]["amount"]
        self._ungraded: set[str] = set()
        self.summary = durable.read_derived(folder / layout.SUMMARY)
        self.warmed_only = self.summary.get("steps") == 0 and self.arm in terms.get("warmed_only", ())
        if not self.summary or (self.summary[self.unit] < self.amount and not self.warmed_only):
            raise RunError(f"{folder} is not complete, so there is no verdict. Run `solorl compare` again to finish.")

    def scores(self) -> Scores:
        """The plan has checked that the arms share their items and grader, so no evaluator's id is passed on."""
        path = self.folder / layout.EVALUATION
        final = self._values(path, "Remove it, and run the same `solorl compare`.")
        values = self._areas(final) if self.terms["metric"] == "area" and not self.warmed_only else final
        return Scores(str(path), values, ungraded=frozenset(self._ungraded))

    def _values(self, path: Path, way_out: str) -> dict[str, float]:
        rows, items = durable.read_rows(path), self.summary["eval_items"]
        if any(row.get("evaluator_id") != self.terms["evaluators"][self.arm] for row in rows):
            raise RunError(f"{path} is from another evaluator than the plan's, so there is no verdict. {way_out}")
        values = {row["item_id"]: row["value"] for row in rows}
        self._ungraded.update(row["item_id"] for row in rows if row.get("ungraded"))
        if not len(values) == len(rows) == items:
            found = f"{len(rows):,} rows for {len(values):,} of the {items:,} items"
            raise RunError(f"{path} has {found}, so there is no verdict. {way_out}")
        return values

    def _areas(self, final: dict[str, float]) -> dict[str, float]:
        """Each item's mean score over the budget, with straight lines between the planned evaluations."""
        steps = list(range(0, self.summary["steps"], self.terms["curves"][self.arm]))
        way_out = 'The weights of that step are gone: use experiment.metric = "accuracy", or train in another --out.'
        points = [*(self._values(evaluation_path(self.folder, step), way_out) for step in steps), final]
        curves = np.array([[point[item] for item in final] for point in points], float)  # [evaluations, items]
        rows = durable.read_rows(self.folder / layout.METRICS)
        if len(rows) != self.summary["steps"]:
            raise RunError(f"{self.folder / layout.METRICS} lacks steps. Run `solorl compare` again to rebuild it.")
        places = np.cumsum([0.0, *(row[self.unit] for row in rows)])[[*steps, -1]]
        # The last step may overshoot the budget, by another amount in each arm.
        curves[-1] -= (curves[-1] - curves[-2]) * (places[-1] - self.amount) / (places[-1] - places[-2])
        places[-1] = self.amount
        areas = np.trapezoid(curves, places, axis=0) / self.amount
        return dict(zip(final, areas.clip(curves.min(0), curves.max(0)).tolist(), strict=True))
