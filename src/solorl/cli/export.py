"""`solorl export`: turn a run into a plain transformers model."""

from pathlib import Path
from typing import Annotated

import typer

import solorl
from solorl.cli.output import diverted


def export(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run, finished or not, its best/ or a checkpoint.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    push_to_hub: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Also upload it. A new repository is private.")
    ] = None,
) -> None:
    """Turn a run's weights into a plain transformers model.

    The adapter is merged into the weights, and saved with the tokenizer and a model card.

    Example: solorl export runs/first --out models/first
    """
    with diverted():
        folder = solorl.export(run, out, push_to_hub=push_to_hub)
    typer.echo(f"The model is in {folder}. Its README.md says how to prompt it.")
    if push_to_hub:
        typer.echo(f"It is on the hub as {push_to_hub}.")
