"""The source of reinforcement learning: draw problems, sample and grade episodes, and subtract a baseline."""

import copy
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from solorl import progress
from solorl.algorithms.datums import compute_advantages, graded, make_datums
from solorl.engine.tree import count_nodes
from solorl.records import Datum, Reply, Rollout, Score, derive_seed
from solorl.store.journal import Batch, Journal
from solorl.tasks import logged
from solorl.tasks.agents.world import environment_seed
from solorl.training.episodes import Episode, run_episodes
from solorl.training.metrics import kl_metrics, rollout_metrics
from solorl.training.rates import with_rate
from solorl.training.sampling import JournalledSampler, with_prompt_logprobs
from solorl.training.session import Session
from solorl.training.setup import Setup
from solorl.training.transcripts import Transcripts

_MOST_STRATA = 64
"""A draw costs in proportion, so a larger group is several stratified samples."""


class RolloutSource:
    def __init__(self, setup: Setup, journal: Journal, session: Session, teacher: Session | None = None) -> None:
        self.setup, self.journal, self.session, self.teacher = setup, journal, session, teacher
        self.baseline, self.curriculum = setup.new_baseline(), setup.new_curriculum()
        self.memory = self.baseline.memory
        self._state, self._temperature = self.curriculum.state, setup.decoding.temperature
        self._ahead: Callable[[], _Draws | None] = lambda: None
        self._last: Batch | None = None

    def prepare(self, step: int) -> Batch:
        if self.teacher:
            self.teacher.call(lambda learner: None)  # loading is no part of a step's seconds
        recipe, started = self.setup.recipe, time.monotonic()
        early = self._ahead()
        draws = early or self._draw(step, self._state, self._temperature)
        temperature, thermostat = draws.sampler.decoding.temperature, self.setup.thermostat
        following = thermostat.following(temperature, draws.kept)
        self._ahead = self.session.ahead(partial(self._draw, step + 1, draws.state, following))
        rollouts, sampler = with_prompt_logprobs(self.setup, self.session, draws.kept), draws.sampler
        advantages, diagnostics = compute_advantages(self.baseline, rollouts)
        state, taught = dict[str, Any](curriculum=draws.state), dict[str, Any]()
        if self.setup.teacher and self.teacher:
            state["teacher_logprobs"], gaps, taught = self.setup.teacher.lesson(self.teacher, rollouts, temperature)
            advantages = [own + gap for own, gap in zip(advantages, gaps, strict=True)]
        initial = self._initial_logprobs(rollouts, temperature)
        datums = make_datums(rollouts, advantages, recipe.loss, initial)
        diagnostics = {**diagnostics, **kl_metrics(rollouts, initial), **draws.reported.means()}
        if thermostat.target:
            diagnostics["temperature"] = temperature

        groups = {rollout.group for rollout in rollouts}
        costs = {
            "computed_tokens": draws.computed_tokens + taught.get("teacher_tokens", 0),
            "sample_seconds": sampler.seconds,
            "grade_seconds": draws.grade_seconds,
            "seconds": time.monotonic() - started + (0 if early else sampler.seconds - sampler.waited_seconds),
        }
        batch = Batch(
            step=step,
            datums=datums,
            loss=recipe.loss.spec,
            temperature=temperature,
            lr=0.0,
            updates=recipe.loss.updates_per_batch if any(any(datum.advantages) for datum in datums) else 0,
            rollouts=rollouts,
            discarded=[rollout for rollout in draws.spent if rollout.group not in groups],
            source_state=state,
            metrics=rollout_metrics(rollouts, draws.spent) | _finite(diagnostics) | taught | costs,
            lost_rollouts=sampler.lost_rollouts,
        )
        return with_rate(batch, self._last, self.setup, self.journal)

    def _draw(self, step: int, state: dict[str, Any], temperature: float) -> "_Draws":
        """Sample and grade, from the curriculum's `state`. Under a lag, this overlaps the step before."""
        recipe, self.curriculum.state = self.setup.recipe, copy.deepcopy(state)
        strata = min(recipe.group_size, _MOST_STRATA) if recipe.sampling.stratified else 1
        decoding = replace(self.setup.decoding, temperature=temperature, strata=strata)
        sampler = JournalledSampler(self.session, self.journal, step, decoding, recipe.strict)
        draws, prompts = _Draws(self.setup, sampler), recipe.rollouts // recipe.group_size
        with progress.phase("sampling and grading"), logged.collecting() as draws.reported:
            draws.kept = recipe.curriculum.collect(self.curriculum, prompts, recipe.group_size, draws.roll)
        draws.state = copy.deepcopy(self.curriculum.state)
        return draws

    def observe(self, batch: Batch) -> None:
        self._state = batch.source_state["curriculum"]
        self._temperature = self.setup.thermostat.following(batch.temperature, batch.rollouts)
        self._last = batch
        if rollouts := graded(batch.rollouts):
            self.baseline.observe(rollouts)

    def _initial_logprobs(self, rollouts: Sequence[Rollout], temperature: float) -> list[list[float]] | None:
        if not self.setup.recipe.loss.kl_penalty:
            return None
        bare = [Datum.of(rollout, ()) for rollout in rollouts]
        with progress.phase("scoring for the KL penalty"):
            return self.session.call(lambda learner: learner.logprobs(bare, temperature, initial=True))


