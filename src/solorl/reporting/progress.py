"""Progress on standard error: a live bar on a terminal, and plain lines in a log or a notebook."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from solorl.reporting.formats import duration, printable, score
from solorl.training.budgets import SPENT
from solorl.training.events import Event


@dataclass
class _Pace:
    key: str | None
    """The metric that the budget counts, or None for steps."""
    total: float
    spent: float
    seconds: float
    steps: int | None


class Display(logging.Handler):
    """Shows a command's events and log messages. Runs are named by their place under `root`."""

    def __init__(self, root: Path | None, quiet: bool = False) -> None:
        super().__init__(logging.WARNING if quiet else logging.INFO)
        self.root, self.quiet = root, quiet
        self.console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, force_jupyter=False)
        columns = TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[text]}")
        self.bars = Progress(
            *columns, console=self.console, transient=True, refresh_per_second=2, redirect_stdout=False
        )
        self.live = sys.stderr.isatty() and not self.console.is_dumb_terminal and not quiet
        self._paces: dict[Path, _Pace] = {}
        self._tasks: dict[Path, TaskID] = {}

    @contextmanager
    def showing(self) -> Iterator["Display"]:
        logger = logging.getLogger("solorl")
        level = logger.level
        logger.setLevel(level or logging.INFO)
        logger.addHandler(self)
        try:
            if self.live:
                self.bars.start()
            yield self
        finally:
            if self.live:
                self.bars.stop()
            logger.removeHandler(self)
            logger.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        self._say(("Warning: " if record.levelno == logging.WARNING else "") + record.getMessage())

    def _say(self, text: str) -> None:
        try:
            if self.live:
                self.console.print(printable(text), soft_wrap=True)
            else:
                print(printable(text), file=sys.stderr, flush=True)
        except OSError:
            self.quiet = True  # a closed terminal or a full log is no reason to stop training

    def __call__(self, event: Event) -> None:
        if self.quiet:
            return
        folder, data = event.folder, event.data
        name = folder.relative_to(self.root).as_posix() if self.root and self.root in folder.parents else folder.name
        if event.kind == "start":
            self._paces[folder] = _pace(data)
            backend = data["backend"]
            resumed = f", resuming after step {data['step']}" if data["step"] else ""
            where = f" on {backend['device']}" if backend.get("device") else ""
            path = (
                f"{backend.get('path')}, on native kernels"
                if backend.get("kernels") == "native"
                else backend.get("path")
            )
            self._say(f"{name}: {data['recipe']['model']['name']}{where}, path: {path}{resumed}")
        elif event.kind == "step":
            pace = self._paces[folder]
            text = _step_text(pace, data)
            self._bar(folder, name, pace.spent / pace.total, text) if self.live else self._say(f"{name}: {text}")
        elif event.kind == "evaluating":
            text = f"evaluating, {data['done']:,} of {data['items']:,} items"
            if self.live:
                self._bar(folder, name, data["done"] / data["items"], text)
            elif data["done"]:
                self._say(f"{name}: {text}")
        elif event.kind == "evaluated":
            self._say(f"{name}: accuracy {score(data['accuracy'])} at step {data['step']}, on {data['items']:,} items")
        elif folder in self._tasks:
            self.bars.remove_task(self._tasks.pop(folder))

    def _bar(self, folder: Path, name: str, share: float, text: str) -> None:
        if folder not in self._tasks:
            self._tasks[folder] = self.bars.add_task(printable(name), total=1, text=text)
        self.bars.update(self._tasks[folder], completed=share, text=text)


def _pace(start: Mapping[str, Any]) -> _Pace:
    recipe = start["recipe"]
    if (amount := recipe["budget"]["amount"]) is None:
        return _Pace(None, recipe["steps"], start["step"], start["seconds"], recipe["steps"])
    key = SPENT[recipe["budget"]["unit"]]
    filters = recipe["curriculum"]["type"] != "shuffle" or recipe["curriculum"]["drop_uniform_groups"]
    steps = -int(-amount // recipe["rollouts"]) if key == "rollouts" and not filters else None
    return _Pace(key, amount, start[key], start["seconds"], steps)


def _step_text(pace: _Pace, row: Mapping[str, Any]) -> str:
    pace.spent += row[pace.key] if pace.key else 1
    pace.seconds += row["seconds"]
    step = f"step {row['step']}" + (f"/{pace.steps}" if pace.steps else "")
    reward = "none" if row["reward_mean"] is None else f"{row['reward_mean']:.3f}"
    left = duration(max(0, pace.total - pace.spent) * pace.seconds / pace.spent)
    return f"{step}  reward {reward}  {row['sampled_tokens'] / max(row['seconds'], 1e-9):,.0f} tokens/s  {left} left"
