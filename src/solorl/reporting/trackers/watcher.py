"""Passes the events of a command's runs to the trackers that their recipes name."""

import importlib
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from solorl import durable
from solorl.errors import missing_extra
from solorl.records import fingerprint
from solorl.reporting.reading import read_accuracies
from solorl.reporting.trackers.protocol import TrackedRun, Tracker
from solorl.store import layout
from solorl.store.folder import without_secrets
from solorl.training.events import Event

logger = logging.getLogger(__name__)


class Trackers:
    """A watcher. Runs may be in several threads: each has its own trackers, and they share nothing."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._feeds: dict[Path, list[_Feed]] = {}

    def __call__(self, event: Event) -> None:
        if event.kind == "start":
            names = dict.fromkeys(event.data["recipe"]["trackers"])
            self._feeds[event.folder] = [_Feed(name, self.root) for name in names]
        for feed in self._feeds.pop(event.folder, []) if event.kind == "end" else self._feeds.get(event.folder, []):
            feed(event)


def require_installed(names: Iterable[str]) -> None:
    for name in names:
        if name == "wandb":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        try:
            # A folder of logs called `wandb` imports too, as a namespace package.
            installed = importlib.import_module(name).__file__ is not None
        except ImportError:
            installed = False
        except Exception:
            continue  # installed and broken, which is reported as any other failure of a tracker is
        if not installed:
            raise missing_extra(f'trackers = ["{name}"]', name)


class _Feed:
    """One tracker of one run. After its first failure it is left out, until a resume catches it up."""

    def __init__(self, name: str, root: Path) -> None:
        self.name, self.root = name, root
        self._tracker: Tracker | None = None
        self._curves: dict[str, Mapping[int, float]] = {}

    def __call__(self, event: Event) -> None:
        with self._harmless(event.folder):
            if event.kind == "start":
                self._open(event.folder, event.data["recipe"], event.data["side_curves"])
            elif self._tracker is None:
                return
            elif event.kind == "step":
                self._tracker.step(event.data["step"], _numbers(event.data), time.time())
            elif (curve := _curve_of(event)) and event.data["step"] not in self._curves.get(curve, ()):
                self._tracker.evaluation(event.data["step"], event.data["accuracy"], time.time(), curve)
            elif event.kind == "end":
                tracker, self._tracker = self._tracker, None
                tracker.close(failed=event.data["status"] == "errored")

    def _open(self, folder: Path, recipe: Mapping[str, Any], side_curves: dict[str, Mapping[int, float]]) -> None:
        manifest, rows = durable.read_json(folder / layout.MANIFEST), durable.read_rows(folder / layout.METRICS)
        place, title = folder.relative_to(self.root).parts, self.root.resolve().name
        run_id = fingerprint([manifest["identity"], manifest["created"], place])
        run = TrackedRun(folder, run_id, "/".join([title, *place]), f"{title}/{place[0]}" if place else None, recipe)
        self._tracker = tracker = importlib.import_module(f"solorl.reporting.trackers.{self.name}").Tracker(run)

        self._curves = {"eval": read_accuracies(folder, manifest, len(rows)), **side_curves}
        when = time.time() - sum(row["seconds"] for row in rows)
        for step, row in enumerate([None, *rows]):
            if row:
                when += row["seconds"]
                tracker.step(step, _numbers(row), when)
            for curve, scores in self._curves.items():
                if step in scores:
                    tracker.evaluation(step, scores[step], when, curve)

    @contextmanager
    def _harmless(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = without_secrets(f"{type(error).__name__}: {error}")
            logger.warning("The %s tracker of %s failed (%s). Training goes on without it.", self.name, folder, reason)
            tracker, self._tracker = self._tracker, None
            with suppress(Exception):
                if tracker:
                    tracker.close(failed=True)


def _curve_of(event: Event) -> str | None:
    curves = {"evaluated": "eval", "evaluated_set": f"eval/{event.data.get('name')}", "validated": "validation"}
    return curves.get(event.kind)


def _numbers(row: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in row.items() if key != "step" and isinstance(value, int | float)}
