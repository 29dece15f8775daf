"""What tools and environments said in a step's finished episodes, journalled so that none is played twice."""

from dataclasses import replace
from typing import Any

from solorl.records import Request, Sample
from solorl.training.sampling import JournalledSampler


class Transcripts:
    """They are kept in the record of the last call of the sampler, and so are dropped with the samples they answer."""

    def __init__(self, sampler: JournalledSampler) -> None:
        self.sampler = sampler

    def find(self, key: str) -> list[list[Any]] | None:
        return next(filter(None, (call.get("heard", {}).get(key) for call in self.sampler.record.calls)), None)

    def keep(self, key: str, heard: list[list[Any]]) -> None:
        self.sampler.record.calls[-1].setdefault("heard", {})[key] = heard
        self.sampler.journal.keep(self.sampler.record)

    def sample_later_turn(self, requests: list[Request]) -> list[Sample]:
        """Baselines read the features of the first turn only, and they would cost a pass over the whole episode."""
        sampler, first = self.sampler, self.sampler.decoding
        sampler.decoding = replace(first, prompt_logprob=False, state_positions=())
        try:
            return sampler(requests)
        finally:
            sampler.decoding = first
