"""What went badly in a run, judged afterwards from its metrics and evaluations."""

import math
from collections.abc import Iterator
from statistics import fmean, variance

from solorl.reporting.formats import score
from solorl.reporting.reading import RunFiles, Study

_FEWEST_STEPS = 3
_STANDARD_ERRORS = 3


def troubles(study: Study) -> dict[str, list[tuple[RunFiles, str]]]:
    """By kind, the runs that show it, each with its figures and what to change."""
    found: dict[str, list[tuple[RunFiles, str]]] = {}
    for run in study.runs:
        for kind, text in _of_run(run, study.fractions) if run.steps and run.manifest else ():
            found.setdefault(kind, []).append((run, text))
    return found


def _of_run(run: RunFiles, fractions: bool) -> Iterator[tuple[str, str]]:
    collapse = _collapse(run, fractions)
    texts = {
        "collapse": collapse,
        "truncation": _truncation(run),
        "no signal": None if collapse else _no_signal(run),
        "reward only": None if collapse else _reward_only(run, fractions),
    }
    return ((kind, text) for kind, text in texts.items() if text)


def _values(run: RunFiles, key: str) -> list[float]:
    return [value for value in run.metrics.get(key, ()) if value is not None]


def _quarter(values: list[float]) -> int:
    return min(len(values), max(_FEWEST_STEPS, len(values) // 4))


def _last(values: list[float]) -> list[float]:
    return values[len(values) - _quarter(values) :]


def _rises(before: list[float], after: list[float]) -> bool:
    """By more than the steps' own scatter explains."""
    error = math.sqrt(variance(before) / len(before) + variance(after) / len(after))
    return fmean(after) - fmean(before) > _STANDARD_ERRORS * error


def _solved(run: RunFiles) -> bool:
    return bool(correct := _last(_values(run, "correct_mean"))) and fmean(correct) > 0.8


def _collapse(run: RunFiles, fractions: bool) -> str | None:
    advice = "Lower optimizer.lr, and set evaluation.keep_best."
    rewards, entropies = _values(run, "reward_mean"), _values(run, "entropy")
    if (width := _quarter(rewards)) >= _FEWEST_STEPS and len(rewards) >= 2 * width:
        starts = range(0, len(rewards) - 2 * width + 1, max(1, width // 8))
        best, last = max((rewards[start : start + width] for start in starts), key=fmean), _last(rewards)
        if fmean(best) - fmean(last) > abs(fmean(best)) / 2 and _rises(last, best):
            return f"The mean reward fell from {fmean(best):.2g} to {fmean(last):.2g} in the last steps. {advice}"
    if fractions and len(scores := list(run.accuracies.values())) > 1:
        items = run.summary.get("eval_items", 0)
        if scores[-1] < max(scores) / 2 and (max(scores) - scores[-1]) * items >= 10:
            return f"Held-out accuracy fell from {score(max(scores))} to {score(scores[-1])}. {advice}"
    if len(entropies) >= 2 * _FEWEST_STEPS and not _solved(run):
        first, end = max(entropies[:_FEWEST_STEPS]), fmean(_last(entropies))
        if end < min(0.02, first / 10):
            return f"Entropy fell from {first:.2g} to {end:.2g} nats a token, so nothing new is tried. {advice}"
    return None


def _truncation(run: RunFiles) -> str | None:
    recipe, shares = run.manifest["recipe"], _last(_values(run, "truncated_share"))
    harmless = recipe["task"]["rewards"] == ["first_integer"] and not recipe["loss"]["mask_truncated"]
    if harmless or not shares or fmean(shares) < 0.4 or _solved(run):
        return None
    return (
        f"{fmean(shares):.0%} of the last steps' replies were cut off at sampling.max_tokens = "
        f"{recipe['sampling']['max_tokens']}. Unless replies need no ending, raise it, ask for shorter replies in "
        "task.instruction, or end them with sampling.stop."
    )


def _no_signal(run: RunFiles) -> str | None:
    updated, spreads = _values(run, "updated_rollouts"), _values(run, "reward_std")
    taught = run.manifest["recipe"].get("teacher", {}).get("name")
    idle = max(updated.count(0), 0 if taught else spreads.count(0))
    if idle < 0.8 * run.steps or (_solved(run) and idle < run.steps):
        return None
    advice = "Use harder problems." if _solved(run) else "Use easier problems or a warm start, or check task.rewards."
    return (
        f"In {idle:,} of {run.steps:,} steps no reply scored above its peers, so there was nothing to learn. {advice}"
    )


def _reward_only(run: RunFiles, fractions: bool) -> str | None:
    rewards, before = _values(run, "reward_mean"), run.accuracies.get(0)
    if len(rewards) < 2 * _FEWEST_STEPS or before is None or run.steps not in run.accuracies:
        return None
    first, last, after = rewards[: _quarter(rewards)], _last(rewards), run.accuracies[run.steps]
    if after > before + 0.01 * fractions or (fractions and after > 0.9) or not _rises(first, last):
        return None
    return (
        f"The mean reward rose from {fmean(first):.2g} to {fmean(last):.2g}, but the held-out score went from "
        f"{score(before, fractions)} to {score(after, fractions)}. Read the last rollouts: the model may earn a term "
        "without being right, have learned its training problems by heart, or only have grown surer of itself."
    )
