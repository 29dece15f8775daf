"""The evaluation items that the page lets you search, chosen to fit its size."""

from collections.abc import Iterable, Iterator
from typing import Any

from solorl import durable
from solorl.reporting.excerpts import LONGEST_TEXT, clip, rounded, said, size
from solorl.reporting.reading import Rows, Study, mean
from solorl.store import layout

_ITEM_BYTES = 2_000_000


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
    limit = min(LONGEST_TEXT, _ITEM_BYTES // (100 * max(1, len(sides))))

    def described(item: str) -> dict[str, Any]:
        answers = [_answer(study, side, [rows[item] for rows in seeds], limit) for side, seeds in sides.items()]
        texts = {key: clip(first[item][key], limit) for key in ("question", "reference")}
        return {"id": clip(item, 200), **texts, "answers": answers}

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
        "values": [rounded(value) for value in values],
        **said(typical, typical["completion"], limit),
        "prediction": clip(typical["prediction"], limit // 8),
    }


def _within(allowance: int, rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for row in rows:
        allowance -= size(row)
        if allowance < 0:
            return
        yield row
