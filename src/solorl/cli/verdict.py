"""`solorl verdict`: decide from per-item score files."""

import json
from pathlib import Path
from typing import Annotated

import typer


def verdict(
    control: Annotated[list[Path], typer.Option(metavar="FILE", help="The control's scores. Repeat for each seed.")],
    treatment: Annotated[
        list[Path], typer.Option(metavar="FILE", help="The treatment's scores, in the same order of seeds.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
    margin: Annotated[float, typer.Option(help="The largest difference that does not matter, in score units.")] = 0.01,
    alpha: Annotated[float, typer.Option(help="The error rate: 0.05 gives a 95% interval.")] = 0.05,
    method: Annotated[str, typer.Option(help="auto, tango, betting, hoeffding or seeds.")] = "auto",
    comparisons: Annotated[int, typer.Option(help="How many comparisons share alpha.")] = 1,
    bounds: Annotated[
        tuple[float, float], typer.Option(metavar="LOW HIGH", help="The lowest and highest possible score.")
    ] = (0.0, 1.0),
) -> None:
    """Decide between two sides from any tool's score files.

    Each file is JSONL or CSV with an item_id and a value for each item. Items are paired by id.

    Example: solorl verdict --control before.jsonl --treatment after.csv
    """
    from solorl.experiments.scores import read_scores
    from solorl.experiments.verdict import decide, verdict_table

    arms = {"control": [read_scores(path) for path in control], "treatment": [read_scores(path) for path in treatment]}
    for note in (note for runs in arms.values() for run in runs for note in run.notes):
        typer.echo(note, err=True)
    comparison = decide(
        arms,
        {"treatment": 1, "control": -1},
        control="control",
        treatment="treatment",
        margin=margin,
        alpha=alpha,
        method=method,
        comparisons=comparisons,
        bounds=bounds,
    )
    typer.echo(json.dumps(comparison.to_json()) if as_json else verdict_table([comparison]))
