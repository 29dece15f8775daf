"""The rollouts and evaluation items that the page lets you search, chosen to fit its size."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from solorl import durable
from solorl.reporting.reading import Rows, RunFiles, Study, mean, spread
from solorl.store import layout
from solorl.store.formats import read_rollouts

_ROLLOUT_BYTES, _ITEM_BYTES = 3_500_000, 2_000_000
_STEPS_IN_ALL, _STEPS_A_RUN = 240, 40
_LONGEST_TEXT, _TURNS_AT_EACH_END = 6000, 10


def encode(value: Any) -> str:
    """JSON that can stand in a script element: with no `<`, nothing in it can end the element."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def rollouts(study: Study) -> tuple[Rows, list[str]]:
    """Rollouts of evenly spaced steps of every run, and a note on each step that could not be read."""
    most = max(2, min(_STEPS_A_RUN, _STEPS_IN_ALL // len(study.runs)))
    chosen = [(run, step) for run in study.runs for step in spread(range(1, run.steps + 1), most)]
    allowance = _ROLLOUT_BYTES // max(1, len(chosen))
    rows: Rows = []
    notes = []
    for run, step in chosen:
        try:
            found = read_rollouts(run.folder, step)
        except durable.Damaged:
            notes.append(f"The journal of {run.name} is damaged at step {step:,}.")
        else:
            limit = min(_LONGEST_TEXT, allowance // 16)
            rows += _within(allowance, (_rollout(study, run, rollout, limit) for rollout in found))
    return rows, notes


def _rollout(study: Study, run: RunFiles, rollout: dict[str, Any], limit: int) -> dict[str, Any]:
    score = rollout["score"]
    return {
        "arm": study.index(run.arm),
        "seed": run.seed,
        "step": rollout["step"],
        "question": _clip(rollout["question"], limit),
        **_said(rollout, rollout["text"], limit),
        "reference": _clip(rollout["reference"], limit // 8),
        "prediction": _clip(score["prediction"], limit // 8),
        "reward": _rounded(score["reward"]),
        "correct": _rounded(score["correct"]),
        "advantage": _rounded(mean(rollout["advantages"] or [0])),
        "truncated": rollout["stop_reason"] == "length",
    }


def items(study: Study) -> tuple[Rows, int]:
    """The evaluation items on which the sides disagree, widest gap first, and how many there are.

    The sides are an experiment's arms, or a run before and after training. An evaluation has one, and shows all items.
    """
    sides = _sides(study)
    first = next(iter(sides.values()), [{}])[0]
    shared = [item for item in first if all(item in rows for seeds in sides.values() for rows in seeds)]
    gaps = {}
    for item in shared:
        means = [mean([rows[item]["value"] for rows in seeds]) for seeds in sides.values()]
        gaps[item] = max(means) - min(means)
    wanted = [item for item in shared if gaps[item] > 1e-12 or study.kind == "evaluation"]
    wanted.sort(key=lambda item: -gaps[item])
    limit = min(_LONGEST_TEXT, _ITEM_BYTES // (100 * max(1, len(sides))))

    def described(item: str) -> dict[str, Any]:
        answers = [_answer(study, side, [rows[item] for rows in seeds], limit) for side, seeds in sides.items()]
        texts = {key: _clip(first[item][key], limit) for key in ("question", "reference")}
        return {"id": _clip(item, 200), **texts, "answers": answers}

    return list(_within(_ITEM_BYTES, map(described, wanted))), len(wanted)


def _sides(study: Study) -> dict[str, list[dict[str, dict[str, Any]]]]:
    """For each side and seed, its rows by item. Arms are set side by side only on seeds that all have finished."""
    if study.kind == "sweep":
        finished = [trial["name"] for trial in study.sweep.get("trials", ()) if trial["status"] == "finished"]
        sides = {name: [study.arms[name][0].final_rows] for name in finished}
    elif study.plan:
        seeds = [runs for runs in zip(*study.arms.values(), strict=True) if all(run.summary for run in runs)]
        sides = {arm: [runs[index].final_rows for runs in seeds] for index, arm in enumerate(study.arms) if seeds}
    else:
        (run,) = study.runs
        before = durable.read_rows(layout.evaluation_path(run.folder, 0))
        sides = {"before": [before], "after": [run.final_rows]} if study.kind == "run" else {"model": [run.final_rows]}
    return {side: [{row["item_id"]: row for row in rows} for rows in seeds] for side, seeds in sides.items()}


def _answer(study: Study, side: str, rows: Rows, limit: int) -> dict[str, Any]:
    """A side's scores by seed, and the reply of the seed that is nearest to their mean."""
    values = [row["value"] for row in rows]
    typical = min(rows, key=lambda row: abs(row["value"] - mean(values)))
    return {
        "side": side,
        "arm": study.index(side) if study.plan else None,
        "values": [_rounded(value) for value in values],
        **_said(typical, typical["completion"], limit),
        "prediction": _clip(typical["prediction"], limit // 8),
    }


def _said(row: dict[str, Any], text: str, limit: int) -> dict[str, Any]:
    """A reply, or an episode's messages and why it ended. Of many messages, those in the middle go."""
    if not row.get("ended"):
        return {"text": _clip(text, limit)}
    turns = [(message["role"], _spoken(message)) for message in row["messages"]]
    if (spare := len(turns) - 2 * _TURNS_AT_EACH_END) > 1:
        turns[_TURNS_AT_EACH_END:-_TURNS_AT_EACH_END] = [("…", f"{spare:,} messages left out")]
    share = max(limit // max(len(turns), 1), 2)
    error = _clip(row.get("score", {}).get("error"), limit // 8) if row["ended"] == "error" else None
    return {"turns": [[_clip(role, 20), _clip(each, share)] for role, each in turns], "ended": error or row["ended"]}


def _spoken(message: dict[str, Any]) -> str:
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls = [f"{each.get('name')}({json.dumps(each.get('arguments'), ensure_ascii=False)})" for each in functions]
    return "\n".join(filter(None, [message["content"], *calls]))


def _within(allowance: int, rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for row in rows:
        allowance -= len(encode(row).encode(errors="backslashreplace")) + 1
        if allowance < 0:
            return
        yield row


def _clip(text: str | None, limit: int) -> str | None:
    """The middle goes, since the answer is at the end."""
    if text is None or len(text) <= limit + 50:
        return text
    half = limit // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[len(text) - half :]}"


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")
