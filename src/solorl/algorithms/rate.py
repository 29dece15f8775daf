"""`optimizer.lr = "auto"`: a rate that follows from how far the last measured update moved the policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, islice
from statistics import fmean

import numpy as np

from solorl.records import Datum

TARGET, _SHORT_REPLY = 0.2, 5
"""The KL divergence that an update should cause for each token, in replies of up to so many. Longer ones share it."""
_HALVED_AFTER = 12
"""Updates. The rate falls with their root, and so does the noise in the last weights."""
_FIRST_UPDATE = 4
"""Adam's first step moves every weight by the whole rate, and so the policy about this many times as far."""
_SATURATED = 1.0
"""Beyond this, the measure no longer says by how much an update was too large."""
_FAR = 8
"""A first rate that is off by more than this factor is corrected after every update, until it is not."""
LOWEST, HIGHEST = 1e-8, 1e-2
_MEASURED_ROLLOUTS = 6
_LARGEST_LOG_RATIO, _LEAST_SURPRISE = 2.0, 1e-3


def first_rate(lora_rank: int, lora_alpha: float) -> float:
    """Low enough that one update does no harm. An adapter's effect grows with its alpha, and hardly with its rank."""
    return 3e-4 * min(1, 32 / lora_alpha) if lora_rank else 1e-5


def policy_kl(datums: Sequence[Datum], before: Sequence[Sequence[float]], after: Sequence[Sequence[float]]) -> float:
    """The mean of 2 (sqrt(p_after / p_before) - 1)^2 over the policy's own tokens.

    For a small change this is the KL divergence. For a large one, no single token can dominate it.
    """
    chosen = np.concatenate([datum.action_mask for datum in datums]).astype(bool)
    log_ratios = np.nan_to_num(np.concatenate(after) - np.concatenate(before), nan=-math.inf)[chosen]
    return float(np.mean(2 * np.expm1(np.minimum(log_ratios, _LARGEST_LOG_RATIO) / 2) ** 2))


def token_target(datums: Sequence[Datum], measured: Sequence[int], of_reply: float | None) -> float:
    """The divergence that a step's update should cause in a token. `of_reply` is `optimizer.target_kl`.

    A policy that is sure of its tokens hardly moves on them, however much else an update breaks, so it gets less.
    """
    chosen = datums if of_reply else [datums[index] for index in measured]
    surprises = [-each for datum in chosen for each in compress(datum.sampler_logprobs, datum.action_mask)]
    surprise = max(fmean(surprises), _LEAST_SURPRISE)
    if of_reply:
        return min(of_reply * len(chosen) / len(surprises), surprise)
    return TARGET * min(1, _SHORT_REPLY * len(chosen) / len(surprises), surprise)


@dataclass(frozen=True)
class AutoRate:
    """All the state there is. It is journalled with each step."""

    lr: float
    """Before it falls with the updates, and before the schedule."""
    updates: int = 0
    """Steps since the warm-up that had something to learn from, the current one included."""
    searching: bool = True

    def to_measure(self, datums: Sequence[Datum]) -> list[int]:
        """The datums on which to measure this update. That costs a forward pass, so it is soon done rarely."""
        due = self.updates > 0 and (self.searching or self.updates == 5 or self.updates % 12 == 0)
        active = (index for index, datum in enumerate(datums) if any(datum.advantages))
        return list(islice(active, _MEASURED_ROLLOUTS if due else 0))

    @property
    def current(self) -> float:
        return self.lr / math.sqrt(1 + 3 * max(self.updates - 1, 0) / _HALVED_AFTER)

    def corrected(self, kl: float, used: float, target: float, cooled: float = 1.0) -> "AutoRate":
        """After an update at the rate `used`, which caused the divergence `kl` in a token.

        It was sampled at the share `cooled` of the recipe's temperature, which magnifies every change of a logit.
        """
        target *= (_FIRST_UPDATE if self.updates == 1 else 1) / cooled**2
        # The divergence grows with the square of the rate.
        wanted = used * math.sqrt(target / max(kl, 1e-12)) / self.current
        if kl > _SATURATED:
            wanted = 0.0
        # A policy grows surer as it learns, so later the rate only falls: half the way, since one measure is noisy.
        change = min(max(wanted, 1 / 3), 3) if self.searching else min(max(math.sqrt(wanted), 1 / 2), 1)
        lr = min(max(self.lr * change, LOWEST), HIGHEST)
        return AutoRate(lr, self.updates, self.searching and not 1 / _FAR < wanted < _FAR and lr != self.lr)
