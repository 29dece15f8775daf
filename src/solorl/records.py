"""The frozen records that pass between the layers, and their JSON round trip."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import numpy as np

Message = dict[str, str]
Tokens = tuple[int, ...]
StopReason = Literal["stop", "length"]


def fingerprint(value: Any) -> str:
    """A short hash of a JSON value, the same in every process."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on `parts` and on nothing else."""
    return int(fingerprint(parts), 16) >> 1


class Record:
    """JSON for a flat frozen dataclass, whose sequences are tuples."""

    __slots__ = ()

    def to_json(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}  # type: ignore[arg-type]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(**{key: tuple(value) if isinstance(value, list) else value for key, value in data.items()})


@dataclass(frozen=True, slots=True)
class Problem(Record):
    """One question. `prompt` is text or chat messages, as the data gave it; `columns` holds the row's other values."""

    id: str
    prompt: str | tuple[Message, ...]
    reference: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)

    @property
    def messages(self) -> list[Message]:
        if isinstance(self.prompt, str):
            return [{"role": "user", "content": self.prompt}]
        return [dict(message) for message in self.prompt]


@dataclass(frozen=True, slots=True)
class Reply:
    """What the model said to a problem, as a grader sees it."""

    problem: Problem
    text: str
    """The prefill and the sampled text, without a stop token but with a stop string."""
    finished: bool = True
    """Whether it ended on a stop token or a stop string, and not at the token limit."""
    thinking: bool = False
    """Whether the chat template left a `<think>` open before `text`."""
    sampled_ids: Tokens = ()
    messages: tuple[dict[str, Any], ...] = ()
    """Of an episode: all that was said after the prompt."""
    environment: Any = None


@dataclass(frozen=True, slots=True)
class Score(Record):
    """A graded reply. Training uses `reward` (None: no term applied), evaluation uses `correct`."""

    reward: float | None
    correct: float | None = None
    terms: Mapping[str, float | None] = field(default_factory=dict)
    prediction: str | None = None
    error: str | None = None
    """Why the grader gave up on this reply, such as a time limit."""


@dataclass(frozen=True, slots=True)
class Features(Record):
    """What the sampling pass saw, for baselines. Each part is present only when it was asked for."""

    prompt_logprob: float | None = None
    """The mean log-probability of the prompt's tokens after the first, at temperature 1."""
    states: tuple[str, ...] = ()
    """Hidden states before the sampled tokens that were asked for, each as base64 of little-endian float16."""

    @staticmethod
    def pack(state: np.ndarray) -> str:
        return base64.b64encode(np.clip(state, -65504, 65504).astype("<f2").tobytes()).decode()

    def state(self, index: int) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.states[index]), "<f2").astype(np.float64)


@dataclass(frozen=True, slots=True)
class Request(Record):
    """One rollout to sample. Its seed alone decides its random numbers, whatever else is in the batch."""

    prompt_ids: Tokens
    seed: int


@dataclass(frozen=True, slots=True)
class Decoding(Record):
    """How to sample a batch: from the full softmax at `temperature`, or the argmax at 0."""

    max_tokens: int
    temperature: float
    stop_ids: Tokens
    prompt_logprob: bool = False
    """Whether to fill `Features.prompt_logprob`."""
    state_positions: tuple[int, ...] = ()
    """The sampled tokens, counted from 0, before which `Features.states` gets the hidden state."""
    for_update: bool = False
    """An update on these samples follows, so their activations are worth keeping."""
    stop_texts: tuple[str, ...] = ()
    """A sample also stops with the token that completes one of these in its own text."""
    goes_on: bool = False
    """The next call may continue these samples, so their keys are worth keeping. It then gets no `prompt_logprob`."""
    earlier: tuple[tuple[Request, ...], ...] = ()
    """The calls before this one, which a learner that lost their keys makes again if rounding depends on that."""
    strata: int = 1
    """Requests whose seeds have the same quotient by this are one stratified sample of the distribution."""

    def after(self, calls: Iterable[tuple[Request, ...]]) -> Self:
        return replace(self, earlier=tuple(calls)) if self.goes_on else self


@dataclass(frozen=True, slots=True)
class Sample:
    """Sampled ids, the stop token included, and their log-probabilities at the sampling temperature (1 for 0)."""

    sampled_ids: Tokens
    logprobs: tuple[float, ...]
    stop_reason: StopReason
    features: Features = Features()


@dataclass(frozen=True, slots=True)
class Rollout(Record):
    """One sampled and graded episode. Rollouts of one step with the same `group` share a prompt."""

    problem_id: str
    step: int
    group: int
    prompt_ids: Tokens
    sampled_ids: Tokens
    action_mask: tuple[int, ...]
    """1 for each sampled id that the policy chose; 0 is for tokens that a tool wrote."""
    sampler_logprobs: tuple[float, ...]
    stop_reason: StopReason
    score: Score
    features: Features = Features()
    question: str = ""
    text: str = ""
    reference: str | None = None
    weight: float = 1.0
    """Multiplies its advantages: the inverse of its chance, for one that was kept by lot."""
    policy_step: int | None = None
    """The steps that the weights which sampled it had been trained for. Folders of format 1 do not say."""
    messages: tuple[Message, ...] = ()
    """Of an episode with tools or an environment: all that was said after the prompt."""
    ended: str | None = None
    """Why such an episode ended: `done`, `turns`, `tokens` or `error`."""
    turns: int = 1
    tool_calls: int = 0
    tool_errors: int = 0

    @property
    def reward(self) -> float:
        """The reward of a rollout that has one. Baselines are shown no others."""
        assert self.score.reward is not None
        return self.score.reward

    def to_json(self) -> dict[str, Any]:
        return Record.to_json(self) | {"score": self.score.to_json(), "features": self.features.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        nested = {"score": Score.from_json(data["score"]), "features": Features.from_json(data["features"])}
        return super(Rollout, cls).from_json({**data, **nested})


@dataclass(frozen=True, slots=True)
class Datum(Record):
    """All that a loss needs of one rollout. The last three fields have one value per sampled id."""

    prompt_ids: Tokens
    sampled_ids: Tokens
    action_mask: tuple[int, ...]
    sampler_logprobs: tuple[float, ...]
    advantages: tuple[float, ...]
    """With the loss's normalisation folded in, and 0 where the mask is. For cross-entropy, each token's weight."""

    @classmethod
    def of(cls, rollout: Rollout, advantages: Iterable[float]) -> Self:
        ids = rollout.prompt_ids, rollout.sampled_ids
        return cls(*ids, rollout.action_mask, rollout.sampler_logprobs, tuple(advantages))


@dataclass(frozen=True, slots=True)
class Loss(Record):
    """A loss that is a sum over tokens. `low` and `high` bound the probability ratio in those that clip it."""

    type: str = "importance_sampling"
    low: float = 0.0
    high: float = 0.0