class _Draws:
    """Answers a curriculum's calls for rollouts in one step, and counts what they cost."""

    def __init__(self, setup: Setup, sampler: JournalledSampler) -> None:
        self.setup, self.sampler, self.step = setup, sampler, sampler.step
        self.spent: list[Rollout] = []
        self.kept: list[Rollout] = []
        self.state: dict[str, Any] = {}
        """The curriculum's, after the step."""
        self.reported = logged.Logged()
        self.computed_tokens, self.grade_seconds = 0, 0.0
        self._samples_of, self._groups = Counter[str](), 0

    def roll(self, indices: Sequence[int], samples: int) -> list[list[Rollout]]:
        setup, episodes = self.setup, []
        for index in indices:
            prompt = setup.task.prompt(setup.task.train[index])
            shared = environment_seed(prompt.problem, setup.recipe.seed, self.step, self._samples_of[prompt.problem.id])
            for _ in range(samples):
                episodes.append(Episode(prompt, self._seed(prompt.problem.id), self._groups, shared))
                self._samples_of[prompt.problem.id] += 1
            self._groups += 1
        played = run_episodes(episodes, self.sampler, self._grade, setup.task, self.step, Transcripts(self.sampler))
        rollouts = [replace(rollout, policy_step=self.sampler.policy_step) for rollout in played]
        self.spent += rollouts
        self.computed_tokens += count_nodes([r.prompt_ids + r.sampled_ids[:-1] for r in rollouts])
        return [rollouts[start : start + samples] for start in range(0, len(rollouts), samples)]

    def _seed(self, problem_id: str) -> int:
        """Of the problem's next rollout, in the form that `Decoding.strata` reads."""
        strata = self.sampler.decoding.strata
        sample, member = divmod(self._samples_of[problem_id], strata)
        return derive_seed(self.setup.recipe.seed, self.step, problem_id, sample) // strata * strata + member

    def _grade(self, replies: list[Reply]) -> list[Score]:
        started = time.monotonic()
        scores = self.setup.task.rewards.score(replies, self.step - 1, self.setup.recipe.steps)
        self.grade_seconds += time.monotonic() - started
        return scores


def _finite(diagnostics: dict[str, float | None]) -> dict[str, float | None]:
    """As JSON can hold them: a user's baseline may give NumPy's numbers, and a huge reward makes variances overflow."""
    numbers = {key: value.item() if isinstance(value, np.generic) else value for key, value in diagnostics.items()}
    return {key: value if value is not None and math.isfinite(value) else None for key, value in numbers.items()}
