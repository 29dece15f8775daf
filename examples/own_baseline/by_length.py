"""A baseline of your own: predict from the past, and learn after the update."""

from collections.abc import Sequence

from solorl import Baseline, Rollout


class ByLength(Baseline):
    """A moving average of the rewards of earlier prompts with as many tokens.

    It never reads the reward that it is subtracted from, so the gradient stays unbiased. It needs no code for saving:
    a resumed run calls `observe` again with every earlier step.
    """

    def __init__(self, rate: float = 0.1, start: float = 0.5) -> None:
        self.rate, self.start = rate, start
        self.averages: dict[int, float] = {}

    def predict(self, rollouts: Sequence[Rollout]) -> list[float]:
        return [self.averages.get(len(rollout.prompt_ids), self.start) for rollout in rollouts]

    def observe(self, rollouts: Sequence[Rollout]) -> None:
        for rollout in rollouts:
            length = len(rollout.prompt_ids)
            average = self.averages.get(length, self.start)
            self.averages[length] = average + self.rate * (rollout.reward - average)
