"""Whether a run is wasting its time, and what to change. It reads and writes nothing."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from solorl.records import Rollout
from solorl.store.journal import Batch
from solorl.training.setup import Setup

_WINDOW = 128
"""The last steps are judged together, as few as are worth this many independent rollouts."""
_GROUP_CORRELATION = 0.25
"""Assumed between rollouts of one prompt, so that a group of 8 is worth about 3 independent rollouts."""
# Log-likelihood ratios: 2.4 standard errors from a share that is still tolerable, and 3 from no gap at all.
_BEYOND_TOLERABLE, _BEYOND_EQUAL = 3.0, 4.5
_CUT_OFF, _TOLERABLE_CUT_OFF = 0.4, 1 / 3
_STANDING_OUT, _TOLERABLE_STANDING_OUT = 1 / 16, 0.15
_FAR_UNDER_GREEDY = 1 / 3
_SLIGHT = 0.15
"""Of the weight of a right answer. It is just over the format term of `math`."""
_COOL = 0.6
"""A temperature at which small models keep much of their greedy accuracy, and still vary."""


class Finding(NamedTuple):
    kind: str
    message: str


@dataclass(frozen=True)
class Conditions:
    """What the diagnosis needs to know of a recipe and its task."""

    max_tokens: int
    temperature: float
    needs_ending: bool = True
    masks_truncated: bool = False
    within_groups: bool = False
    """Whether a reward is compared only with those of its own group."""
    slight_reward: float = 0.0
    """The largest difference between rewards that says nothing of a right answer."""
    judged: bool = True
    """Whether a term decides correctness. If none does, a mean score is no accuracy."""
    taught: bool = False
    """Whether a teacher gives advantages, whatever the rewards are."""

    @classmethod
    def of(cls, setup: Setup) -> "Conditions":
        recipe, task = setup.recipe, setup.task
        weights = task.settings.reward_weights
        # The scale of a user's own reward is unknown, so there any difference counts.
        slight = _SLIGHT * abs(weights.get("math", weights.get("think_accuracy", 1.0))) * task.wants_a_box
        return cls(
            recipe.sampling.max_tokens,
            setup.decoding.temperature,
            task.needs_ending,
            recipe.loss.mask_truncated,
            recipe.baseline.type == "group",
            slight,
            task.rewards.judged,
            recipe.teacher.on,
        )


class _Step(NamedTuple):
    number: int
    sampled: list[Rollout]
    """With those that the curriculum left out, since its choice says nothing of the policy."""
    graded: list[Rollout]
    """Those that were trained on and have a reward."""
    ungraded: int
    updated: bool
    worth: float


class Diagnosis:
    """Judges the last steps of one run. `greedy` holds the scores of its evaluation before training."""

    def __init__(self, conditions: Conditions, greedy: Sequence[float] = ()) -> None:
        self.conditions, self.greedy = conditions, greedy
        self._steps: deque[_Step] = deque()

    def observe(self, batch: Batch) -> None:
        self._steps.append(_step_of(batch))
        while self._worth() - self._steps[0].worth >= _WINDOW:
            self._steps.popleft()

    def recall(self, newest_first: Iterable[Batch]) -> None:
        """Stand as if all these steps had been observed, and take no more of them than that needs."""
        for batch in newest_first:
            self._steps.appendleft(_step_of(batch))
            if self._worth() >= _WINDOW:
                break

    def findings(self, ended: bool = False) -> Iterator[Finding]:
        """Once training has `ended`, a run that never had an update is told so, however short it was."""
        if self._steps:
            messages = {
                "cut off": self._cut_off(),
                "under greedy": self._under_greedy(),
                "no advantage": self._no_advantage(ended),
                "ungraded": self._ungraded(),
            }
            yield from (Finding(kind, message) for kind, message in messages.items() if message)

    def _worth(self) -> float:
        return math.fsum(step.worth for step in self._steps)

    @property
    def _from_the_start(self) -> bool:
        return self._steps[0].number == 1

    def _sampled(self) -> list[Rollout]:
        return [rollout for step in self._steps for rollout in step.sampled]

    def _cut_off(self) -> str | None:
        conditions, rollouts = self.conditions, self._sampled()
        cut = sum(rollout.stop_reason == "length" for rollout in rollouts)
        harmful = conditions.needs_ending or conditions.masks_truncated
        if not (harmful and _often_cut_off(cut / len(rollouts), self._worth())):
            return None
        masked = ", and loss.mask_truncated leaves them out of the update" * conditions.masks_truncated
        return (
            f"{_part(cut, len(rollouts), 'rollouts')} were cut off at sampling.max_tokens = {conditions.max_tokens}"
            f"{masked}. {_ROOM_TO_END}"
        )

    def _under_greedy(self) -> str | None:
        scores = [rollout.score.correct or 0.0 for rollout in self._sampled()]
        if not self.greedy or not all(0 <= value <= 1 for value in (*scores, *self.greedy)):
            return None
        sampled, worth = statistics.fmean(scores), self._worth()
        greedy, items = statistics.fmean(self.greedy), len(self.greedy)
        both = (sampled * worth + greedy * items) / (worth + items)
        evidence = worth * _divergence(sampled, both) + items * _divergence(greedy, both)
        if sampled > greedy * _FAR_UNDER_GREEDY or evidence < _BEYOND_EQUAL:
            return None
        advice = "Check that task.train is no harder than the held-out problems."
        if (temperature := self.conditions.temperature) > _COOL:
            advice = f"Lower sampling.temperature from {temperature:g}, for example to {_COOL}."
        elif temperature:
            advice += f" If it is not, lower sampling.temperature from {temperature:g}."
        name, form = ("accuracy", ".0%") if self.conditions.judged else ("the score", ".2f")
        if not self._from_the_start:
            advice = f"If {name} has fallen in training, lower optimizer.lr. {advice}"
        return (
            f"{name} is {sampled:{form}} in {len(scores):,} sampled rollouts, far under the greedy {greedy:{form}} "
            f"on {items:,} held-out items before training. {advice}"
        )

    def _no_advantage(self, ended: bool) -> str | None:
        """It goes by rewards, since a baseline from other prompts gives equal rewards small advantages, and not 0."""
        conditions, rollouts = self.conditions, [rollout for step in self._steps for rollout in step.graded]
        if not rollouts or conditions.taught:
            return None
        gaps = [gap for peers in _split(rollouts, self._peers) for gap in _gaps_from_the_usual(peers)]
        standing_out, worth = sum(gap > conditions.slight_reward for gap in gaps), _worth(rollouts)
        share, updated = standing_out / len(rollouts), any(step.updated for step in self._steps)
        sure = worth * _divergence(0.0, _TOLERABLE_STANDING_OUT) >= _BEYOND_TOLERABLE
        if not updated and (sure or (ended and self._from_the_start)):
            if conditions.masks_truncated and all(rollout.stop_reason == "length" for rollout in rollouts):
                return None  # the rewards are not to blame
            seen = f"every advantage is zero in {len(rollouts):,} rollouts, so nothing was learned"
        else:
            # Rewards grow alike as a task is learned, so later on only a full stop is a fault.
            limit = _STANDING_OUT if self._from_the_start else 0.0
            if share > limit or worth * _divergence(share, _TOLERABLE_STANDING_OUT) < _BEYOND_TOLERABLE:
                return None
            alike = _part(len(rollouts) - standing_out, len(rollouts), "rollouts")
            seen = f"almost no advantage is far from zero: {alike} got the same reward"
            seen += " as the rest of their group" * conditions.within_groups
            if slight := [gap for gap in gaps if 0 < gap <= conditions.slight_reward]:
                seen += f", to within {max(slight):.2g}, as for format alone"
        return f"{seen}. {self._way_to_vary(rollouts)}"

    def _peers(self, rollout: Rollout) -> object:
        return _group(rollout) if self.conditions.within_groups else None

    def _way_to_vary(self, rollouts: Sequence[Rollout]) -> str:
        scores, temperature = [rollout.score.correct or 0.0 for rollout in rollouts], self.conditions.temperature
        accuracy = statistics.fmean(scores)
        if not set(scores) <= {0, 1}:
            return "Use problems in task.train on which replies differ, or check the reward in task.rewards."
        if accuracy > 0.8:
            advice = "Use harder problems in task.train, or check the reward in task.rewards."
        elif accuracy > 0.2:
            advice = (
                f"Each problem is always or never solved: raise sampling.temperature from {temperature:g}, "
                "or raise group_size."
            )
        else:
            cooler = f"lower sampling.temperature from {temperature:g}, " * (temperature > _COOL)
            advice = (
                f"To get more right, {cooler}show worked task.examples, or use easier problems in task.train. "
                "If right replies are marked wrong, check the reward in task.rewards."
            )
        figure = f"Accuracy is {accuracy:.0%}" if self.conditions.judged else f"The mean score is {accuracy:.2f}"
        return f"{figure}. {advice}"

    def _ungraded(self) -> str | None:
        if self.conditions.taught or not (ungraded := sum(step.ungraded for step in self._steps)):
            return None
        return (
            f"{_part(ungraded, len(self._sampled()), 'rollouts')} got no reward (None) from task.rewards. "
            "They are counted as `ungraded`, and are not trained on."
        )


_ROOM_TO_END = (
    "Unless replies need no ending, raise sampling.max_tokens, ask for shorter replies in task.instruction, "
    "or end them with sampling.stop."
)


def judge_evaluation(rows: Sequence[Mapping[str, Any]], conditions: Conditions) -> Iterator[Finding]:
    """An evaluation is a result and no sample, so a majority that is cut off needs no test against chance."""
    cut = sum(bool(row.get("truncated")) for row in rows)
    if conditions.needs_ending and cut and (cut > len(rows) / 2 or _often_cut_off(cut / len(rows), len(rows))):
        yield Finding(
            "evaluation cut off",
            f"{_part(cut, len(rows), 'replies')} in the evaluation were cut off at sampling.max_tokens = "
            f"{conditions.max_tokens}, so its score may be too low. {_ROOM_TO_END}",
        )


def _step_of(batch: Batch) -> _Step:
    sampled = [*batch.rollouts, *batch.discarded]
    graded = [rollout for rollout in batch.rollouts if rollout.score.reward is not None]
    ungraded = sum(rollout.score.reward is None for rollout in sampled)
    return _Step(batch.step, sampled, graded, ungraded, any(map(any, batch.advantages)), _worth(sampled))


def _group(rollout: Rollout) -> tuple[int, int]:
    return rollout.step, rollout.group


def _split(rollouts: Iterable[Rollout], key: Callable[[Rollout], object]) -> Iterable[list[Rollout]]:
    parts = defaultdict(list)
    for rollout in rollouts:
        parts[key(rollout)].append(rollout)
    return parts.values()


def _worth(rollouts: Iterable[Rollout]) -> float:
    """How many independent rollouts would tell as much."""
    return math.fsum(len(group) / (1 + (len(group) - 1) * _GROUP_CORRELATION) for group in _split(rollouts, _group))


def _gaps_from_the_usual(rollouts: Sequence[Rollout]) -> list[float]:
    usual = statistics.median_low(rollout.reward for rollout in rollouts)
    return [abs(rollout.reward - usual) for rollout in rollouts]


def _often_cut_off(share: float, worth: float) -> bool:
    return share >= _CUT_OFF and worth * _divergence(share, _TOLERABLE_CUT_OFF) >= _BEYOND_TOLERABLE


def _divergence(seen: float, supposed: float) -> float:
    """The log-likelihood ratio, per trial, of the share that was seen against a supposed one."""
    return sum(p * math.log(p / q) for p, q in ((seen, supposed), (1 - seen, 1 - supposed)) if p > 0 and q > 0)


def _part(count: int, total: int, noun: str) -> str:
    return f"{count:,} of {total:,} {noun} ({count / total:.0%})"
