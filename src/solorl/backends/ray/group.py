"""The actors of one learner. They are placed together, called together, and all ended when one fails."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from solorl.backends.ray.cluster import CLUSTER, connection
from solorl.backends.ray.options import RayOptions
from solorl.backends.ray.resources import Demand, in_words
from solorl.backends.ray.worker import Worker
from solorl.errors import BackendBusy, BackendError, ModelLost, SolorlError

logger = logging.getLogger(__name__)

_PLACEMENT_SECONDS = 30.0
_SETTLING_SECONDS = 3.0

# An actor takes seconds to import torch, and an experiment opens one learner after another.
_idle: deque["WorkerGroup"] = deque()


class WorkerGroup:
    def __init__(self, demand: Demand, deadline: float) -> None:
        self.demand, self.deadline, self.connection = demand, deadline, connection()
        self.ended = False
        self._actors: list[Any] = []
        # All or none, so that two runs cannot each hold half of what they need.
        self._group = ray.util.placement_group([demand.bundle] * demand.workers, strategy="PACK")

    @classmethod
    def start(cls, settings: RayOptions) -> "WorkerGroup":
        """An idle group of the right shape, or a new one. The caller holds the cluster until it lets the group go."""
        nodes = CLUSTER.nodes(settings.address)
        demand = Demand.of(settings, nodes)
        demand.require(nodes)
        wanted = (demand, settings.deadline_seconds, connection())
        for group in _take_idle():
            if (group.demand, group.deadline, group.connection) == wanted:
                with suppress(ModelLost):
                    group.all("close")  # shows that none has died meanwhile
                    return group
            group.end()
        group = cls(demand, settings.deadline_seconds)
        try:
            group._start()
        except BaseException:
            group.end()
            raise
        return group

    def _start(self) -> None:
        demand = self.demand
        if not self._group.wait(min(_PLACEMENT_SECONDS, self.deadline / 2)):
            raise BackendBusy(f"the run asks for {demand}, and Ray has {in_words(ray.available_resources())} free.")
        actor = ray.remote(num_cpus=demand.cpus, num_gpus=demand.gpus)(Worker)
        for rank in range(demand.workers):
            place = PlacementGroupSchedulingStrategy(self._group, rank)
            self._actors.append(actor.options(scheduling_strategy=place).remote(rank, demand, self.deadline))
        if demand.workers > 1:
            self.all("join", *self.first("host"))

    def all(self, method: str, *arguments: Any) -> list[Any]:
        return self.each(method, [arguments] * self.demand.workers)

    def broadcast(self, method: str, label: Any, data: bytes) -> None:
        """As `all`, with one copy of the data for each node and not for each worker."""
        with CLUSTER.held():
            self._check_alive()
            self.all(method, label, ray.put(data))

    def first(self, method: str, *arguments: Any) -> Any:
        """For what one worker can do for all."""
        return self.each(method, [arguments])[0]

    def each(self, method: str, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Call worker `n` with `arguments[n]`. The first failure ends the call, whatever the others are waiting for."""
        with CLUSTER.held():  # another thread may close the learner meanwhile
            try:
                answers = self._collect(method, arguments)
            except BaseException:
                self.end()
                raise
        for warning in dict.fromkeys(warning for _, warnings in answers for warning in warnings):
            logger.warning("%s", warning)
        return [result for result, _ in answers]

    def _collect(self, method: str, arguments: Sequence[Sequence[Any]]) -> list[tuple[Any, list[str]]]:
        self._check_alive()
        until, answers = time.monotonic() + self.deadline, {}
        waiting = {self._actors[rank].call.remote(method, *values): rank for rank, values in enumerate(arguments)}
        while waiting:
            self._check_alive()
            if time.monotonic() > until:
                raise ModelLost(
                    f"worker {min(waiting.values())} gave no answer to '{method}' "
                    f"within backend.deadline_seconds = {self.deadline:g}."
                )
            for reference in ray.wait(list(waiting), timeout=1)[0]:
                rank = waiting.pop(reference)
                answers[rank] = _answer(reference, rank, method)
        return [answers[rank] for rank in sorted(answers)]

    def _check_alive(self) -> None:
        # Once the connection is gone, any call to Ray would start a new Ray.
        if self.ended or self.connection != connection():
            raise ModelLost("its workers have been ended.")

    def release(self) -> None:
        """Drop the model, and wait for the next learner for as long as the cluster is held."""
        self.all("close")
        _idle.append(self)
        CLUSTER.on_leaving(end_idle)

    def end(self) -> None:
        """Safe from any thread, also while a call is waiting."""
        ended, self.ended = self.ended, True
        if not ended and self.connection == connection():
            for actor in self._actors:
                ray.kill(actor)
            ray.util.remove_placement_group(self._group)


def groups_that_fit(settings: RayOptions, wanted: int) -> int:
    """Up to `wanted`, in what other jobs leave free. At least 1, since hiring it explains what is missing."""
    nodes = CLUSTER.nodes(settings.address)
    demand = Demand.of(settings, nodes)
    most, until = min(wanted, demand.room(nodes) // demand.workers), time.monotonic() + _SETTLING_SECONDS
    while True:
        free = demand.room([ray.available_resources()]) // demand.workers
        free += sum(group.demand == demand for group in list(_idle))
        # Ray takes a moment to count as free what was just given back.
        if free >= most or time.monotonic() > until:
            return max(1, min(most, free))
        time.sleep(0.2)


def _take_idle() -> Iterator[WorkerGroup]:
    with suppress(IndexError):
        while True:
            yield _idle.pop()


def end_idle() -> None:
    """Give back to the cluster what waiting groups have reserved."""
    for group in _take_idle():
        group.end()


def _answer(reference: Any, rank: int, method: str) -> tuple[Any, list[str]]:
    try:
        result, warnings = ray.get(reference)
    except RayError as error:
        # Outside its own error handling, a worker fails only in importing solorl or in reading a call.
        if isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False):
            advice = "Install the same solorl, with its 'ray' extra, on every node."
            reason = str(error).strip().splitlines()[-1]
            raise BackendError(f"Worker {rank} cannot run solorl ({reason}). {advice}") from error
        raise ModelLost(f"worker {rank} died in '{method}' ({type(error).__name__}).") from error
    if isinstance(result, SolorlError):
        raise result
    return result, warnings
