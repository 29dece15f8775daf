"""What Tinker's sampler offers beyond the engine's: top-k, top-p, and a log-probability for each prompt token."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solorl.engine.base import Engine
from solorl.engine.head import Head
from solorl.records import Tokens
from solorl.server.jobs import SamplingParams


def truncated(head: Head, sampling: SamplingParams) -> Head:
    """A head that gives no probability outside `top_k` and `top_p`."""
    temperature = sampling.decoding.temperature

    def logits(hidden: Tensor) -> Tensor:
        ordered, order = head.logits(hidden).sort(-1, descending=True)
        if sampling.top_k > 0:
            ordered[:, sampling.top_k :].fill_(-math.inf)
        probabilities = (ordered / temperature).softmax(-1)
        ordered.masked_fill_(probabilities.cumsum(-1) - probabilities >= sampling.top_p, -math.inf)
        return torch.empty_like(ordered).scatter_(-1, order, ordered)

    return Head(head.layer, logits) if temperature and (sampling.top_k > 0 or sampling.top_p < 1) else head


@dataclass
class SamplingView:
    """An engine as `generate` sees it: it draws from `head`, and scores the prompts in `scored` on the way."""

    engine: Engine
    head: Head
    scored: set[Tokens]
    prompt_logprobs: dict[Tokens, list[float]] = field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    @contextmanager
    def decoder(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        with self.engine.decoder(*arguments, **options) as decoder:
            yield _ScoringDecoder(decoder, self)


@dataclass
class _ScoringDecoder:
    decoder: Any
    view: SamplingView

    def __getattr__(self, name: str) -> Any:
        return getattr(self.decoder, name)

    def admit(self, prompts: list[Tokens]) -> tuple[Tensor, Sequence[np.ndarray]]:
        hidden, paths = self.decoder.admit(prompts)
        if wanted := {prompt: path for prompt, path in zip(prompts, paths, strict=True) if prompt in self.view.scored}:
            rows = np.concatenate([path[:-1] for path in wanted.values()])
            values = self.view.engine.head.logprobs(hidden, rows, [t for prompt in wanted for t in prompt[1:]], 1.0)
            for prompt, row in zip(wanted, values.split([len(prompt) - 1 for prompt in wanted]), strict=True):
                self.view.prompt_logprobs[prompt] = row.tolist()
        return hidden, paths
