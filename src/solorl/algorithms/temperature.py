"""`sampling.target_entropy`: a temperature that keeps replies about as varied from one step to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

from solorl.records import Rollout

_FIRST, _LOWEST = 0.6, 0.4
"""Shares of the recipe's temperature. The second holds where it gives no `min_temperature`."""
_GAIN, _LARGEST_CHANGE = 0.25, 1.25
"""One step's entropy is a noisy measure, so the temperature goes only a part of the way."""


def entropy(rollouts: Sequence[Rollout]) -> float | None:
    """Of a token. A sampled token's surprise is an unbiased estimate of its distribution's entropy."""
    surprises = [-each for rollout in rollouts for each in compress(rollout.sampler_logprobs, rollout.action_mask)]
    return fmean(surprises) if surprises else None


@dataclass(frozen=True)
class Thermostat:
    """Without a target, the temperature is always `highest`."""

    highest: float
    target: float | None
    lowest: float | None = None

    @property
    def first(self) -> float:
        return self._within(self.highest * _FIRST) if self.target else self.highest

    def following(self, temperature: float, rollouts: Sequence[Rollout]) -> float:
        """For the step after the one that sampled `rollouts` at `temperature`."""
        if not self.target or (measured := entropy(rollouts)) is None:
            return temperature
        wanted = (self.target / measured) ** _GAIN if measured > 0 else _LARGEST_CHANGE
        change = min(max(wanted, 1 / _LARGEST_CHANGE), _LARGEST_CHANGE)
        return self._within(temperature * change)

    def _within(self, temperature: float) -> float:
        return min(max(temperature, self.lowest or self.highest * _LOWEST), self.highest)
