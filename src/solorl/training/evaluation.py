"""Greedy evaluation with one row per item, which resumes where it stopped."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from solorl import durable
from solorl.backends.protocol import Decoding
from solorl.errors import InputError
from solorl.records import Rollout, derive_seed, fingerprint
from solorl.store import layout
from solorl.store.scores import graded, mean_value, measure
from solorl.tasks.agents.world import environment_seed
from solorl.tasks.prepared import Prompt
from solorl.training.episodes import Episode, run_episodes
from solorl.training.metrics import EPISODE_KEYS, episode_metrics
from solorl.training.sampling import turn_by_turn
from solorl.training.session import Session
from solorl.training.setup import Setup

logger = logging.getLogger(__name__)

Rows = list[dict[str, Any]]


class Evaluator:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.task, self.recipe = setup, setup.task, setup.recipe
        self.problems = list(self.task.eval)
        sampling = self.recipe.sampling
        self.decoding = replace(
            setup.decoding, temperature=0.0, prompt_logprob=False, state_positions=(), for_update=False
        )
        items = [(problem.id, problem.reference) for problem in self.problems]
        self.items_id = fingerprint([items, self.task.grader_identity()])
        """Equal where scores can be paired: the same items under the same grader."""
        # Messages and not ids, so that two models with their own tokenizers can share an evaluator.
        prompts = [self.task.messages(problem) for problem in self.problems]
        task = self.task.settings
        parts: list[Any] = [self.items_id, prompts, task.prefill, task.thinking, "greedy", self.decoding.max_tokens]
        if self.task.rewards.columns != frozenset():  # a row's tests, or any column for a user's reward
            parts.append([problem.columns for problem in self.problems])
        if sampling.stop:
            parts.append({"stop": sampling.stop})
        if self.task.agent:
            parts.append([self.task.agent.evaluator_identity, [problem.columns for problem in self.problems]])
        self.id = fingerprint(parts)
        recipe = self.recipe
        self.sampled_id = fingerprint([self.id, recipe.evaluation.samples, recipe.sampling.temperature, recipe.seed])
        for column in self.recipe.evaluation.by:
            if not any(column in problem.columns for problem in self.problems):
                raise InputError(
                    f"evaluation.by: the evaluation problems have no column '{column}'. Check its spelling."
                )

    def stored(self, path: Path, checkpoint_id: str, evaluator_id: str | None = None) -> Rows:
        """The rows that `path` has so far. Those of another evaluator or checkpoint are refused."""
        rows = durable.read_rows(path)
        for number, row in enumerate(rows):
            item = self.problems[number].id if number < len(self.problems) else None
            marks = {"evaluator_id": evaluator_id or self.id, "checkpoint_id": checkpoint_id, "item_id": item}
            for key, wanted in marks.items():
                if row.get(key) != wanted:
                    raise InputError(
                        f"{path}, row {number + 1}: {key} is {row.get(key)}, not {wanted}, so it belongs to another "
                        "evaluation. Remove the file to evaluate again, or choose another --out."
                    )
            if not isinstance(row.get("value"), int | float):
                raise durable.Damaged(f"{path}, row {number + 1} has no value. Remove the file to evaluate again.")
        return rows

    def run(self, session: Session, path: Path, checkpoint_id: str, on_progress: Callable[[int, int], None]) -> Rows:
        rows = self.stored(path, checkpoint_id)

        def describe(rollout: Rollout) -> dict[str, Any]:
            return {
                "item_id": rollout.problem_id,
                "value": rollout.score.correct or 0.0,
                "prediction": rollout.score.prediction,
                "reference": rollout.reference,
                "evaluator_id": self.id,
                "checkpoint_id": checkpoint_id,
                "question": rollout.question,
                "completion": rollout.text,
                "truncated": rollout.stop_reason == "length",
                **({key: getattr(rollout, key) for key in EPISODE_KEYS} if rollout.ended else {}),
            } | ({"ungraded": True} if rollout.score.correct is None else {})

        terms = _Terms(layout.terms_path(path), len(rows))
        keep = (
            terms.add if len(self.task.rewards.identity()) + (self.task.settings.environment is not None) > 1 else None
        )
        return self._fill(session, path, rows, self.decoding, 1, lambda each: describe(each[0]), on_progress, keep)

    def run_sampled(
        self, session: Session, path: Path, checkpoint_id: str, on_progress: Callable[[int, int], None]
    ) -> Rows:
        """For pass@k: each row's `passes` counts the right answers among `evaluation.samples`."""
        decoding = replace(self.decoding, temperature=self.recipe.sampling.temperature)
        rows, samples = self.stored(path, checkpoint_id, self.sampled_id), self.recipe.evaluation.samples

        def describe(answers: Sequence[Rollout]) -> dict[str, Any]:
            values = [rollout.score.correct for rollout in answers if rollout.score.correct is not None]
            row = {"item_id": answers[0].problem_id, "value": sum(values) / max(len(values), 1), "samples": samples}
            if not values:
                row["ungraded"] = True
            passes = sum(value >= 1 for value in values)
            return row | {"passes": passes, "evaluator_id": self.sampled_id, "checkpoint_id": checkpoint_id}

        return self._fill(session, path, rows, decoding, samples, describe, on_progress)

    def _fill(
        self,
        session: Session,
        path: Path,
        rows: Rows,
        decoding: Decoding,
        samples: int,
        describe: Callable[[Sequence[Rollout]], dict[str, Any]],
        on_progress: Callable[[int, int], None],
        keep: Callable[[Sequence[Rollout]], None] | None = None,
    ) -> Rows:
        size = max(1, (256 if decoding.max_tokens <= 128 else 128) // samples)
        while len(rows) < len(self.problems):
            on_progress(len(rows), len(self.problems))
            session.stop.check()
            # Batches keep their bounds on resuming, since rounding, and so a near tie, depends on the batch.
            start = len(rows) - len(rows) % size
            prompts = [self.task.prompt(problem) for problem in self.problems[start : start + size]]
            answers = self._answer(session, prompts, decoding, samples)
            new = [describe(answers[n * samples : (n + 1) * samples]) for n in range(len(rows) - start, len(prompts))]
            if keep:
                keep(answers[-len(new) * samples :])
            durable.append_rows(path, new)
            rows += new
            session.advanced()
        durable.drop_torn_line(path)
        return rows

    def _answer(self, session: Session, prompts: list[Prompt], decoding: Decoding, samples: int) -> list[Rollout]:
        seeds = [(p, derive_seed(self.recipe.seed, "eval", p.problem.id, n)) for p in prompts for n in range(samples)]
        episodes = [Episode(prompt, seed, 0, environment_seed(prompt.problem)) for prompt, seed in seeds]
        return run_episodes(episodes, turn_by_turn(session, decoding), self.task.rewards.score, self.task)

    def summarize(self, path: Path, rows: Rows, sampled: Rows) -> dict[str, Any]:
        """`rows` are those of `path`. The key `accuracy` holds the mean of whatever `measure` names."""
        summary: dict[str, Any] = {"accuracy": mean_value(rows), "eval_items": len(rows), "evaluator_id": self.id}
        summary["measure"] = measure(rows, self.task.rewards.judged)
        if ungraded := len(rows) - len(graded(rows)):
            summary["ungraded_items"] = ungraded
        if terms := _Terms(layout.terms_path(path), len(rows)).means():
            summary["terms"] = terms
        if episodes := episode_metrics(rows):
            summary["episodes"] = episodes
        if graded(sampled):
            summary |= self._sampled_summary(sampled)
        for column in self.recipe.evaluation.by:
            parts = defaultdict(list)
            for problem, row in zip(self.problems, rows, strict=True):
                parts[str(problem.columns.get(column))].append(row)
            breakdown = {
                value: {"accuracy": mean_value(part), "items": len(graded(part))}
                for value, part in sorted(parts.items())
                if graded(part)
            }
            summary.setdefault("accuracy_by", {})[column] = breakdown
        return summary

    def _sampled_summary(self, rows: Rows) -> dict[str, Any]:
        rewards, samples = self.task.rewards, rows[0]["samples"]
        out_of_one = len(rewards.identity()) == 1 and all(0 <= row["value"] <= 1 for row in rows)
        if not (rewards.judged or out_of_one):
            logger.warning(
                "No term judges replies right or wrong, so there is no pass@k. Name one in task.eval_reward."
            )
            return {"sampled_score": mean_value(rows)}
        sizes = sorted({samples, *(1 << power for power in range(samples.bit_length()))})
        return {"pass_at": {str(k): pass_at(k, graded(rows)) for k in sizes}}


class _Terms:
    """Each term's value for the first `items` of an evaluation. It is written first, so a kill leaves it no shorter."""

    def __init__(self, path: Path, items: int) -> None:
        self.path, self.rows = path, durable.read_rows(path)[:items]
        self.whole = len(self.rows) == items
        """False for an evaluation that was begun without it, which then goes on without it."""

    def add(self, rollouts: Sequence[Rollout]) -> None:
        if self.whole:
            self.rows += [{"item_id": each.problem_id, "terms": dict(each.score.terms)} for each in rollouts]
            durable.write_bytes(self.path, durable.encode_rows(self.rows))

    def means(self) -> dict[str, dict[str, Any]]:
        """Before weighting, over the items that each term scored."""
        means = {}
        for name in self.rows[0]["terms"] if self.whole else ():
            values = [value for row in self.rows if (value := row["terms"].get(name)) is not None]
            means[name] = {"mean": math.fsum(values) / len(values) if values else None, "items": len(values)}
        return means


def pass_at(k: int, rows: Sequence[Mapping[str, Any]]) -> float:
    """The chance that k of an item's samples, drawn without replacement, hold a right one."""
    misses = [math.comb(row["samples"] - row["passes"], k) / math.comb(row["samples"], k) for row in rows]
    return math.fsum(1 - miss for miss in misses) / len(rows)
