"""What the Python calls return. Each prints well on a terminal and in a notebook."""

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from solorl import durable
from solorl.errors import InputError
from solorl.experiments.verdict import Comparison, verdict_table
from solorl.records import Rollout
from solorl.reporting import tables
from solorl.reporting.formats import amount, are_fractions, score, scored_items
from solorl.reporting.recipe_text import as_overrides
from solorl.store import layout
from solorl.store.journal import Journal
from solorl.store.scores import has_passes, is_accuracy
from solorl.tasks.task import Task
from solorl.terminal import text_table
from solorl.training.speaker import speaking

Block = str | list[list[str]]
"""A paragraph, or a table's rows with its header first."""


class _Printable:
    def _blocks(self) -> Iterator[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(block if isinstance(block, str) else text_table(block) for block in self._blocks())

    def _repr_html_(self) -> str:
        return "\n".join(map(_as_html, self._blocks()))


def _as_html(block: Block) -> str:
    if isinstance(block, str):
        tag = "pre" if "\n" in block else "p"
        return f'<{tag} style="white-space: pre-wrap">{html.escape(block)}</{tag}>'
    tags = ["th", *["td"] * (len(block) - 1)]
    rows = (
        "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, block, strict=True)
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


@dataclass(frozen=True, repr=False)
class RunResult(_Printable):
    """A finished run or evaluation. `summary` is its `summary.json`."""

    folder: Path
    summary: dict[str, Any]
    _task: Task | None = field(default=None, compare=False)

    @property
    def accuracy(self) -> float:
        """The mean score of the items that got one. `summary["measure"]` says whether that is an accuracy."""
        return self.summary["accuracy"]

    @property
    def accuracy_before(self) -> float | None:
        return self.summary.get("accuracy_before")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`."""
        return durable.read_rows(self.folder / layout.METRICS)

    def rollouts(self, step: int) -> list[Rollout]:
        """Those that a step trained on. Steps count from 1, and -1 is the last."""
        journal = Journal(self.folder)
        if not 0 < abs(step) <= journal.committed:
            have = f"Give a step from 1 to {journal.committed}." if journal.committed else "Its journal is empty."
            raise InputError(f"{self.folder} has no step {step}. {have}")
        return list(journal.batch(step if step > 0 else journal.committed + 1 + step).rollouts)

    def generate(
        self, prompts: Any, *, max_tokens: int | None = None, temperature: float = 0.0, seed: int = 0
    ) -> list[str]:
        """The final weights' replies, under the run's prompt settings. Each call loads the model.

        Each of `prompts` is a question, a list of chat messages, or a row like those of the run's data.
        """
        single = isinstance(prompts, str | Mapping)
        asked = [prompts] if single else list(prompts)
        if asked and all(isinstance(each, Mapping) and {"role", "content"} <= each.keys() for each in asked):
            asked = [asked]  # one conversation
        with speaking(str(self.folder), max_tokens, temperature, self._task) as speaker:
            return speaker.replies(asked, seed)

    def _blocks(self) -> Iterator[Block]:
        summary, manifest = self.summary, durable.read_derived(self.folder / layout.MANIFEST)
        fractions = is_accuracy(summary, manifest) and are_fractions([self.accuracy, self.accuracy_before])
        measure = "Accuracy" if fractions else "Mean score"
        items, ungraded = summary["eval_items"], summary.get("ungraded_items", 0)
        result = f"{measure} {score(self.accuracy if ungraded < items else None, fractions)} on "
        result += scored_items(items, ungraded)
        if "steps" in summary:
            result += f", from {score(self.accuracy_before, fractions)}"
        if summary.get("steps"):
            spent = f"{summary['steps']:,} steps, {summary['rollouts']:,} rollouts and {amount(summary['seconds'])} s"
            result += f", after {spent} of training"
        yield result + "."
        if warm := summary.get("warm_start"):
            spent = f"{warm['steps']:,} steps on {warm['demonstrations']:,} demonstrations"
            yield f"The warm start, of {spent}, reached {score(warm['accuracy'], fractions)}."
        yield from self._side_blocks(fractions)
        if terms := summary.get("terms"):
            rows = [[name, score(term["mean"], False), str(term["items"])] for name, term in terms.items()]
            yield [["reward term", "mean", "items"], *rows]
        if "sampled_score" in summary:
            yield f"Sampled replies have a mean score of {score(summary['sampled_score'], False)}."
        if has_passes(summary, manifest):
            yield ", ".join(f"pass@{k} {value:.1%}" for k, value in summary["pass_at"].items())
        for column, parts in summary.get("accuracy_by", {}).items():
            rows = [[value, score(part["accuracy"], fractions), str(part["items"])] for value, part in parts.items()]
            yield [[column, measure.lower(), "items"], *rows]
        if lost := summary.get("lost_rollouts"):
            yield f"{lost:,} rollouts were lost before they reached the journal, and were sampled again."
        yield f"The report is {self.folder / layout.REPORT}."

    def _side_blocks(self, fractions: bool) -> Iterator[Block]:
        summary = self.summary
        if validation := summary.get("validation"):
            step = summary["best_step"]
            best = score(validation["scores"][str(step)], validation["measure"] == "accuracy")
            text = "It stopped early, by evaluation.patience. " * summary["stopped_early"]
            text += f"Step {step:,} was the best on {validation['items']:,} validation items, with {best}."
            kept = durable.read_derived(self.folder / layout.BEST / layout.BEST_STEP).get("step") == step
            yield text + f" Its weights are in {self.folder / layout.BEST}." * kept
        if sets := summary.get("sets"):
            keys = ["accuracy_before"] * ("steps" in summary) + ["accuracy"]
            header = ["set", *["before"] * ("steps" in summary), "accuracy" if fractions else "mean score", "items"]
            scores = {name: [score(each[key], fractions) for key in keys] for name, each in sets.items()}
            yield [header, *([name, *scores[name], str(each["eval_items"])] for name, each in sets.items())]


@dataclass(frozen=True, repr=False)
class ExperimentResult(_Printable):
    """A finished experiment. `verdict` is its `verdict.json`."""

    folder: Path
    verdict: dict[str, Any]

    @property
    def comparisons(self) -> list[Comparison]:
        rows = self.verdict["comparisons"]
        return [Comparison.from_json({key: row[key] for key in Comparison.__dataclass_fields__}) for row in rows]

    def _blocks(self) -> Iterator[Block]:
        arms = self.verdict["arms"]
        fractions = all(map(_gives_accuracy, layout.run_folders(self.folder))) and are_fractions(
            value for runs in arms.values() for value in runs["accuracy"] + runs["accuracy_before"]
        )
        rows = [["arm", "before", "after", "by seed", "rollouts", "tokens", "seconds", "problems"]]
        for arm, runs in arms.items():
            means = {key: fmean(values) for key, values in runs.items() if None not in values}
            scores = [score(means.get(key), fractions) for key in ("accuracy_before", "accuracy")]
            seeds = " ".join(score(value, fractions) for value in runs["accuracy"])
            costs = [amount(means[key]) for key in ("rollouts", "computed_tokens", "seconds", "distinct_problems")]
            rows.append([arm, *scores, seeds, *costs])
        yield rows
        if self.verdict["metric"] == "area":
            yield "The comparisons are of the area under the learning curve."
        yield verdict_table(self.comparisons)
        if pace := durable.read_derived(self.folder / layout.PACE):
            table = tables.pace(pace, fractions)
            yield [table.header, *table.rows]
        yield f"The report is {self.folder / layout.REPORT}."


@dataclass(frozen=True, repr=False)
class SweepResult(_Printable):
    """A finished sweep. `summary` is its `sweep.json`."""

    folder: Path
    summary: dict[str, Any]

    @property
    def best(self) -> dict[str, Any]:
        """The chosen value of each key. `train` takes it as its overrides."""
        return self.summary["best"]

    @property
    def trials(self) -> list[dict[str, Any]]:
        return self.summary["trials"]

    def _blocks(self) -> Iterator[Block]:
        winner = self.folder / self.summary["best_trial"]
        table = tables.trials(self.summary, _gives_accuracy(winner) and are_fractions(t["score"] for t in self.trials))
        yield [table.header, *table.rows]
        yield f"The best is {winner}. Its score was picked as the highest, so it overstates what it will reach."
        yield f"To train with it, and score it on the evaluation problems, add: {as_overrides(self.best)}"
        yield f"The report is {self.folder / layout.REPORT}."


def _gives_accuracy(run: Path) -> bool:
    return is_accuracy(*(durable.read_derived(run / name) for name in (layout.SUMMARY, layout.MANIFEST)))


@dataclass(frozen=True, repr=False)
class CheckResult(_Printable):
    """Preflight's checks. Each has a `name`, `arm`, `value`, `threshold`, `status` and `advice`."""

    passed: bool
    checks: list[dict[str, Any]]
    estimated_seconds: dict[str, float]

    def _blocks(self) -> Iterator[Block]:
        rows = [["arm", "check", "value", "threshold", "status", ""]]
        for check in self.checks:
            value = "not finite" if check["value"] is None else f"{check['value']:.3g}"
            rows.append([check["arm"], check["name"], value, check["threshold"], check["status"], check["detail"]])
        yield rows
        failed = [f"{check['arm']}, {check['name']}: {check['advice']}" for check in self.checks if check["advice"]]
        yield from failed or ["Every check passed."]
        yield f"Training should take about {sum(self.estimated_seconds.values()) / 60:.1f} minutes."
