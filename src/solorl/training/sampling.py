"""A step's calls to the sampler, each journalled before anything else sees its samples."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean

from solorl import progress
from solorl.errors import BackendBusy, RunError
from solorl.records import Datum, Decoding, Features, Request, Rollout, Sample, fingerprint
from solorl.store.journal import Journal
from solorl.training.session import Session
from solorl.training.setup import Setup

logger = logging.getLogger(__name__)


def turn_by_turn(session: Session, decoding: Decoding) -> Callable[[list[Request]], list[Sample]]:
    """A sampler without a journal, for one batch of episodes."""
    earlier: list[tuple[Request, ...]] = []

    def sample(requests: list[Request]) -> list[Sample]:
        samples = session.sample(requests, decoding.after(earlier))
        earlier.append(tuple(requests))
        return samples

    return sample


class JournalledSampler:
    """Answers from the journal where an earlier attempt made the same calls."""

    def __init__(self, session: Session, journal: Journal, step: int, decoding: Decoding, strict: bool) -> None:
        self.session, self.journal, self.step, self.decoding, self.strict = session, journal, step, decoding, strict
        self.record = journal.sampling(step)
        self.waited_seconds = 0.0
        """In this attempt: for the sampler, and for a backend that was busy or lost."""
        self.policy_step = max(0, step - 1 - session.lag)
        """The steps that the weights which sample have been trained for. Timing never decides it."""
        self._earlier: list[tuple[Request, ...]] = []
        self._last_try_seconds = 0.0

    @property
    def seconds(self) -> float:
        """As long as the sampling took, whichever attempt did it."""
        return sum(call["seconds"] for call in self.record.calls)

    @property
    def lost_rollouts(self) -> int:
        """Those that never reached the journal, and those of calls that a changed reward no longer leads to."""
        unused = sum(len(call["samples"]) for call in self.record.calls[len(self._earlier) :])
        return self.record.lost_rollouts + self.record.in_flight + unused

    def __call__(self, requests: list[Request]) -> list[Sample]:
        record, number = self.record, len(self._earlier)
        asked = fingerprint([(request.prompt_ids, request.seed) for request in requests])
        if number < len(record.calls) and record.calls[number]["requests"] != asked:
            # Rewards that are random or were mended have led the curriculum elsewhere, or an environment has.
            record.in_flight += sum(len(call["samples"]) for call in record.calls[number:])
            del record.calls[number:]
        if number == len(record.calls):
            if number:
                self.session.stop.check()
            started = time.monotonic()
            samples = self.session.sample(
                requests, self.decoding.after(self._earlier), self.policy_step, lambda: self._in_flight(len(requests))
            )
            rows = [
                {"sampled_ids": s.sampled_ids, "logprobs": s.logprobs, "stop_reason": s.stop_reason}
                | {"features": s.features.to_json()}
                for s in samples
            ]
            call = {"samples": rows, "seconds": self._last_try_seconds}
            record.calls.append(call | {"requests": asked, "policy_step": self.policy_step})
            self.waited_seconds += time.monotonic() - started
            record.in_flight = 0
            self.journal.keep(record)
        self._earlier.append(tuple(requests))
        return [
            Sample((*row["sampled_ids"],), (*row["logprobs"],), row["stop_reason"], Features.from_json(row["features"]))
            for row in record.calls[number]["samples"]
        ]

    @contextmanager
    def _in_flight(self, rollouts: int) -> Iterator[None]:
        """Journal that rollouts are asked for, so that their loss is known even after a kill."""
        record = self.record
        if record.in_flight:
            lost = f"{record.in_flight} rollouts of step {self.step} were lost before they reached the journal"
            if self.strict:
                raise RunError(f"{lost}. To sample them again, from the same seeds, resume with strict=false.")
            logger.warning("%s. Sampling them again, from the same seeds.", lost)
        record.lost_rollouts, record.in_flight = record.lost_rollouts + record.in_flight, rollouts
        self.journal.keep(record)
        started = time.monotonic()
        try:
            yield
        except BackendBusy:
            record.in_flight = 0
            self.journal.keep(record)
            raise
        self._last_try_seconds = time.monotonic() - started


def with_prompt_logprobs(setup: Setup, session: Session, rollouts: list[Rollout]) -> list[Rollout]:
    """The learner scores the prompts that a server sampled from: on a CPU, vLLM exits if it is asked to."""
    if setup.recipe.sampler.type == "learner" or not setup.decoding.prompt_logprob:
        return rollouts
    prompts = list(dict.fromkeys(rollout.prompt_ids for rollout in rollouts if rollout.prompt_ids[1:]))
    bare = [Datum(ids[:1], ids[1:], (1,) * len(ids[1:]), (0.0,) * len(ids[1:]), ()) for ids in prompts]
    with progress.phase("scoring the prompts"):
        rows = session.call(lambda learner: learner.logprobs(bare, 1.0)) if bare else []
    means = dict(zip(prompts, map(fmean, rows), strict=True))
    return [replace(rollout, features=Features(means.get(rollout.prompt_ids, 0.0))) for rollout in rollouts]
