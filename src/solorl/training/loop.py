"""The step loop: one for every source and backend, and the same for starting and for resuming."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from solorl import progress
from solorl.algorithms.datums import graded
from solorl.store.journal import Batch, Journal
from solorl.training.metrics import commit_record
from solorl.training.session import RunSession


class Source(Protocol):
    """Where a step's datums come from. Its whole state must follow from the batches that it observes."""

    memory: int | None
    """How many of the latest graded rollouts it must observe for that, beside the last batch. None is all of them."""

    def prepare(self, step: int) -> Batch: ...

    def observe(self, batch: Batch) -> None:
        """Called after the batch's commit, and again on resuming."""


class Loop:
    def __init__(
        self,
        source: Source,
        journal: Journal,
        session: RunSession,
        on_batch: Callable[[Batch], None] = lambda batch: None,
    ) -> None:
        """`on_batch` sees each step that this loop commits."""
        self.source, self.journal, self.session, self.on_batch = source, journal, session, on_batch
        self._catch_up()

    def step(self, number: int) -> dict[str, Any]:
        """Prepare, journal, update, commit, observe. Returns the commit record."""
        processor = time.process_time()
        with progress.phase(f"step {number}"):
            if (batch := self.journal.prepared(number)) is None:
                batch = self.source.prepare(number)
                self.journal.prepare(batch)
            started = time.monotonic()
            results = self.session.update(batch)
        record = commit_record(batch, results, time.monotonic() - started)
        record["metrics"]["cpu_seconds"] = time.process_time() - processor
        self.journal.commit(number, record)
        self.source.observe(batch)
        self.on_batch(batch)
        return record

    def _catch_up(self) -> None:
        last, memory = self.journal.committed, self.source.memory
        first, seen = last + 1, 0
        while first > 1 and (first > last or memory is None or seen < memory):
            first -= 1
            seen += 0 if memory is None else len(graded(self.journal.batch(first).rollouts))
        for step in range(first, last + 1):
            self.source.observe(self.journal.batch(step))
