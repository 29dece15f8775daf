"""`solorl report`: write the page about a run or an experiment."""

from pathlib import Path
from typing import Annotated

import typer

import solorl


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run, an experiment or an evaluation.")],
) -> None:
    """Write DIR/report.html, also while training goes on.

    Example: solorl report runs/demo
    """
    typer.echo(solorl.report(folder))
