"""Each sample is a request of its own. Those that arrive together are decoded together."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field

from solorl.backends.protocol import Request
from solorl.backends.tinker.dialect import LARGEST_BATCH
from solorl.records import Tokens
from solorl.server import wire
from solorl.server.hosting import Adapter, Host, Snapshot
from solorl.server.jobs import SamplingParams
from solorl.server.results import Results, Worker

_QUIET_SECONDS, _LONGEST_SECONDS = 0.05, 2.0
# A request that was turned away comes again after 1, 2, 4, 8 and 16 seconds.
_ANNOUNCED_SECONDS = 20.0


@dataclass(eq=False)
class Sampler:
    session_id: str
    source: Adapter | Snapshot
    path: str | None = None
    announced: int = 0
    """The requests that its client has said are still to come."""
    for_update: bool = False
    used: float = field(default_factory=time.monotonic)
    closed: bool = False


@dataclass(frozen=True)
class SampleCall:
    """One sample request."""

    request_id: str
    number: int
    prompt: Tokens
    seeds: list[int]
    scored: int | None
    """How many of the prompt's last tokens get log-probabilities; None gives no list at all."""


@dataclass
class _Queue:
    calls: list[SampleCall] = field(default_factory=list)
    arrival: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task | None = None


class Batcher:
    def __init__(self, host: Host, worker: Worker, results: Results) -> None:
        self.host, self.worker, self.results = host, worker, results
        self._queues: dict[tuple[Sampler, SamplingParams], _Queue] = {}

    def add(self, sampler: Sampler, drawing: SamplingParams, call: SampleCall) -> None:
        queue = self._queues.setdefault((sampler, drawing), _Queue())
        queue.calls.append(call)
        queue.arrival.set()
        queue.task = queue.task or asyncio.create_task(self._serve(sampler, drawing, queue))

    async def _serve(self, sampler: Sampler, drawing: SamplingParams, queue: _Queue) -> None:
        while queue.calls:
            await self.worker.run(lambda: None)  # while earlier work runs, more can join
            await self._gather(sampler, queue)
            queue.calls.sort(key=lambda call: call.number)
            batch, queue.calls = queue.calls[:LARGEST_BATCH], queue.calls[LARGEST_BATCH:]
            sampler.announced = max(0, sampler.announced - len(batch))
            replies = await self.worker.run(lambda: self._decode(sampler, drawing, batch))  # noqa: B023
            sampler.used = time.monotonic()
            for index, call in enumerate(batch):
                self.results.settle(call.request_id, replies[index] if isinstance(replies, list) else replies)
        del self._queues[sampler, drawing]

    async def _gather(self, sampler: Sampler, queue: _Queue) -> None:
        """Wait for an announced batch to be whole, or else for a pause in arrivals."""
        quiet, longest = (_ANNOUNCED_SECONDS, None) if sampler.announced else (_QUIET_SECONDS, _LONGEST_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(longest):
                while len(queue.calls) < min(sampler.announced or LARGEST_BATCH, LARGEST_BATCH):
                    queue.arrival.clear()
                    async with asyncio.timeout(quiet):
                        await queue.arrival.wait()

    def _decode(self, sampler: Sampler, drawing: SamplingParams, batch: list[SampleCall]) -> list[bytes] | None:
        if sampler.closed:
            return None
        requests = [Request(call.prompt, seed) for call in batch for seed in call.seeds]
        wanted = {call.prompt for call in batch if call.scored}
        samples, scores = self.host.sample(sampler.source, requests, drawing, wanted)
        each, replies = iter(samples), []
        for call in batch:
            values = scores[call.prompt][-call.scored :] if call.scored else []
            prompt = [] if call.scored is None else [math.nan] * (len(call.prompt) - len(values)) + values
            replies.append(wire.write_samples([next(each) for _ in call.seeds], prompt))
        return replies
