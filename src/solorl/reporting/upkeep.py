"""Keeps a command's reports true to its files. A report that cannot be written costs the run nothing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from solorl.errors import InputError
from solorl.reporting.report import NAME, report
from solorl.store import layout
from solorl.training.events import Event

logger = logging.getLogger(__name__)


class Reports:
    """A watcher of the run or the experiment in `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._begun = False

    def __call__(self, event: Event) -> None:
        if event.kind == "start":
            # Were the process killed now, an earlier page would go on showing a result that is no longer there.
            for folder in {event.folder} if self._begun else {event.folder, self.root}:
                if (folder / NAME).exists():
                    _write(folder)
            self._begun = True
        elif event.kind == "end" and event.folder != self.root:
            _write(event.folder)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Write the page when the block ends, unless the command was refused before it changed anything."""
        try:
            yield
        except Exception as error:
            if self._begun or (not isinstance(error, InputError) and (self.root / layout.PLAN).exists()):
                _write(self.root)
            raise
        for summary in filter(Path.exists, (run / layout.SUMMARY for run in layout.run_folders(self.root))):
            if not summary.with_name(NAME).exists():
                _write(summary.parent)
        _write(self.root)


def _write(folder: Path) -> None:
    try:
        report(folder)
    except Exception as error:
        logger.warning("The report of %s was not written (%s). `solorl report` tries again.", folder, error)
