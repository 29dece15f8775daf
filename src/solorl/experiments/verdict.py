"""From each arm's per-item scores to an interval for a contrast, and what it means in words."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from solorl.errors import InputError
from solorl.experiments import intervals, sample_size
from solorl.experiments.scores import Scores, pair
from solorl.records import Record
from solorl.terminal import text_table

ONE_SEED = {"tango": intervals.tango, "betting": intervals.betting, "hoeffding": intervals.hoeffding}
METHODS = ("auto", *ONE_SEED, "seeds")


@dataclass(frozen=True, slots=True)
class Comparison(Record):
    """One contrast, decided. `difference` is treatment minus control; it and its interval are in the scores' units."""

    control: str
    treatment: str
    difference: float
    low: float
    high: float
    method: str
    seeds: int
    items: int
    verdict: str
    """better, worse, equivalent or inconclusive."""
    non_inferior: bool
    control_mean: float
    """Of the arms with a negative weight, averaged by weight; `treatment_mean` is that of the others."""
    treatment_mean: float
    margin: float
    alpha: float
    """This comparison's share of the alpha that was asked for."""
    about: str
    """checkpoints for one seed, methods for several."""
    sentence: str
    bounds: tuple[float, float] = (0.0, 1.0)


def decide(
    arms: Mapping[str, Sequence[Scores]],
    weights: Mapping[str, float],
    *,
    control: str,
    treatment: str,
    margin: float = 0.01,
    alpha: float = 0.05,
    method: str = "auto",
    comparisons: int = 1,
    bounds: tuple[float, float] = (0.0, 1.0),
) -> Comparison:
    """Decide the contrast `weights` over `arms`, each of which has one `Scores` per seed, in the same seed order.

    `control` and `treatment` label the two sides. `comparisons` is how many contrasts share `alpha` (Bonferroni).
    """
    _check_settings(margin, alpha, method, comparisons, bounds)
    _check_weights(weights, arms)
    alpha /= comparisons
    names = sorted(name for name in weights if weights[name])
    contrast = np.array([weights[name] for name in names], float)
    scores = pair({name: arms[name] for name in names}, bounds)  # [arms, seeds, items]
    _, seeds, items = scores.shape

    step = _binary_step(scores, bounds) if len(names) == 2 else None
    method = _choose(method, seeds, binary=step is not None)
    # The largest difference that the scores allow, by which the intervals' [-1, 1] is scaled.
    reach = float(contrast.clip(0).sum()) * (step or bounds[1] - bounds[0])
    differences = np.einsum("a,asi->si", contrast, scores)
    table = (differences / reach).clip(-1, 1)
    interval = intervals.seeds(table, alpha) if method == "seeds" else ONE_SEED[method](table[0], alpha)
    difference = float(differences.mean())
    low, high = min(reach * float(interval.low), difference), max(reach * float(interval.high), difference)

    means = scores.mean((1, 2))
    result = Comparison(
        control=control,
        treatment=treatment,
        difference=difference,
        low=low,
        high=high,
        method=method,
        seeds=seeds,
        items=items,
        verdict=classify(low, high, margin),
        non_inferior=low > -margin,
        control_mean=float(np.average(means, weights=(-contrast).clip(0))),
        treatment_mean=float(np.average(means, weights=contrast.clip(0))),
        margin=margin,
        alpha=alpha,
        about="methods" if seeds > 1 else "checkpoints",
        sentence="",
        bounds=(float(bounds[0]), float(bounds[1])),
    )
    parts = [_finding(result), _scope(result, table, scores)]
    if left_out := len(arms[names[0]][0].values) - items:
        parts.append(f"It leaves out {left_out:,} more that got no score in some run.")
    if result.verdict == "inconclusive":
        parts.append(_way_to_settle(result, table, reach))
    return replace(result, sentence=" ".join(parts))


def classify(low: float, high: float, margin: float) -> str:
    if low > 0:
        return "better"
    if high < 0:
        return "worse"
    return "equivalent" if -margin <= low and high <= margin else "inconclusive"


def verdict_table(comparisons: Iterable[Comparison]) -> str:
    """A plain-text table with a row for each comparison, and then their sentences."""
    results = list(comparisons)
    rows = [["treatment", "control", "means", "difference", "interval", "method", "seeds", "items", "verdict"]]
    for result in results:
        means = " vs ".join(_mean(result, mean) for mean in (result.treatment_mean, result.control_mean))
        interval = f"[{_signed(result, result.low)}, {_signed(result, result.high)}]"
        cells = [result.treatment, result.control, means, _signed(result, result.difference), interval]
        rows.append([*cells, result.method, str(result.seeds), str(result.items), result.verdict])
    return "\n\n".join([text_table(rows), *(result.sentence for result in results)])


