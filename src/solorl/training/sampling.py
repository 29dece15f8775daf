"""One step's rollouts: sampled, journalled, and only then graded."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from solorl.backends.protocol import Learner, Request
from solorl.engine.tree import count_nodes
from solorl.errors import BackendBusy, RunError
from solorl.records import Features, Rollout, derive_seed, fingerprint
from solorl.store.journal import Journal
from solorl.tasks.prepared import question_of
from solorl.training.session import Session
from solorl.training.setup import Setup

logger = logging.getLogger(__name__)


class StepSampler:
    """Answers a curriculum's calls for rollouts, from the journal where an earlier attempt got that far."""

    def __init__(self, setup: Setup, session: Session, journal: Journal, step: int) -> None:
        self.setup, self.session, self.journal, self.step = setup, session, journal, step
        self.record = journal.sampling(step)
        self.calls: list[list[Rollout]] = []
        self._computed_tokens = 0
        self._grade_seconds = self._waited_seconds = 0.0
        self._samples_of = Counter[str]()
        self._groups = 0

    def costs(self, elapsed: float) -> dict[str, float]:
        """The step's costs so far. Sampling counts as long as it took, whichever attempt did it, and waits do not."""
        sampling = sum(call["seconds"] for call in self.record.calls)
        return {
            "computed_tokens": self._computed_tokens,
            "sample_seconds": sampling,
            "grade_seconds": self._grade_seconds,
            "seconds": elapsed - self._waited_seconds + sampling,
        }

    @property
    def lost_rollouts(self) -> int:
        """Those that never reached the journal, and those of calls that a changed reward no longer leads to."""
        unused = sum(len(call["samples"]) for call in self.record.calls[len(self.calls) :])
        return self.record.lost_rollouts + self.record.in_flight + unused

    def roll(self, indices: Sequence[int], samples: int) -> list[list[Rollout]]:
        task, recipe = self.setup.task, self.setup.recipe
        prompts = [prompt for index in indices for prompt in [task.prompt(task.train[index])] * samples]
        requests = []
        for problem, ids, _ in prompts:
            requests.append(Request(ids, derive_seed(recipe.seed, self.step, problem.id, self._samples_of[problem.id])))
            self._samples_of[problem.id] += 1
        sampled = self._sampled(requests)

        started = time.monotonic()
        pairs = list(zip(prompts, sampled, strict=True))
        replies = [task.reply(p, tuple(s["sampled_ids"]), s["stop_reason"] == "stop") for p, s in pairs]
        scores = task.rewards.score(replies, self.step - 1, recipe.steps)
        self._grade_seconds += time.monotonic() - started
        rollouts = [
            Rollout(
                problem_id=prompt.problem.id,
                step=self.step,
                group=self._groups + number // samples,
                prompt_ids=prompt.ids,
                sampled_ids=reply.sampled_ids,
                action_mask=(1,) * len(reply.sampled_ids),
                sampler_logprobs=tuple(sample["logprobs"]),
                stop_reason=sample["stop_reason"],
                score=score,
                features=Features.from_json(sample["features"]),
                question=question_of(prompt.problem),
                text=reply.text,
                reference=prompt.problem.reference,
            )
            for number, ((prompt, sample), reply, score) in enumerate(zip(pairs, replies, scores, strict=True))
        ]
        self._groups += len(indices)
        self.calls.append(rollouts)
        self._computed_tokens += count_nodes([r.prompt_ids + r.sampled_ids[:-1] for r in rollouts])
        return [rollouts[start : start + samples] for start in range(0, len(rollouts), samples)]

    def _sampled(self, requests: list[Request]) -> list[dict[str, Any]]:
        record, number = self.record, len(self.calls)
        asked = fingerprint([(request.prompt_ids, request.seed) for request in requests])
        if number < len(record.calls) and record.calls[number]["requests"] != asked:
            # Rewards that are random or were mended have led the curriculum elsewhere.
            record.in_flight += sum(len(call["samples"]) for call in record.calls[number:])
            del record.calls[number:]
        if number == len(record.calls):
            if number:
                self.session.stop.check()
            started = time.monotonic()
            call = self.session.call(
                lambda learner: self._sample(learner, requests), lambda: self._in_flight(len(requests))
            )
            record.calls.append(call | {"requests": asked})
            self._waited_seconds += time.monotonic() - started
            record.in_flight = 0
            self.journal.keep(record)
        return record.calls[number]["samples"]

    @contextmanager
    def _in_flight(self, rollouts: int) -> Iterator[None]:
        """Journal that rollouts are asked for, so that their loss is known even after a kill."""
        record = self.record
        if record.in_flight:
            lost = f"{record.in_flight} rollouts of step {self.step} were lost before they reached the journal"
            if self.setup.recipe.strict:
                raise RunError(f"{lost}. To sample them again, from the same seeds, resume with strict=false.")
            logger.warning("%s. Sampling them again, from the same seeds.", lost)
        record.lost_rollouts, record.in_flight = record.lost_rollouts + record.in_flight, rollouts
        self.journal.keep(record)
        try:
            yield
        except BackendBusy:
            record.in_flight = 0
            self.journal.keep(record)
            raise

    def _sample(self, learner: Learner, requests: list[Request]) -> dict[str, Any]:
        started = time.monotonic()
        samples = learner.sample(requests, self.setup.decoding)
        rows = [
            {"sampled_ids": s.sampled_ids, "logprobs": s.logprobs, "stop_reason": s.stop_reason}
            | {"features": s.features.to_json()}
            for s in samples
        ]
        return {"samples": rows, "seconds": time.monotonic() - started}
