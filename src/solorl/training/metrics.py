"""A step's row of metrics, and a run's totals."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from statistics import pstdev
from typing import Any

import numpy as np

from solorl.algorithms.losses import clipped
from solorl.algorithms.temperature import entropy
from solorl.backends.protocol import UpdateResult
from solorl.engine.tree import count_nodes
from solorl.records import Datum, Rollout
from solorl.store.journal import Batch

_UNSAMPLED = {"rollouts": 0, "sampled_tokens": 0, "computed_tokens": 0, "seconds": 0.0}
_LARGEST_GAP = 100.0
EPISODE_KEYS = ("messages", "ended", "turns", "tool_calls", "tool_errors")


def _chosen(datum: Datum) -> np.ndarray:
    return np.array(datum.action_mask, bool)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return math.fsum(known) / len(known) if known else None


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def episode_metrics(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Of rows with `EPISODE_KEYS`. A task of one turn has none."""
    if not any(row.get("ended") for row in rows):
        return {}
    return {
        "turns_mean": _mean(row["turns"] for row in rows),
        **{key: sum(row[key] for row in rows) for key in ("tool_calls", "tool_errors")},
        **{f"ended/{why}": sum(row["ended"] == why for row in rows) for why in ("done", "turns", "tokens", "error")},
    }


def rollout_metrics(trained: Sequence[Rollout], spent: Sequence[Rollout]) -> dict[str, Any]:
    """Counts are of all that was `spent`, a curriculum's filtering included. Means are of what is `trained` on."""
    terms = dict.fromkeys(name for rollout in trained for name in rollout.score.terms)
    rewards = [rollout.score.reward for rollout in trained if rollout.score.reward is not None]
    lengths = [sum(rollout.action_mask) for rollout in trained]
    return {
        "reward_mean": _mean(rollout.score.reward for rollout in trained),
        "reward_std": pstdev(rewards) if rewards else None,
        "correct_mean": _mean(rollout.score.correct for rollout in trained),
        **{f"reward/{name}": _mean(rollout.score.terms.get(name) for rollout in trained) for name in terms},
        "rollouts": len(spent),
        "trained_rollouts": len(trained),
        "prompts": len({rollout.group for rollout in spent}),
        "sampled_tokens": sum(sum(rollout.action_mask) for rollout in spent),
        "reply_tokens_mean": _mean(lengths),
        "reply_tokens_max": max(lengths, default=None),
        "truncated_share": _mean(rollout.stop_reason == "length" for rollout in trained),
        "ungraded": sum(rollout.score.reward is None for rollout in spent),
        "grader_errors": sum(rollout.score.error is not None for rollout in spent),
        **episode_metrics([{key: getattr(rollout, key) for key in EPISODE_KEYS} for rollout in spent]),
        "entropy": entropy(trained),
    }


def kl_metrics(rollouts: Sequence[Rollout], initial: Sequence[Sequence[float]] | None) -> dict[str, Any]:
    """A token's mean KL divergence from the starting model, by the estimate that is never negative, as in TRL."""
    if initial is None:
        return {}
    gaps = (
        min(start - sampled, _LARGEST_GAP)
        for rollout, row in zip(rollouts, initial, strict=True)
        for start, sampled in compress(zip(row, rollout.sampler_logprobs, strict=True), rollout.action_mask)
    )
    return {"kl": _finite(_mean(math.expm1(gap) - gap for gap in gaps))}


def _log_ratios(batch: Batch, results: Sequence[UpdateResult]) -> np.ndarray:
    """Of the learner's probability over the sampler's, for each chosen token, before the first update."""
    first = next((result.logprobs for result in results if result.finite and batch.rollouts), ())
    pairs = [(datum, values) for datum, values in zip(batch.datums, first, strict=False) if values is not None]
    return np.concatenate([[], *(np.subtract(values, d.sampler_logprobs)[_chosen(d)] for d, values in pairs)])


def logprob_gap(batch: Batch, results: Sequence[UpdateResult]) -> float | None:
    ratios = _log_ratios(batch, results)
    return float(abs(ratios).mean()) if ratios.size else None


def commit_record(batch: Batch, results: Sequence[UpdateResult], seconds: float) -> dict[str, Any]:
    datums, prepared = batch.datums, _UNSAMPLED | batch.metrics
    active = [datum for datum in datums if results and any(datum.advantages)]
    scored = [
        [(datum, np.array(values)) for datum, values in zip(datums, result.logprobs, strict=True) if values is not None]
        for result in results
        if result.finite
    ]
    ratios = _log_ratios(batch, results)
    clips = [clipped(batch.loss, datum, values)[_chosen(datum)] for pairs in scored for datum, values in pairs]
    updated_tokens = count_nodes([datum.prompt_ids + datum.sampled_ids[:-1] for datum in active])
    updates = [
        {"loss": _finite(r.loss), "gradient_norm": _finite(r.gradient_norm), "finite": r.finite}
        | {"token_budgets": r.token_budgets}
        for r in results
    ]
    metrics = {
        "step": batch.step,
        **batch.metrics,
        **prepared,
        **{key: updates[0][key] if updates else 0.0 for key in ("loss", "gradient_norm")},
        "lr": batch.lr,
        "logprob_gap": logprob_gap(batch, results),
        "sampler_kl": _finite(float((np.expm1(ratios) - ratios).mean())) if ratios.size else None,
        **({"policy_kl": results[0].policy_kl} if batch.measured else {}),
        "clipped_share": float(np.concatenate(clips).mean()) if clips else 0.0,
        "updated_rollouts": len(active),
        "nonfinite_updates": sum(not result.finite for result in results),
        "computed_tokens": prepared["computed_tokens"] + updated_tokens * len(results),
        "update_seconds": seconds,
        "seconds": prepared["seconds"] + seconds,
    }
    problems = sorted({rollout.problem_id for rollout in (*batch.rollouts, *batch.discarded)})
    return {"updates": updates, "metrics": metrics, "problem_ids": problems, "lost_rollouts": batch.lost_rollouts}


@dataclass
class Totals:
    """What a run has spent. The first three are the units of a budget."""

    rollouts: int = 0
    tokens: int = 0
    seconds: float = 0.0
    sampled_tokens: int = 0
    lost_rollouts: int = 0
    nonfinite_updates: int = 0
    problems: set[str] = field(default_factory=set)

    def add(self, record: dict[str, Any]) -> None:
        row = record["metrics"]
        self.rollouts += row["rollouts"]
        self.tokens += row["computed_tokens"]
        self.seconds += row["seconds"]
        self.sampled_tokens += row["sampled_tokens"]
        self.nonfinite_updates += row["nonfinite_updates"]
        self.lost_rollouts += record["lost_rollouts"]
        self.problems.update(record["problem_ids"])

    def to_json(self) -> dict[str, Any]:
        counts = {key: value for key, value in vars(self).items() if key not in ("tokens", "problems")}
        return counts | {"computed_tokens": self.tokens, "distinct_problems": len(self.problems)}
