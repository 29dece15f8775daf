"""A rollout's random numbers: its own, or its part of a Latin hypercube that it shares with its group."""

import numpy as np


class Uniforms:
    """Seeds with the same quotient by `strata` form a group, and the remainder names the member.

    At each draw, the members' numbers are evenly spaced, in a new random order. So each member's are independent and
    uniform, and none needs to know which others are in the batch.
    """

    def __init__(self, seed: int, strata: int) -> None:
        shared, self._member = divmod(seed, strata)
        self._strata, self._generator = strata, np.random.default_rng(shared)

    def take(self, tokens: int) -> np.ndarray:
        """[tokens, 2], the same however they are split among calls."""
        if self._strata == 1:
            return self._generator.random((tokens, 2))
        numbers = self._generator.random((tokens, 2, self._strata + 1))
        rank = (numbers[..., :-1] < numbers[..., self._member, None]).sum(-1)
        return np.asarray((rank + numbers[..., -1]) / self._strata)
