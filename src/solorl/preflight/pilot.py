"""Preflight checks of a task and of a few real steps, which run in a scratch folder."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, groupby
from typing import Any

import numpy as np

from solorl.algorithms.datums import graded
from solorl.preflight.checks import Check, at_least, at_most
from solorl.preflight.numerics import compare_vectors
from solorl.preflight.reference import reference_advantages
from solorl.records import Rollout, Sample
from solorl.store.budgets import SPENT
from solorl.store.journal import Batch
from solorl.training.episodes import Episode, heard_from
from solorl.training.setup import Setup

_GRADED_REFERENCES, _REPLAYED = 100, 3


def check_grader(setup: Setup) -> Iterator[Check]:
    task = setup.task
    problems = [*task.train.sample(_GRADED_REFERENCES), *task.eval.sample(_GRADED_REFERENCES)]
    ideal = [(problem, task.rewards.ideal_reply(problem)) for problem in problems if problem.reference]
    if replies := [task.written_reply(problem, text) for problem, text in ideal if text is not None]:
        scores = task.rewards.score(replies)
        refused = [reply.problem for reply, score in zip(replies, scores, strict=True) if not score.correct]
        detail = "".join(f"refuses {problem.reference!r:.60} of problem {problem.id}" for problem in refused[:1])
        advice = "The grader marks the task's own answers wrong. Check task.answer_column, or change task.rewards."
        yield at_least("grader accepts references", 1 - len(refused) / len(replies), 0.98, advice, detail)


def check_advantages(setup: Setup, first: Batch) -> Iterator[Check]:
    """At the first step the policy is the starting model, so a KL penalty adds only rounding."""
    found, wanted = np.concatenate(first.advantages), np.concatenate(reference_advantages(setup, first.rollouts))
    if wanted.any() or not setup.recipe.loss.kl_penalty:
        advice = "Advantages differ from their definition. If the baseline is your own, `predict` must change nothing."
        limit = 1e-6 + setup.recipe.loss.kl_penalty / 10
        yield compare_vectors("advantages", found, wanted, limit, advice)


def check_steps(setup: Setup, batches: list[Batch], rows: list[dict[str, Any]]) -> Iterator[Check]:
    recipe, rollouts = setup.recipe, [rollout for batch in batches for rollout in batch.rollouts]
    sizes = np.concatenate([np.unique([r.group for r in batch.rollouts], return_counts=True)[1] for batch in batches])
    advice = "The curriculum or the backend gave other rollouts than the recipe asks for."
    yield at_most("groups of another size", (sizes != recipe.group_size).sum(), 0, advice)
    filled = min(len(batch.rollouts) for batch in batches) / recipe.rollouts
    advice = "Steps have fewer rollouts than the recipe asks for. Raise curriculum.max_refills."
    yield at_least("share of a step filled", filled, 0.5 if recipe.curriculum.drop_uniform_groups else 1, advice)
    advice = "The loss or its gradient was not finite. Scale the reward down, or lower optimizer.lr."
    yield at_most("updates that were not finite", sum(row["nonfinite_updates"] for row in rows), 0, advice)

    vary = _rewards_vary(rollouts)
    moving = statistics.fmean(vary and any(row) for batch in batches for row in batch.advantages)
    advice = (
        "Rewards do not vary, or not within any group, so nothing would be learned. Use problems that the model solves "
        "sometimes, check the reward, or raise sampling.max_tokens."
    )
    yield at_least("rewards vary", moving, 0.01, advice, "share of rollouts with an advantage")
    yield from _check_truncation(setup, rollouts)
    if setup.task.agent:
        yield from _check_episodes(setup, rollouts)
    if batches[-1].metrics.get("effective_neighbors_p10") is not None:
        yield from _check_kernel(setup, batches)


def _rewards_vary(rollouts: Sequence[Rollout]) -> bool:
    return len({rollout.reward for rollout in graded(rollouts)}) > 1


def _check_episodes(setup: Setup, rollouts: list[Rollout]) -> Iterator[Check]:
    """These only warn: a model may yet learn its tools, and an environment may rightly read a clock."""
    errors = [rollout.score.error or "" for rollout in rollouts if rollout.ended == "error"]
    advice = "These episodes teach nothing. Mend the environment, or raise task.tool_seconds."
    checks = [at_most("episodes that failed", len(errors) / len(rollouts), 0.1, advice, "".join(errors[:1])[:200])]
    if setup.task.tool_schemas or any(rollout.tool_calls for rollout in rollouts):
        share = statistics.fmean(rollout.tool_calls > rollout.tool_errors for rollout in rollouts)
        advice = "Hardly any call of a tool works. Show some in task.examples, or begin with a [warm_start]."
        checks.append(at_least("episodes that use a tool", share, 0.01, advice))
    longest = sorted((r for r in rollouts if r.ended != "error"), key=lambda r: -r.turns)[:_REPLAYED]
    differing = sum(_replayed(setup, rollout) != _replayed(setup, rollout) for rollout in longest)
    advice = (
        "The same seed and moves gave another episode, so a run that is killed inside a step will not resume to the "
        "same bits. Draw all chance from the seed, if you can."
    )
    checks.append(at_most("episodes repeat", differing, 0, advice, f"of {len(longest)} that were played twice"))
    yield from (replace(check, status="warn") if check.status == "fail" else check for check in checks)


def _replayed(setup: Setup, rollout: Rollout) -> Any:
    """All that the world says to a rollout's moves."""
    task = setup.task
    runs = groupby(zip(rollout.action_mask, rollout.sampled_ids, strict=True), key=lambda pair: pair[0])
    turns = [tuple(token for _, token in run) for chosen, run in runs if chosen]
    moves = cycle(Sample(ids, (0.0,) * len(ids), "stop") for ids in turns)
    problem = next(problem for problem in task.train if problem.id == rollout.problem_id)
    return heard_from(Episode(task.prompt(problem), 0), lambda requests: [next(moves)], task)


