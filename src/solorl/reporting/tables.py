"""The report's tables, as text."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from solorl.reporting.formats import amount, score
from solorl.reporting.reading import RunFiles, Study, mean, spread
from solorl.reporting.recipe_text import dotted, short_name
from solorl.store.scores import has_passes

_MOST_ROWS = 200
_COSTS = ("rollouts", "computed_tokens", "seconds", "distinct_problems")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]

    @property
    def shown(self) -> list[list[str]]:
        return [[cell if len(cell) <= 1000 else cell[:1000] + "…" for cell in row] for row in self.rows[:_MOST_ROWS]]


def _measure(study: Study) -> str:
    return "accuracy" if study.fractions else "score"


def _mean_score(values: list[float | None], fractions: bool) -> str:
    known = [value for value in values if value is not None]
    return score(mean(known), fractions) if known else "\N{EN DASH}"


def results(study: Study) -> Table:
    """A row for each arm, of means over its seeds."""
    rows = []
    for arm, runs in study.arms.items():
        summaries = [run.summary for run in runs]
        scores = [
            _mean_score([summary[key] for summary in summaries], study.fractions)
            for key in ("accuracy_before", "accuracy")
        ]
        seeds = ["  ".join(score(summary["accuracy"], study.fractions) for summary in summaries)] * (len(runs) > 1)
        rows.append([arm, *scores, *seeds, *(amount(mean([each[key] for each in summaries])) for key in _COSTS)])
    by_seed = ["By seed"] * (len(study.runs) > len(study.arms))
    return Table(["Arm", "Before", "After", *by_seed, "Rollouts", "Computed tokens", "Seconds", "Problems seen"], rows)


def phases(study: Study) -> Table:
    """Of the arms with a warm start, as means over their finished seeds."""
    rows = []
    for arm, runs in study.arms.items():
        if done := [run.summary for run in runs if "warm_start" in run.summary]:
            paths = [("accuracy_before",), ("warm_start", "accuracy"), ("accuracy",)]
            scores = [_mean_score([_at(each, path) for each in done], study.fractions) for path in paths]
            counts = [done[0]["warm_start"]["demonstrations"], done[0]["warm_start"]["steps"], done[0]["steps"]]
            rows.append([arm, *scores, *(f"{count:,}" for count in counts)])
    scored = ["Untrained", "After the warm start", "After RL"]
    return Table(["Arm", *scored, "Demonstrations", "Steps on them", "Steps of RL"], rows)


def choices(study: Study) -> Table:
    """What runs chose for themselves: a rate, and their best step on validation."""
    rows = []
    for run in study.runs:
        rates = run.metrics.get("lr") if run.manifest and run.manifest["recipe"]["optimizer"]["lr"] == "auto" else ()
        step = run.summary.get("best_step")
        rate = f"{rates[0]:.2g} at first, {rates[-1]:.2g} at last" if rates else ""
        best = "" if step is None else f"{step:,}, with {score(run.validations.get(step), study.fractions)}"
        rows.append(
            [run.arm, str(run.seed), rate, best + ", and it stopped early" * bool(run.summary.get("stopped_early"))]
        )
    header = ["Arm", "Seed", "Chosen rate", "Best step on validation"]
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return Table([header[index] for index in used], [[row[index] for index in used] for row in rows if any(row[2:])])


def pace(record: Mapping[str, Any], fractions: bool) -> Table:
    """Of `time-to-accuracy.json`."""
    rows = [[record["control"], amount(record["control_seconds"]), "its whole run", "100%"]]
    for arm, reached in record["arms"].items():
        over = f"over {amount(reached['trained'])}"
        seconds, low, high = (over if reached[k] is None else amount(reached[k]) for k in ("seconds", "low", "high"))
        share = "" if reached["seconds"] is None else f"{reached['seconds'] / record['control_seconds']:.0%}"
        rows.append([arm, seconds, low if reached["low"] is None else f"{low} to {high}", share])
    level = f"{100 * (1 - record['alpha']):.4g}% interval"
    return Table(["Arm", f"Seconds to {score(record['score'], fractions)}", level, "Of the control's"], rows)


def trials(sweep: Mapping[str, Any], fractions: bool) -> Table:
    """Of `sweep.json`, with the trials that came furthest first."""
    rows = []
    for trial in sorted(sweep["trials"], key=lambda each: _standing(each, sweep["best_trial"])):
        values = [json.dumps(short_name(value), ensure_ascii=False) for value in trial["settings"].values()]
        status = "best" if trial["name"] == sweep["best_trial"] else trial["status"]
        rows.append([trial["name"], *values, f"{trial['steps']:,}", _mean_score([trial["score"]], fractions), status])
    return Table(["Trial", *sweep["trials"][0]["settings"], "Steps", "On validation", "Status"], rows)


def _standing(trial: Mapping[str, Any], best: str | None) -> tuple[bool, bool, int, float]:
    return trial["name"] != best, trial["score"] is None, -len(trial["rounds"]), -(trial["score"] or 0)


def progress(study: Study) -> Table:
    rows = []
    for run in study.runs:
        step = max(run.accuracies, default=None)
        latest = "\N{EN DASH}" if step is None else f"{score(run.accuracies[step], study.fractions)} at step {step:,}"
        spent = [amount(run.spent(key)[-1]) for key in ("rollouts", "seconds")]
        rows.append([run.arm, str(run.seed), run.status, f"{run.steps:,}", *spent, latest])
    return Table(["Arm", "Seed", "Status", "Steps", "Rollouts", "Seconds", f"Latest {_measure(study)}"], rows)


def breakdowns(study: Study) -> Iterator[Table]:
    """pass@k, each reward term, and scores by set, step and column, as means over each arm's finished runs."""
    arms = {arm: [run.summary for run in runs if run.summary] for arm, runs in study.arms.items()}
    every = [summary for summaries in arms.values() for summary in summaries]
    names = list(arms) if study.plan else [_measure(study).capitalize()]

    def row(*path: str, fractions: bool = study.fractions) -> list[str]:
        return [_mean_score([_at(summary, path) for summary in summaries], fractions) for summaries in arms.values()]

    means = list(arms) if study.plan else ["Mean"]
    passing = [run.summary for run in study.runs if run.summary and has_passes(run.summary, run.manifest)]
    if sizes := sorted({k for summary in passing for k in summary["pass_at"]}, key=int):
        yield Table(["Sampled", *means], [[f"pass@{k}", *row("pass_at", k, fractions=True)] for k in sizes])
    if terms := dict.fromkeys(name for summary in every for name in summary.get("terms", ())):
        yield Table(["Reward term", *means], [[name, *row("terms", name, "mean", fractions=False)] for name in terms])
    if sets := dict.fromkeys(name for summary in every for name in summary.get("sets", ())):
        yield Table(["Evaluation set", *names], [[name, *row("sets", name, "accuracy")] for name in sets])
    if steps := sorted({int(step) for summary in every for step in _at(summary, ("validation", "scores")) or ()}):
        shown = sorted({*spread(steps, 20), *(summary["best_step"] for summary in every if "best_step" in summary)})
        yield Table(["On validation", *names], [[f"step {n:,}", *row("validation", "scores", str(n))] for n in shown])
    columns = {column: parts for summary in every for column, parts in summary.get("accuracy_by", {}).items()}
    for column, parts in columns.items():
        rows = [
            [key, f"{part['items']:,}", *row("accuracy_by", column, key, "accuracy")] for key, part in parts.items()
        ]
        yield Table([column, "Items", *names], rows)


