"""The journal: every step's rollouts, advantages and update, on the disk before anything depends on them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from solorl import durable, plugins
from solorl.backends.protocol import Update
from solorl.errors import RunError
from solorl.records import Datum, Loss, Rollout
from solorl.store import layout
from solorl.store.formats import read_record, write_record

_NAME = re.compile(r"([0-9]+)\.(sampling|prepare|commit)")


@dataclass(frozen=True)
class Batch:
    """A prepared step: all that its updates need, so that a replay asks nothing of the recipe or the task."""

    step: int
    datums: Sequence[Datum]
    loss: Loss
    temperature: float
    lr: float
    updates: int
    """Optimizer steps on the datums. With 0, the weights stay as they are."""
    rollouts: Sequence[Rollout] = ()
    discarded: Sequence[Rollout] = ()
    """Sampled and paid for, but left out by the curriculum."""
    source_state: dict[str, Any] = field(default_factory=dict)
    """JSON from which the source goes on after this step."""
    metrics: dict[str, Any] = field(default_factory=dict)
    lost_rollouts: int = 0
    measured: Sequence[int] = ()
    """The datums on which to measure how far the updates moved the policy."""

    @property
    def advantages(self) -> list[tuple[float, ...]]:
        return [datum.advantages for datum in self.datums]

    def as_updates(self) -> list[Update]:
        return [Update(self.datums, self.loss, self.temperature, self.lr)] * self.updates

    def to_json(self) -> dict[str, Any]:
        """A datum that was made from a rollout names it, and so repeats none of its tokens."""

        def stored(index: int, datum: Datum) -> dict[str, Any]:
            made = index < len(self.rollouts) and datum == Datum.of(self.rollouts[index], datum.advantages)
            return {"rollout": index, "advantages": datum.advantages} if made else datum.to_json()

        return vars(self) | {
            "datums": [stored(*pair) for pair in enumerate(self.datums)],
            "rollouts": [rollout.to_json() for rollout in self.rollouts],
            "discarded": [rollout.to_json() for rollout in self.discarded],
            "loss": self.loss.to_json(),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Batch":
        rollouts, discarded = ([Rollout.from_json(row) for row in data[key]] for key in ("rollouts", "discarded"))
        datums = [
            Datum.of(rollouts[row["rollout"]], row["advantages"]) if "rollout" in row else Datum.from_json(row)
            for row in data["datums"]
        ]
        nested: dict[str, Any] = {"datums": datums, "rollouts": rollouts, "discarded": discarded}
        nested["loss"] = Loss.from_json(data["loss"])
        return cls(**data | nested)


@dataclass
class Sampling:
    """A step that is still being sampled. Its calls are kept before grading, which can fail."""

    step: int
    calls: list[dict[str, Any]] = field(default_factory=list)
    """One for each turn of each draw, with a hash of its `requests`, its `samples`, and its `policy_step`."""
    in_flight: int = 0
    """Rollouts that were asked for and have not been kept. If a run finds any here, they were lost."""
    lost_rollouts: int = 0


class Journal:
    """Reading one changes nothing, and is safe while a run writes it."""

    def __init__(self, run: Path, loss_type: str | None = None, overlapped: bool = False) -> None:
        """`loss_type` says where a user's own loss lies now. It takes the place of the path in the records.

        In an `overlapped` run, a step may be sampled before the one before it is prepared.
        """
        self._overlapped = overlapped
        self.run, self.folder, self._loss_type = run, run / layout.JOURNAL, loss_type
        self._steps: dict[str, int] = {"sampling": 0, "prepare": 0, "commit": 0}
        for path in self.folder.iterdir() if self.folder.is_dir() else ():
            if match := _NAME.fullmatch(path.name):
                self._steps[match[2]] = max(self._steps[match[2]], int(match[1]))

    @property
    def committed(self) -> int:
        """The number of steps whose update is done."""
        return self._steps["commit"]

    @property
    def empty(self) -> bool:
        return not any(self._steps.values())

    @property
    def _latest(self) -> int:
        return max(self.committed, self._steps["prepare"], self._steps["sampling"] - self._overlapped)

    def begun(self, step: int) -> bool:
        return self._latest >= step

    def _path(self, step: int, kind: str) -> Path:
        return layout.record_path(self.run, step, kind)

    def verify(self, reached: int = 0) -> None:
        """Name any record that is missing or damaged. Skipping one would drop a batch from the weights.

        `reached` is a step that other files show to have been trained.
        """
        done = max(self.committed, self._latest - 1, reached)
        for kind, last in (("prepare", max(done, self._steps["prepare"])), ("commit", done)):
            for step in range(1, last + 1):
                try:
                    durable.verify_sealed(self._path(step, kind))
                except FileNotFoundError:
                    raise durable.Damaged(f"{self._path(step, kind)} is missing. Restore it from a copy.") from None

    def sampling(self, step: int) -> Sampling:
        begun = self._path(step, "sampling").exists()
        return Sampling(**read_record(self.run, step, "sampling")) if begun else Sampling(step)

    def keep(self, sampling: Sampling) -> None:
        self._write(sampling.step, "sampling", vars(sampling))

    def prepared(self, step: int) -> Batch | None:
        return self.batch(step) if step <= self._steps["prepare"] else None

    def batch(self, step: int) -> Batch:
        record = read_record(self.run, step, "prepare")
        if self._loss_type and plugins.is_reference(record["loss"]["type"]):
            record["loss"]["type"] = self._loss_type
        return Batch.from_json(record)

    def prepare(self, batch: Batch) -> None:
        self._write(batch.step, "prepare", batch.to_json())

    def commit(self, step: int, record: dict[str, Any]) -> None:
        self._path(step, "sampling").unlink(missing_ok=True)
        self._write(step, "commit", record)

    def commitment(self, step: int) -> dict[str, Any]:
        return read_record(self.run, step, "commit")

    def _write(self, step: int, kind: str, record: dict[str, Any]) -> None:
        try:
            write_record(self.run, step, kind, record)
        except ValueError as error:
            raise RunError(
                f"Step {step} gave log-probabilities or advantages that are not finite, so it was not trained on. "
                "Start again with a lower optimizer.lr, or with smaller rewards."
            ) from error
        self._steps[kind] = step
