"""TensorBoard event files, in the run's `tensorboard/` folder."""

import time
from collections.abc import Mapping

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from solorl.reporting.trackers.protocol import TrackedRun


class Tracker:
    def __init__(self, run: TrackedRun) -> None:
        folder = run.folder / "tensorboard"
        folder.mkdir(exist_ok=True)
        # A kill can leave a file short or torn, so each start writes a new one, with the points that the others lack.
        self._written: dict[str, int] = {}
        for path in sorted(folder.glob("events.out.tfevents.*.solorl")):
            for event in LegacyEventFileLoader(str(path)).Load():
                self._written |= {value.tag: event.step for value in event.summary.value}
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}.solorl").open("wb", buffering=0))
        self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def step(self, step: int, values: Mapping[str, float], when: float) -> None:
        new = [Summary.Value(tag=tag, simple_value=values[tag]) for tag in values if step > self._written.get(tag, -1)]
        if new:
            self._writer.write(Event(wall_time=when, step=step, summary=Summary(value=new)).SerializeToString())

    def evaluation(self, step: int, accuracy: float, when: float, curve: str) -> None:
        self.step(step, {f"{curve}/accuracy": accuracy}, when)

    def close(self, failed: bool) -> None:
        self._writer.close()
