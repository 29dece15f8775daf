"""Keeps one folder from holding grades by two sets of rules.

A folder from before today's rules goes on only if they give each of its stored replies the grade that it has. It then
ends as if they had held from the start.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from solorl import durable
from solorl.errors import InputError
from solorl.records import Problem, Reply, Rollout
from solorl.store import layout
from solorl.store.journal import Journal
from solorl.store.manifest import GRADING
from solorl.tasks.prepared import PreparedTask

_DATA_KEYS = {"task.train", "task.eval"}


def refuse_other_grades(task: PreparedTask, folder: Path, manifest: dict[str, Any]) -> None:
    if _is_earlier(manifest) and (change := next(_changes(task, folder), None)):
        raise InputError(
            f"{folder} was graded by the rules of an earlier solorl, and cannot go on under today's: {change}. "
            "Its results stay readable. Finish it with the solorl that began it, or choose another --out."
        )


def refuse_other_answers(task: PreparedTask, folder: Path, manifest: dict[str, Any], changed: dict[str, str]) -> None:
    """Data that nobody touched has another digest once one of its answers is read differently."""
    if not (_is_earlier(manifest) and changed and changed.keys() <= _DATA_KEYS):
        return
    stored = {rollout.problem_id: rollout.reference for rollout in _rollouts(folder)}
    stored |= {row["item_id"]: row["reference"] for _, row in _evaluated(folder)}
    for split in (task.train, task.eval):
        for index, problem in enumerate(split):
            if (before := stored.get(problem.id, problem.reference)) != problem.reference:
                raise InputError(
                    f"{folder} was started with the answer {before!r:.80} for {split.where(index)}, which now reads "
                    f"{problem.reference!r:.80}. Its results stay readable. If the row was edited, undo that. If not, "
                    "finish it with the earlier solorl that began it, or choose another --out."
                )


def _is_earlier(manifest: dict[str, Any]) -> bool:
    return bool(manifest) and manifest.get("grading") != GRADING


def _rollouts(folder: Path) -> Iterator[Rollout]:
    journal, step = Journal(folder), 1
    while batch := journal.prepared(step):
        yield from (*batch.rollouts, *batch.discarded)
        step += 1


def _evaluated(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    curve = [layout.evaluation_path(folder, step) for step in layout.evaluated_steps(folder)]
    for path in curve or [folder / layout.EVALUATION]:
        yield from ((path, row) for row in durable.read_rows(path) if "completion" in row)


def _changes(task: PreparedTask, folder: Path) -> Iterator[str]:
    train, evaluated = _places(task.train), _places(task.eval)
    for rollout in _rollouts(folder):
        if (index := train.get(rollout.problem_id)) is not None:
            reply = task.reply(task.prompt(task.train[index]), rollout.sampled_ids, rollout.stop_reason == "stop")
            for change in _rollout_changes(task, rollout, reply):
                yield f"in step {rollout.step}, the reply {rollout.text[-100:]!r} to {task.train.where(index)} {change}"
    for path, row in _evaluated(folder):
        if (index := evaluated.get(row["item_id"])) is not None:
            prompt = task.prompt(task.eval[index])
            reply = Reply(prompt.problem, row["completion"], not row["truncated"], prompt.thinking)
            score = task.rewards.builtin_score(reply)
            if score.correct not in (None, row["value"]) and not score.error:
                yield (
                    f"in {path.relative_to(folder)}, the reply {reply.text[-100:]!r} to {task.eval.where(index)} "
                    f"got {row['value']:g} and now gets {score.correct:g}"
                )


def _rollout_changes(task: PreparedTask, rollout: Rollout, reply: Reply) -> Iterator[str]:
    """Users' functions may cost money or be random, so they are not called again: their input is compared."""
    before, after = rollout.score, task.rewards.builtin_score(reply)
    if None in after.terms.values() and reply.text != rollout.text:
        yield f"now reaches the reward functions as {reply.text[-100:]!r}"
    for name, value in after.terms.items():
        # A comparison that ran into its time limit may not do so twice.
        if value not in (None, before.terms[name]) and not (before.error or after.error):
            yield f"got {before.terms[name]:g} from {name} and now gets {value:g}"


def _places(problems: Sequence[Problem]) -> dict[str, int]:
    return {problem.id: index for index, problem in enumerate(problems)}
