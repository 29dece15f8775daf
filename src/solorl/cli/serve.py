"""The command that serves the Tinker API."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer


def serve(
    model: Annotated[str, typer.Option(metavar="NAME", help="The base model: a hub name or a folder.")],
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8000,
    state: Annotated[Path, typer.Option(metavar="DIR", help="Where saved states are kept.")] = Path("solorl-state"),
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but a loopback address needs a key in SOLORL_API_KEY.")
    ] = "127.0.0.1",
) -> None:
    """Serve the Tinker API from a model on this machine, until Ctrl-C.

    Example: solorl serve --model HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
    """
    from solorl.server import launch

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("solorl.server").setLevel(logging.INFO)
    with suppress(KeyboardInterrupt):
        launch.serve(model, host, port, state)