def _check_settings(margin: float, alpha: float, method: str, comparisons: int, bounds: tuple[float, float]) -> None:
    if method not in METHODS:
        raise InputError(f"There is no method '{method}'. Choose one of: {', '.join(METHODS)}.")
    if not 1e-12 <= alpha <= 0.5:
        raise InputError(f"alpha is {alpha:g}. Give an error rate from 1e-12 to 0.5, such as 0.05 for a 95% interval.")
    if not 1 <= comparisons <= 10**6:
        raise InputError(f"comparisons is {comparisons!r:.20}. Give how many comparisons share alpha: 1 to 1,000,000.")
    span = bounds[1] - bounds[0]
    if not 0 < span < math.inf:
        raise InputError(f"The bounds are {bounds[0]:g} and {bounds[1]:g}. Give two finite numbers, the lower first.")
    if not 0 <= margin < span:
        raise InputError(
            f"margin is {margin:g}. Give it in the scores' units, at least 0 and below {span:g}: "
            f"one point is {span / 100:g}."
        )


def _check_weights(weights: Mapping[str, float], arms: Mapping[str, Sequence[Scores]]) -> None:
    for name in weights:
        if name not in arms:
            raise InputError(f"The contrast weighs '{name}', which is not an arm. The arms are: {', '.join(arms)}.")
    size = sum(map(abs, weights.values()))
    if not 0 < size < math.inf or abs(sum(weights.values())) > 1e-9 * size:
        raise InputError(
            f"The contrast {dict(weights)} is not a difference. Give weights that sum to 0, such as 1 and -1."
        )


def _binary_step(scores: np.ndarray, bounds: tuple[float, float]) -> float | None:
    """The gap between a right and a wrong answer, if those are the only two scores."""
    for wrong, right in (bounds, (0.0, 1.0)):
        if np.isin(scores, (wrong, right)).all():
            return right - wrong
    return None


def _choose(method: str, seeds: int, *, binary: bool) -> str:
    if method == "auto":
        return "seeds" if seeds > 1 else "tango" if binary else "betting"
    if method == "seeds" and seeds == 1:
        raise InputError("The method 'seeds' needs two or more seeds an arm. Add seeds, or use the method 'auto'.")
    if method != "seeds" and seeds > 1:
        raise InputError(
            f"The method '{method}' allows for the choice of items but not for variation between the {seeds} seeds. "
            "Use the method 'seeds', or give one seed an arm to compare two checkpoints."
        )
    if method == "tango" and not binary:
        raise InputError("The method 'tango' needs two arms whose scores are all 0 or 1. Use the method 'betting'.")
    return method


def _finding(result: Comparison) -> str:
    unit = " points" if _is_fraction(result) else ""
    margin = f"the margin of ±{result.margin * (100 if unit else 1):g}{unit}"
    claim = {
        "better": f"{result.treatment} is better than {result.control}",
        "worse": f"{result.treatment} is worse than {result.control}",
        "equivalent": f"{result.treatment} is equivalent to {result.control}, within {margin}",
        "inconclusive": f"{result.treatment} against {result.control} is inconclusive",
    }[result.verdict]
    difference, low, high = (_signed(result, value) for value in (result.difference, result.low, result.high))
    finding = f"{claim}: {difference}{unit} ({100 * (1 - result.alpha):.4g}% interval {low} to {high})."
    if result.non_inferior and result.verdict in ("worse", "inconclusive"):
        finding += f" Any loss is within {margin}."
    return finding


def _scope(result: Comparison, table: np.ndarray, scores: np.ndarray) -> str:
    items = f"{result.items:,} item{'s' * (result.items > 1)}"
    if result.seeds == 1:
        scope = f"This is about these checkpoints, on {items}; a verdict on the methods takes several seeds."
    else:
        scope = f"This is about the methods, over {result.seeds} seeds and {items}."
    if scores.min() == scores.max():
        scope += f" Every score is {scores.min():g}, so these items may be too hard or too easy to show a difference."
    elif result.seeds > 1 and (table == table[0]).all():
        scope += " Every seed gave the same differences, so check that they are separate runs."
    return scope


def _way_to_settle(result: Comparison, table: np.ndarray, reach: float) -> str:
    # The interval has to clear zero or fit within the margin, whichever comes sooner.
    size = abs(result.difference)
    target = max(size, result.margin - size) / reach
    if target < 1e-9:
        return "No number of seeds or items settles a difference of 0 without a margin: set one."
    if result.seeds == 1:
        items = sample_size.items_needed(table, result.method, result.alpha, target)
        return f"If the difference holds, about {items:,} items would settle it."
    needed = sample_size.seeds_and_items_needed(table, result.alpha, target)
    if needed is None:
        return "No practical number of seeds or items would settle a difference this small: set a wider margin."
    seeds, items = needed
    where = "these items" if items == result.items else f"{items:,} items"
    return f"If the difference holds, about {seeds} seeds on {where} would settle it."


def _is_fraction(result: Comparison) -> bool:
    """Scores between 0 and 1 are shown as percentages, and their differences as points."""
    return result.bounds == (0, 1)


def _mean(result: Comparison, value: float) -> str:
    return f"{value:.1%}" if _is_fraction(result) else f"{value:.4g}"


def _signed(result: Comparison, value: float) -> str:
    return f"{100 * value:+.2f}" if _is_fraction(result) else f"{value:+.3g}"
