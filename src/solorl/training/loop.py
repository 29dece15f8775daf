"""The step loop: one for every algorithm and backend, and the same for starting and for resuming."""

import copy
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from solorl import progress
from solorl.algorithms.datums import compute_advantages, datum_of, graded, make_datums
from solorl.algorithms.schedules import rate_factor
from solorl.store.journal import Batch, Journal
from solorl.training.metrics import commit_record, rollout_metrics
from solorl.training.sampling import StepSampler
from solorl.training.session import RunSession
from solorl.training.setup import Setup


class Loop:
    def __init__(
        self,
        setup: Setup,
        journal: Journal,
        session: RunSession,
        on_batch: Callable[[Batch], None] = lambda batch: None,
    ) -> None:
        """`on_batch` sees each step that this loop commits."""
        self.setup, self.journal, self.session, self.on_batch = setup, journal, session, on_batch
        self.baseline, self.curriculum = setup.new_baseline(), setup.new_curriculum()
        self._catch_up()

    def step(self, number: int) -> dict[str, Any]:
        """Train one step, and return its commit record."""
        processor = time.process_time()
        with progress.phase(f"step {number}"):
            batch = self.journal.prepared(number) or self.prepare(number)
            started = time.monotonic()
            results = self.session.update(batch)
        record = commit_record(batch, results, time.monotonic() - started)
        record["metrics"]["cpu_seconds"] = time.process_time() - processor
        self.journal.commit(number, record)
        self._observe(batch)
        self.on_batch(batch)
        return record

    def prepare(self, number: int) -> Batch:
        recipe, started = self.setup.recipe, time.monotonic()
        sampler = StepSampler(self.setup, self.session, self.journal, number)
        prompts = recipe.rollouts // recipe.group_size
        with progress.phase("sampling and grading"):
            rollouts = recipe.curriculum.collect(self.curriculum, prompts, recipe.group_size, sampler.roll)
        advantages, diagnostics = compute_advantages(self.baseline, rollouts)
        initial, temperature = None, recipe.sampling.temperature
        if recipe.loss.kl_penalty:
            bare = [datum_of(rollout, ()) for rollout in rollouts]
            with progress.phase("scoring for the KL penalty"):
                initial = self.session.call(lambda learner: learner.logprobs(bare, temperature, initial=True))
        datums = make_datums(rollouts, advantages, recipe.loss, initial)

        spent, groups = [rollout for call in sampler.calls for rollout in call], {r.group for r in rollouts}
        optimizer, seconds = recipe.optimizer, time.monotonic() - started
        batch = Batch(
            step=number,
            rollouts=rollouts,
            advantages=[list(datum.advantages) for datum in datums],
            loss=recipe.loss.spec,
            temperature=temperature,
            lr=optimizer.lr * rate_factor(number, optimizer.warmup_steps, optimizer.decay, self.setup.decay_steps),
            updates=recipe.loss.updates_per_batch,
            sampled_with=self.setup.decoding if rollouts == sampler.calls[-1] else None,
            discarded=[rollout for rollout in spent if rollout.group not in groups],
            curriculum=copy.deepcopy(self.curriculum.state),
            metrics=rollout_metrics(rollouts, spent) | _finite(diagnostics) | sampler.costs(seconds),
            lost_rollouts=sampler.lost_rollouts,
        )
        self.journal.prepare(batch)
        return batch

    def _observe(self, batch: Batch) -> None:
        self.curriculum.state = copy.deepcopy(batch.curriculum)
        if rollouts := graded(batch.rollouts):
            self.baseline.observe(rollouts)

    def _catch_up(self) -> None:
        """Rebuild the baseline and the curriculum from as many of the last steps as the baseline remembers."""
        last, memory = self.journal.committed, self.baseline.memory
        first, seen = last + 1, 0
        while first > 1 and (first > last or memory is None or seen < memory):
            first -= 1
            seen += 0 if memory is None else len(graded(self.journal.batch(first).rollouts))
        for step in range(first, last + 1):
            self._observe(self.journal.batch(step))


def _finite(diagnostics: dict[str, float | None]) -> dict[str, float | None]:
    """As JSON can hold them: a user's baseline may give NumPy's numbers, and a huge reward makes variances overflow."""
    numbers = {key: value.item() if isinstance(value, np.generic) else value for key, value in diagnostics.items()}
    return {key: value if value is not None and math.isfinite(value) else None for key, value in numbers.items()}
