"""`solorl chat`: talk to a run's weights."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from solorl.cli.output import diverted
from solorl.terminal import printable

if TYPE_CHECKING:
    from solorl.records import Message
    from solorl.training.speaker import Speaker

_AFRESH = "/new"


def chat(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A run, its best/, a checkpoint, an adapter or a model.")
    ],
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="One question. Without it, converse.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The longest reply; by default the run's.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 gives the greedy reply.")] = 0.0,
) -> None:
    """Answer with a run's weights and prompt settings.

    With a PROMPT, it prints the reply alone. Without, each line that you type is a message: /new starts afresh, and
    Ctrl-D ends.

    Example: solorl chat runs/first "What is 12 + 30?"
    """
    from solorl.training.speaker import speaking

    with ExitStack() as stack:
        with diverted():
            speaker = stack.enter_context(speaking(source, max_tokens, temperature))
        if prompt is not None:
            _say(_reply(speaker, [{"role": "user", "content": prompt}]))
            return
        messages: list[Message] = []
        with suppress(KeyboardInterrupt):
            for line in _lines():
                if line == _AFRESH:
                    messages.clear()
                    continue
                messages.append({"role": "user", "content": line})
                _say(reply := _reply(speaker, messages))
                messages.append({"role": "assistant", "content": reply})


def _lines() -> Iterator[str]:
    typed = sys.stdin.isatty()
    if typed:
        print(f"Type a message. {_AFRESH} starts afresh, and Ctrl-D ends.", file=sys.stderr)
    while True:
        print("> " * typed, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip().encode(errors="replace").decode()


def _reply(speaker: "Speaker", messages: "list[Message]") -> str:
    """The oldest turns are dropped from `messages` until the rest fit."""
    from solorl.training.speaker import TooLong

    while True:
        try:
            with diverted():
                prompt = messages if len(messages) > 1 else messages[0]["content"]
                return speaker.replies([prompt], secrets.randbits(63))[0]
        except TooLong:
            if len(messages) == 1:
                raise
            del messages[:2]
            print("The context is full, so the oldest turn is left out.", file=sys.stderr)


def _say(reply: str) -> None:
    print(printable(reply) if sys.stdout.isatty() else reply, flush=True)
