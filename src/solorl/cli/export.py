"""`solorl export`: turn a run into a plain transformers model."""

from pathlib import Path
from typing import Annotated

import typer

import solorl


def export(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run, or its final/ folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Turn a finished run into a plain transformers model.

    The adapter is merged into the weights, and saved with the tokenizer and a model card.

    Example: solorl export runs/first --out models/first
    """
    folder = solorl.export(run, out)
    typer.echo(f"The model is in {folder}. Its README.md says how to prompt it.")
