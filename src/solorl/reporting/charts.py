"""The report's charts, as coordinates for the page's SVG."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from solorl.reporting.axes import Axis
from solorl.reporting.reading import RunFiles, Study, mean

Points = list[tuple[float, float]]
Curve = dict[int, float]
"""A value by step."""

_POINTS_A_CHART, _POINTS_A_LINE = 4_000, 200
_WIDE, _SMALL = (540, 290), (350, 215)
_X_TITLES = {"rollouts": "rollouts", "seconds": "seconds of training"}
_PHASES = {"sample_seconds": "sampling", "grade_seconds": "grading", "update_seconds": "updating"}


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    unit: str
    note: str = ""
    scale: float = 1.0
    marked: float | None = None
    """A value to draw a dashed line at."""


BASELINE = [
    Metric(
        "advantage_variance_ratio",
        "Advantage variance",
        "ratio to the batch mean's",
        "Below 1 beats the batch mean. This flatters a group's mean, which holds the reward itself.",
        marked=1,
    ),
    Metric("nonzero_advantage_share", "Advantages that are not zero", "%", "The others teach nothing.", 100),
    Metric("distance_from_batch_mean", "Distance from the batch mean", "reward", "Near 0, it is just the batch mean."),
    Metric("effective_neighbors", "Effective neighbours", "rollouts", "How many rewards stand behind a prediction."),
    Metric("effective_neighbors_p10", "Fewest neighbours", "rollouts", "The 10th percentile. Near 1, it is noise."),
]
HEALTH = [
    Metric("entropy", "Entropy", "nats a token", "Near 0, the model has stopped exploring."),
    Metric("temperature", "Sampling temperature", "temperature", "It rises as the model grows sure."),
    Metric("kl", "Distance from the start", "nats a token", "The KL divergence, under loss.kl_penalty."),
    Metric("reward_std", "Spread of the reward", "standard deviation", "At 0, there is nothing to learn from."),
    Metric("reply_tokens_mean", "Reply length", "tokens"),
    Metric("lr", "Learning rate", "rate", "After the schedule."),
    Metric("gradient_norm", "Gradient norm", "L2 norm", "Before clipping."),
    Metric("truncated_share", "Truncated replies", "%", "Those that reached sampling.max_tokens.", 100),
    Metric("turns_mean", "Turns", "in an episode"),
    Metric("tool_calls", "Calls of tools", "in a step"),
    Metric("tool_errors", "Calls that failed", "in a step", "Malformed, raised an error, or met the deadline."),
    Metric("ended/turns", "Episodes at the turn limit", "in a step", "Those that reached task.max_turns."),
]


@dataclass(frozen=True)
class Line:
    name: str
    arm: int
    points: Points
    faint: bool
    """For a seed, where its arm's mean is drawn too."""
    values: Points = field(default_factory=list)
    """The points in the axes' units, from which the page reads values and draws again."""


@dataclass(frozen=True)
class Chart:
    metric: Metric
    size: tuple[int, int]
    x: Axis
    y: Axis
    lines: list[Line]
    dots: bool


def learning_charts(study: Study) -> list[Chart]:
    reward = Metric("reward_mean", "Training reward", "mean reward")
    accuracy = Metric("accuracy", "Held-out accuracy", "accuracy, %", scale=100)
    if not study.fractions:
        accuracy = Metric("accuracy", "Held-out score", "mean score")
    charts = [_metric_chart(study, reward, against, _WIDE) for against in _X_TITLES]
    charts += [_chart(study, accuracy, against, _WIDE, lambda run: run.accuracies) for against in _X_TITLES]
    validation = replace(accuracy, title=accuracy.title.replace("Held-out", "Validation"))
    charts.append(_chart(study, validation, "rollouts", _WIDE, lambda run: run.validations))
    return [chart for chart in charts if chart]


