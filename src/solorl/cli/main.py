"""The `solorl` program: its commands, and how a failure becomes a message and an exit status."""

import functools
import inspect
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import solorl
from solorl import process
from solorl.cli import chat, data, export, output, recipe, report, runs, serve, verdict
from solorl.errors import SolorlError, Stopped
from solorl.store.folder import without_secrets
from solorl.terminal import printable

COMMANDS: dict[str, Callable[..., None]] = {
    "train": runs.train,
    "compare": runs.compare,
    "sweep": runs.sweep,
    "check": runs.check,
    "eval": runs.evaluate,
    "chat": chat.chat,
    "verdict": verdict.verdict,
    "data": data.data,
    "report": report.report,
    "export": export.export,
    "recipe": recipe.recipe,
    "serve": serve.serve,
}

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"solorl {solorl.__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Reinforcement learning of language models on verifiable rewards.

    Start with: solorl compare demo --out runs/demo

    Exit status: 0 done, 1 failed, 2 bad input, 75 stopped early and resumable.
    """


def _explained(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except SolorlError as error:
            text = printable(without_secrets(str(error)))
            print(("" if isinstance(error, Stopped) else "Error: ") + text, file=sys.stderr)
            raise typer.Exit(error.exit_status) from None
        except KeyboardInterrupt:
            print("Interrupted. Run the same command again to resume.", file=sys.stderr, flush=True)
            os._exit(Stopped.exit_status)  # without waiting for threads that are in the middle of a step

    return run


def _help(command: Callable[..., None]) -> str:
    """The docstring, with each example marked to stay on one line, so that it can be copied."""
    return inspect.cleandoc(command.__doc__ or "").replace("\n\nExample:", "\n\n\b\nExample:")


for _name, _command in COMMANDS.items():
    app.command(_name, help=_help(_command))(_explained(_command))


def main() -> None:
    process.tune()  # before a user's reward file can import torch
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for text that the terminal's encoding lacks
    try:
        app(prog_name="solorl")
    except SystemExit as end:
        output.end_despite_threads(end.code if isinstance(end.code, int) else 1)
        raise