def _at(table: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        table = (table or {}).get(key)
    return table


def checks(study: Study) -> dict[tuple[str, str], dict[str, Any]]:
    """Preflight's checks by name and threshold, and then by arm."""
    grid: dict[tuple[str, str], dict[str, Any]] = {}
    for check in study.preflight.get("checks", ()):
        grid.setdefault((check["name"], check["threshold"]), {})[check["arm"]] = check
    return grid


def recoveries(study: Study) -> Table:
    rows = [[run.name, f"{step:,}", text] for run in study.runs for step, text in sorted(_history(run))]
    return Table(["Run", "Step", "What happened"], rows)


def _history(run: RunFiles) -> Iterator[tuple[int, str]]:
    for each in run.manifest.get("restores", ()):
        source = "the start" if each["checkpoint"] is None else f"the checkpoint of step {each['checkpoint']:,}"
        replay = f"replaying {each['replayed']:,} steps (largest gap in loss {each['largest_loss_gap']:.2g})"
        yield each["step"], f"Restored from {source} in {each['seconds']:.1f} s, {replay}. Cause: {each['cause']}"
    for each in run.manifest.get("extensions", ()):
        before, after = (_length(each[side]) for side in ("before", "after"))
        yield each["step"], f"The length changed from {before} to {after}."
    for each in run.manifest.get("reward_changes", ()):
        yield each["step"], "A reward that had failed was changed, and the run went on with it."
    if run.failure and not run.summary:
        yield run.steps, f"Failed with {run.failure['error']}: {run.failure['message']}"
    if lost := run.summary.get("lost_rollouts"):
        yield run.steps, f"In all, {lost:,} rollouts were lost before they reached the journal, and sampled again."
    for key, what in (
        ("nonfinite_updates", "updates were skipped, since the loss or gradient was not finite"),
        ("ungraded", "rollouts got no reward, and were not trained on"),
        ("grader_errors", "rollouts made the grader give up"),
    ):
        if count := run.spent(key)[-1]:
            yield run.steps, f"In all, {count:,} {what}."


def _length(table: dict[str, Any]) -> str:
    budget = table["budget"]
    return f"{budget['amount']:,.0f} {budget['unit']}" if budget["amount"] else f"{table['steps']:,} steps"


def differences(study: Study) -> Table:
    """The keys that the arms set for themselves."""
    arms = study.arms if study.kind == "experiment" else ()
    shared, own = dotted(study.recipe), {arm: dotted(study.recipe["arms"][arm]) for arm in arms}
    keys = dict.fromkeys(key for table in own.values() for key in table)
    used = {arm: dotted(study.arms[arm][0].manifest.get("recipe", {})) or shared | own[arm] for arm in own}
    return Table(["Key", *own], [[key, *(str(used[arm].get(key, "\N{EN DASH}")) for arm in own)] for key in keys])
