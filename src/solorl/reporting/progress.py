"""Progress on standard error: a live bar on a terminal, and plain lines in a log or a notebook."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column
from rich.text import Text

from solorl import progress
from solorl.reporting.formats import duration, score, scored_items
from solorl.store.budgets import SPENT
from solorl.terminal import printable
from solorl.training.events import Event

SILENT_SECONDS = 20.0
"""The longest that a log goes without a line."""


@dataclass
class _Pace:
    key: str | None
    """The metric that the budget counts, or None for steps."""
    total: float
    spent: float
    seconds: float
    steps: int | None
    right_or_wrong: bool = True
    """Until a step shows that the judging term gives other values than 0 and 1."""


class _Bars(Progress):
    """A bar for each run, above lines that are asked for anew at every refresh."""

    def __init__(self, console: Console, lines: Callable[[], list[str]]) -> None:
        self._lines = lines
        name = TextColumn("{task.description}", markup=False)
        text = TextColumn("{task.fields[text]}", table_column=Column(no_wrap=False))
        super().__init__(
            name, BarColumn(20), text, console=console, transient=True, refresh_per_second=2, redirect_stdout=False
        )

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        yield from (Text(printable(line)) for line in self._lines())


class Display(logging.Handler):
    """Shows a command's events, phases and log messages. Runs are named by their place under `root`."""

    def __init__(self, root: Path | None, quiet: bool = False) -> None:
        super().__init__(logging.WARNING if quiet else logging.INFO)
        self.root, self.quiet = root, quiet
        self.console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, force_jupyter=False)
        self._phase: progress.Phase | None = None
        self.bars = _Bars(self.console, self.activities)
        self.live = sys.stderr.isatty() and not self.console.is_dumb_terminal and not quiet
        self._paces: dict[Path, _Pace] = {}
        self._starts: dict[Path, Mapping[str, Any]] = {}
        self._tasks: dict[Path, TaskID] = {}
        self._said = time.monotonic()

    @contextmanager
    def showing(self) -> Iterator["Display"]:
        logger = logging.getLogger("solorl")
        level = logger.level
        logger.setLevel(level or logging.INFO)
        logger.addHandler(self)
        try:
            with progress.phase(run=self.root) as self._phase, self.bars if self.live else self._breaking_silence():
                yield self
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)

    @contextmanager
    def _breaking_silence(self) -> Iterator[None]:
        """From a thread of its own, since the work may be inside one long call, or waiting for another machine."""
        over = threading.Event()

        def keep_talking() -> None:
            while not self.quiet and not over.wait(self._said + SILENT_SECONDS - time.monotonic()):
                if time.monotonic() >= self._said + SILENT_SECONDS:
                    self._say("\n".join(self.activities()))

        thread = threading.Thread(target=keep_talking, name="solorl-progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join(1.0)  # a log that nobody reads may hold it in a write

    def activities(self) -> list[str]:
        """A line for each thing that the command is doing now."""
        return [
            (f"{self._run_name(activity.run)}: " if activity.run else "") + _activity_text(activity)
            for activity in (self._phase.activities() if self._phase else ())
        ]

    def _run_name(self, folder: Path) -> str:
        return folder.relative_to(self.root).as_posix() if self.root and self.root in folder.parents else folder.name

    def emit(self, record: logging.LogRecord) -> None:
        self._say(("Warning: " if record.levelno == logging.WARNING else "") + record.getMessage())

    def _say(self, text: str) -> None:
        self._said = time.monotonic()
        try:
            if self.live:
                self.console.print(printable(text), soft_wrap=True)
            else:
                # In one write, so that lines from two threads do not run together.
                print(printable(text) + "\n", end="", file=sys.stderr, flush=True)
        except OSError:
            self.quiet = True  # a closed terminal or a full log is no reason to stop training

    def __call__(self, event: Event) -> None:
        if self.quiet:
            return
        folder, data, name = event.folder, event.data, self._run_name(event.folder)
        if event.kind == "start":
            self._paces[folder], self._starts[folder] = _pace(data), data
            backend = data["backend"]
            resumed = f", resuming after step {data['step']}" if data["step"] else ""
            where = f" on {backend['device']}" if backend.get("device") else ""
            kernels = backend.get("kernels", "")
            path = f"{backend.get('path')}, on {kernels} kernels" if "native" in kernels else backend.get("path")
            self._say(f"{name}: {data['recipe']['model']['name']}{where}, path: {path}{resumed}")
        elif event.kind == "step":
            pace = self._paces[folder]
            text = _step_text(pace, data, self._starts[folder])
            self._bar(folder, name, pace.spent / pace.total, text) if self.live else self._say(f"{name}: {text}")
        elif event.kind in ("evaluated", "evaluated_set", "validated"):
            self._say(f"{name}: {_score_text(data)}")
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


def _activity_text(activity: progress.Activity) -> str:
    parts = [", ".join(activity.names) or "working"]
    if count := activity.reached:
        parts.append(f"{count.done:,} of {count.total:,} {count.unit}")
        if count.tokens:
            parts.append(f"{count.tokens:,} tokens")
    return "  ".join([*parts, f"{duration(activity.seconds)} so far"])


def _score_text(data: Mapping[str, Any]) -> str:
    figure = f"{data['measure']} {score(data['accuracy'], data['measure'] == 'accuracy')}"
    text = f"{figure} at step {data['step']}, on {scored_items(data['items'], data['ungraded'])}"
    if "best_step" in data:
        return f"validation {text}; the best is step {data['best_step']}"
    return f"{text} of {data['name']}" if "name" in data else text


def _could_be_a_share(row: Mapping[str, Any]) -> bool:
    """Of the step's rollouts, or of those that the judge scored."""
    share = Fraction(row["correct_mean"]).limit_denominator(row["trained_rollouts"])
    return 0 <= share <= 1 and abs(share - row["correct_mean"]) < 1e-12


def _step_text(pace: _Pace, row: Mapping[str, Any], start: Mapping[str, Any]) -> str:
    pace.spent += row[pace.key] if pace.key else 1
    pace.seconds += row["seconds"]
    step = f"step {row['step']}" + (f"/{pace.steps}" if pace.steps else "")
    reward = "none" if row["reward_mean"] is None else f"{row['reward_mean']:.3f}"
    left = duration(max(0, pace.total - pace.spent) * pace.seconds / pace.spent)
    parts = [step, f"reward {reward}"]
    if start["judged"] and row["correct_mean"] is not None:
        pace.right_or_wrong &= _could_be_a_share(row)
        name = "accuracy" if pace.right_or_wrong else "score"
        parts.append(f"{name} {score(row['correct_mean'], pace.right_or_wrong)}")
    if start["needs_ending"]:
        parts.append(f"cut off {row['truncated_share']:.0%}")
    return "  ".join([*parts, f"{row['sampled_tokens'] / max(row['seconds'], 1e-9):,.0f} tokens/s", f"{left} left"])