def _check_truncation(setup: Setup, rollouts: list[Rollout]) -> Iterator[Check]:
    """It is left out where the replies are seen to need no ending."""
    cut, task = [rollout for rollout in rollouts if rollout.stop_reason == "length"], setup.task
    # `math` and `think` also pay a cut-off reply whose last number happens to be right.
    earning = _rewards_vary(cut) and not task.wants_a_box
    if setup.recipe.loss.mask_truncated or (task.needs_ending and not earning):
        advice = "Nearly every reply is cut off before its end. Raise sampling.max_tokens."
        yield at_most("truncated share", len(cut) / len(rollouts), 0.9, advice)


def _check_kernel(setup: Setup, batches: list[Batch]) -> Iterator[Check]:
    varied, last = [batch for batch in batches if _rewards_vary(batch.rollouts)], batches[-1]
    key = "baseline.tau" if setup.recipe.baseline.type == "tfidf" else "baseline.bandwidth"
    advice = f"The kernel is nearly empty: many prompts have no neighbours. Raise {key} or rollouts."
    yield at_least("kernel has neighbours", last.metrics["effective_neighbors_p10"], 2, advice, "10th percentile")
    # Later steps also differ from it by the mean of older rewards, which says nothing of the kernel.
    for batch in varied[:1]:
        spread = np.std([rollout.reward for rollout in graded(batch.rollouts)])
        distance = (batch.metrics["distance_from_batch_mean"] or 0) / spread
        advice = f'The kernel is just the batch mean. Lower {key}, or use baseline.type = "batch_mean".'
        detail = "mean distance, in standard deviations of the reward"
        yield at_least("kernel differs from batch mean", distance, 0.005, advice, detail)


def estimate_seconds(setup: Setup, rows: list[dict[str, Any]]) -> float:
    """Of one whole run with its evaluations, at the pilot's pace."""
    recipe, evaluation = setup.recipe, setup.recipe.evaluation

    def per_step(key: str) -> float:
        return statistics.fmean(row[key] for row in rows)

    steps = recipe.budget.amount / per_step(SPENT[recipe.budget.unit]) if recipe.budget.amount else recipe.steps
    passes = 1 + (math.ceil(steps / evaluation.every) if evaluation.every else 1) + evaluation.samples
    # A group shares its prompt, so an item costs more than a rollout of a group, and less than the whole group.
    per_item = per_step("sample_seconds") / math.sqrt(per_step("prompts") * per_step("rollouts"))
    return steps * per_step("seconds") + passes * len(setup.task.eval) * per_item