def warm_start_chart(study: Study) -> Chart | None:
    width = max(1, max(len(run.warm_start) for run in study.runs) * len(study.runs) // _POINTS_A_CHART * 4)
    lines = []
    for run in study.runs:
        points = _averaged([row["loss"] for row in run.warm_start], width)
        lines.append(Line(run.name, study.index(run.arm), list(points.items()), faint=False))
    return _placed(Metric("loss", "Loss on the demonstrations", "nats a token"), "steps", _WIDE, lines)


def small_charts(study: Study, metrics: Sequence[Metric]) -> list[Chart]:
    return [chart for metric in metrics if (chart := _metric_chart(study, metric, "rollouts", _SMALL))]


def reward_terms(study: Study) -> list[Metric]:
    """One for each term, unless there is only one."""
    keys = dict.fromkeys(key for run in study.runs for key in run.metrics if key.startswith("reward/"))
    terms = [Metric(key, f"Reward term: {key.removeprefix('reward/')}", "mean value") for key in keys]
    return terms[:9] if len(terms) > 1 else []


def steps_a_point(study: Study) -> int:
    """How many steps are averaged into each point, so that a long run draws no more than a short one."""
    points = max(10, min(_POINTS_A_LINE, _POINTS_A_CHART // len(study.runs)))
    return max(1, -(-max(run.steps for run in study.runs) // points))


def _metric_chart(study: Study, metric: Metric, against: str, size: tuple[int, int]) -> Chart | None:
    width = steps_a_point(study)
    return _chart(study, metric, against, size, lambda run: _averaged(run.metrics.get(metric.key, []), width))


def _averaged(values: list[float | None], width: int) -> Curve:
    bins = {min(start + width, len(values)): values[start : start + width] for start in range(0, len(values), width)}
    known = {step: [value for value in part if value is not None] for step, part in bins.items()}
    return {step: mean(part) for step, part in known.items() if part}


def _chart(
    study: Study, metric: Metric, against: str, size: tuple[int, int], curve_of: Callable[[RunFiles], Curve]
) -> Chart | None:
    lines = [line for arm in study.arms for line in _lines(study, arm, against, curve_of)]
    return _placed(metric, _X_TITLES[against], size, lines)


def _placed(metric: Metric, x_title: str, size: tuple[int, int], lines: list[Line]) -> Chart | None:
    lines = [
        replace(line, values=[(float(f"{x:.6g}"), float(f"{y * metric.scale:.4g}")) for x, y in line.points])
        for line in sorted(lines, key=lambda line: not line.faint)
        if line.points
    ]
    if not (every := [(x, y * metric.scale) for line in lines for x, y in line.points]):
        return None
    marked = [] if metric.marked is None else [metric.marked]
    y = Axis.around(metric.unit, [*marked, *(y for _, y in every)], size[1] - 42, 10, size[1] // 50)
    left = 23 + 7 * max(5, *(len(label) for _, label in y.ticks))  # room for the axis's title and its longest label
    x = Axis.around(x_title, [0, *(x for x, _ in every)], left, size[0] - 18, size[0] // 80)
    lines = [replace(line, points=[(x.place(a), y.place(b * metric.scale)) for a, b in line.points]) for line in lines]
    return Chart(metric, size, x, y, lines, dots=metric.key == "accuracy" and len(every) <= 30 * len(lines))


def _lines(study: Study, arm: str, against: str, curve_of: Callable[[RunFiles], Curve]) -> Iterator[Line]:
    """A line for each seed and, once two are finished, for the mean of those at the steps that they share."""
    index, runs, curves = study.index(arm), study.arms[arm], []
    for run in runs:
        spent = run.spent(against)
        curves.append({step: (spent[step], value) for step, value in curve_of(run).items() if step <= run.steps})
    finished = [curve for run, curve in zip(runs, curves, strict=True) if run.summary]
    shared = sorted(set.intersection(*map(set, finished))) if len(finished) > 1 else []
    has_mean = len(shared) > 1
    for run, curve in zip(runs, curves, strict=True):
        yield Line(run.name, index, list(curve.values()), faint=has_mean)
    if has_mean:
        columns = [zip(*(curve[step] for curve in finished), strict=True) for step in shared]
        yield Line(
            f"{arm}, mean of {len(finished)} seeds", index, [(mean(x), mean(y)) for x, y in columns], faint=False
        )


def interval_chart(study: Study) -> dict[str, Any] | None:
    """Each comparison's interval, beside zero and the margin. Places are in percent, to suit any width."""
    if not (comparisons := study.verdict.get("comparisons")):
        return None
    scale, unit = (100, "percentage points") if comparisons[0]["bounds"] == [0, 1] else (1, "score")
    final = "held-out accuracy" if study.fractions else "held-out score"
    measure = "area under the learning curve" if study.verdict["metric"] == "area" else final
    margin = comparisons[0]["margin"] * scale
    ends = [each[end] * scale for each in comparisons for end in ("low", "high")]
    x = Axis.around(f"difference in {measure}, {unit}", [*ends, -margin, margin], 0, 100, 7)
    rows = [
        {
            "label": each.get("name") or f"{each['treatment']} \N{MINUS SIGN} {each['control']}",
            "arm": study.index(each["treatment"]) if each["treatment"] in study.arms else None,
            "figures": [f"{each[key] * scale:+.{2 if scale > 1 else 3}f}" for key in ("difference", "low", "high")],
            **{key: x.place(each[key] * scale) for key in ("low", "difference", "high")},
        }
        for each in comparisons
    ]
    level = f"{100 * (1 - comparisons[0]['alpha']):.4g}%"
    return {"x": x, "rows": rows, "margin": (x.place(-margin), x.place(margin)), "level": level}


def time_chart(study: Study) -> dict[str, Any] | None:
    """A bar for each arm: the seconds of an average run, by phase. Places are in percent."""
    seconds = {}
    for arm, runs in study.arms.items():
        if begun := [run for run in runs if run.steps]:
            parts = {name: mean([run.spent(key)[-1] for run in begun]) for key, name in _PHASES.items()}
            rest = mean([run.spent("seconds")[-1] for run in begun]) - sum(parts.values())
            seconds[arm] = parts | {"baseline and the rest": max(rest, 0)}
    if not seconds:
        return None
    totals = {arm: sum(parts.values()) for arm, parts in seconds.items()}
    x = Axis.around(
        "seconds of training" + ", mean over seeds" * (len(study.runs) > len(study.arms)),
        [0, *totals.values()],
        0,
        100,
        6,
    )
    rows = []
    for arm, parts in seconds.items():
        pieces, done = [], 0.0
        for name, value in parts.items():
            start, done = x.place(done), done + value
            text = f"{value / (totals[arm] or 1):.0%}"
            pieces.append({"x": start, "width": round(x.place(done) - start, 1), "name": name, "share": text})
        rows.append({"label": arm, "pieces": pieces, "total": done})
    return {"x": x, "rows": rows, "phases": list(next(iter(seconds.values())))}
