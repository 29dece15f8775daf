"""Which problems a step trains on."""

import math
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from solorl import plugins
from solorl.decimals import parse_number
from solorl.errors import RunError
from solorl.records import Problem, Rollout, derive_seed
from solorl.settings import OwnSettings, Settings

Roll = Callable[[Sequence[int], int], list[list[Rollout]]]
"""Samples and grades that many rollouts of each problem, given by index. They all count against the budget."""


class Curriculum:
    """Shuffled epochs. `state` is JSON, is journalled with every step, and is all that a resumed run gets back."""

    def __init__(self, problems: Sequence[Problem], seed: int) -> None:
        self.problems, self.seed = problems, seed
        self.state: dict[str, Any] = {"drawn": 0}
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def draw(self, count: int, roll: Roll) -> list[int]:
        """The indices of the next `count` problems."""
        indices = []
        for drawn in range(self.state["drawn"], self.state["drawn"] + count):
            epoch, place = divmod(drawn, len(self.problems))
            if epoch != self._epoch:
                random = np.random.default_rng(derive_seed(self.seed, "epoch", epoch))
                self._epoch, self._order = epoch, random.permutation(len(self.problems))
            indices.append(int(self._order[place]))
        self.state["drawn"] += count
        return indices


class CurriculumSettings(Settings):
    type: Any = "shuffle"
    drop_uniform_groups: bool = False
    """Drop groups whose rewards are all equal, and refill the step with other problems."""
    max_refills: int = Field(8, ge=1)
    """Draws that may be added to a step, or fail in a row, before the run gives up."""

    def build(self, problems: Sequence[Problem], seed: int) -> Curriculum:
        return Curriculum(problems, seed)

    def collect(self, curriculum: Curriculum, prompts: int, group_size: int, roll: Roll) -> list[Rollout]:
        """A step's rollouts: `prompts` groups, or fewer if the refills run out."""
        kept: list[list[Rollout]] = []
        dropped: list[float | None] = []
        for _ in range(1 + self.max_refills):
            for group in roll(_checked_draw(curriculum, prompts - len(kept), roll), group_size):
                rewards = {rollout.score.reward for rollout in group} - {None}
                if len(rewards) > 1 or not self.drop_uniform_groups:
                    kept.append(group)
                else:
                    dropped.append(next(iter(rewards), None))
            if len(kept) == prompts:
                break
        if not kept:
            raise RunError(
                f"After {self.max_refills} refills, every group's rewards were all equal ({_tally(dropped)}). "
                "Use problems that the model solves sometimes, or raise group_size or curriculum.max_refills."
            )
        return [rollout for group in kept for rollout in group]


def _checked_draw(curriculum: Curriculum, count: int, roll: Roll) -> list[int]:
    drawn, size = curriculum.draw(count, roll), len(curriculum.problems)
    indices = np.asarray(drawn)
    if indices.shape != (count,) or indices.dtype.kind not in "iu" or not ((indices >= 0) & (indices < size)).all():
        raise RunError(
            f"The curriculum {plugins.name_of(curriculum)} drew {reprlib.repr(drawn)}. "
            f"Give a list of {count} indices from 0 to {size - 1}."
        )
    return indices.tolist()


class OwnCurriculumSettings(CurriculumSettings, OwnSettings):
    def build(self, problems: Sequence[Problem], seed: int) -> Curriculum:
        options = {"problems": problems, "seed": seed, **(self.model_extra or {})}
        return plugins.construct("curriculum.type", self.type, options, Curriculum)


class PassRateSettings(CurriculumSettings):
    type: Any = "pass_rate"
    column: str = "pass_rate_72b_tir"
    """The column of pass rates. A problem with no number there is tried on the policy."""
    pool: int = Field(64, ge=1)
    """Problems that are drawn, filtered and sorted together."""
    samples: int = Field(8, ge=2)
    """Rollouts that estimate a pass rate."""
    low: float = Field(0.1, ge=0, le=1)
    """The lowest pass rate that is kept."""
    high: float = Field(0.9, ge=0, le=1)
    """The highest pass rate that is kept."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high:
            raise ValueError("low is above high, so nothing would pass. Swap them")
        return self

    def build(self, problems: Sequence[Problem], seed: int) -> Curriculum:
        return PassRateFilter(problems, seed, self)


class PassRateFilter(Curriculum):
    """Keeps the problems of each pool that are neither hopeless nor solved, and serves them easiest first."""

    def __init__(self, problems: Sequence[Problem], seed: int, settings: PassRateSettings) -> None:
        super().__init__(problems, seed)
        self.settings = settings
        self.state["queue"] = []

    def draw(self, count: int, roll: Roll) -> list[int]:
        queue, settings = self.state["queue"], self.settings
        rejected, sampled_pools = dict[int, float](), 0
        while len(queue) < count:
            rates, sampled = self._rates(super().draw(settings.pool, roll), roll)
            kept = [index for index, rate in rates.items() if settings.low <= rate <= settings.high]
            queue += sorted(kept, key=lambda index: -rates[index])
            rejected |= rates
            sampled_pools += sampled
            if kept:
                rejected, sampled_pools = {}, 0
            # Rates from a column cost nothing, so those are searched through all the data.
            elif sampled_pools > settings.max_refills or (not sampled and len(rejected) == len(self.problems)):
                seen = _tally(round(rate, 3) for rate in rejected.values())
                raise RunError(
                    f"No problem has a pass rate from {settings.low:g} to {settings.high:g} ({seen}). "
                    "Widen curriculum.low and curriculum.high, or use problems that the model solves sometimes."
                )
        self.state["queue"] = queue[count:]
        return queue[:count]

    def _rates(self, pool: list[int], roll: Roll) -> tuple[dict[int, float], bool]:
        rates = {index: _rate(self.problems[index].columns.get(self.settings.column)) for index in pool}
        if unknown := [index for index, rate in rates.items() if math.isnan(rate)]:
            for index, group in zip(unknown, roll(unknown, self.settings.samples), strict=True):
                rates[index] = sum(rollout.score.correct or 0 for rollout in group) / len(group)
        return rates, bool(unknown)


def _rate(value: Any) -> float:
    """A cell's number, also as a spreadsheet saves it (`0,5` or `50%`); NaN where it has none."""
    number = parse_number(str(value), decimal_comma="," in str(value))
    return math.nan if number is None else float(number)


def _tally(seen: Iterable[float | None]) -> str:
    return "seen: " + ", ".join(f"{count} at {value}" for value, count in Counter(seen).most_common(6))


CURRICULA: dict[str, type[CurriculumSettings]] = {"shuffle": CurriculumSettings, "pass_rate": PassRateSettings}
