"""A prompt's expected reward, borrowed from the step's prompts that use the same words."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from pydantic import Field

from solorl.algorithms.baselines.base import (
    Baseline,
    BaselineSettings,
    Prediction,
    effective_neighbors,
    neighbor_diagnostics,
    rewards_of,
)
from solorl.records import Rollout


class TfidfSettings(BaselineSettings):
    type: Any = "tfidf"
    tau: float = Field(0.3, gt=0)
    """A neighbour's weight is exp(cosine / tau)."""

    def build(self, questions: Iterable[str]) -> Baseline:
        return Tfidf(self.tau, questions)


class Tfidf(Baseline):
    memory = 0

    def __init__(self, tau: float, questions: Iterable[str]) -> None:
        self.tau, documents, containing = tau, 0, Counter[str]()
        for question in questions:
            documents += 1
            containing.update(set(_words(question)))
        self._idf = {word: math.log((1 + documents) / (1 + count)) + 1 for word, count in containing.items()}

    def predict(self, rollouts: Sequence[Rollout]) -> Prediction:
        rewards = rewards_of(rollouts)
        if len(rewards) < 2:
            return Prediction(rewards, diagnostics=neighbor_diagnostics(np.zeros(1), 1))
        vectors = self._vectors([rollout.question for rollout in rollouts])
        cosines = vectors @ vectors.T
        np.fill_diagonal(cosines, -np.inf)
        weights = np.exp((cosines - cosines.max(1, keepdims=True)) / self.tau)
        diagnostics = neighbor_diagnostics(effective_neighbors(weights), 0)
        return Prediction(weights @ rewards / weights.sum(1), diagnostics=diagnostics)

    def _vectors(self, questions: list[str]) -> np.ndarray:
        """[questions, the words that they use], each of unit length or zero."""
        counts = [Counter(word for word in _words(question) if word in self._idf) for question in questions]
        columns = {word: column for column, word in enumerate(sorted(set().union(*counts)))}
        vectors = np.zeros((len(questions), len(columns)))
        for vector, count in zip(vectors, counts, strict=True):
            vector[[columns[word] for word in count]] = [times * self._idf[word] for word, times in count.items()]
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
