"""The sampling loop: rollouts join the batch as room frees, share a row while they agree, and leave when done."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor

from solorl import progress
from solorl.engine.base import BurstDecoder, Decoder, Engine
from solorl.engine.bursts import run_burst
from solorl.engine.strata import Uniforms
from solorl.engine.tape import Tape
from solorl.records import Decoding, Features, Request, Sample, StopReason, Tokens

STATE_WIDTH = 768
"""Of a wider hidden state, this many evenly spaced coordinates become features, to keep the journal small."""
Stopper = Callable[[list[int]], bool] | None


@dataclass
class _Sequence:
    prompt: Tokens
    uniforms: Uniforms
    forced: Tokens | None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    states: list[str] = field(default_factory=list)
    prompt_logprob: float | None = None
    stop_reason: StopReason | None = None

    def add(self, token: int, logprob: float, state: np.ndarray, decoding: Decoding, should_stop: Stopper) -> None:
        """`state` is the hidden state that the token was drawn from."""
        if len(self.tokens) in decoding.state_positions:
            kept = np.linspace(0, len(state), min(len(state), STATE_WIDTH), endpoint=False).astype(int)
            self.states.append(Features.pack(state[kept]))
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in decoding.stop_ids or (should_stop and should_stop(self.tokens)):
            self.stop_reason = "stop"
        elif len(self.tokens) == (len(self.forced) if self.forced else decoding.max_tokens):
            self.stop_reason = "length"


Row = list[_Sequence]


class KeepingDecoder(Decoder, Protocol):
    def keep(self, sequences: Sequence[tuple[int, Tokens]]) -> None:
        """Keep for a later call the keys of each sequence, with which the row of that number begins."""


@torch.no_grad()
def generate(
    engine: Engine,
    requests: Sequence[Request],
    decoding: Decoding,
    *,
    tape: Tape | None = None,
    forced: Sequence[Tokens] | None = None,
    should_stop: Stopper = None,
    keeping: Callable[..., AbstractContextManager[Decoder]] | None = None,
) -> list[Sample]:
    """Sample each request, recording activations on `tape`. `should_stop` sees a rollout's ids after every token.

    With `forced`, each rollout is given those ids, so that decoding can be checked on chosen tokens.
    `keeping` takes the place of `engine.decoder`, and opens a `KeepingDecoder`.
    """
    if not requests:
        return []
    rollouts = [
        _Sequence(request.prompt_ids, Uniforms(request.seed, decoding.strata), forced[index] if forced else None)
        for index, request in enumerate(requests)
    ]
    progress.follow(rollouts, "rollouts", done=lambda r: r.stop_reason, tokens=lambda r: len(r.tokens))
    groups = [list(group) for _, group in groupby(sorted(rollouts, key=_prompt), _prompt)]
    prompts = [group[0].prompt for group in groups]
    with (keeping or engine.decoder)(prompts, len(rollouts), decoding.max_tokens, tape) as decoder:
        size = decoder.capacity
        waiting = deque(group[start : start + size] for group in groups for start in range(0, len(group), size))
        rows: list[Row] = []
        hidden: Tensor | None = None
        while rows or waiting:
            if joining := _take_joining(waiting, rows, decoder):
                last = _admit(engine, decoder, joining, decoding)
                rows, hidden = rows + joining, last if hidden is None else torch.cat([hidden, last])
            assert hidden is not None
            _grow(engine, rows, hidden, decoding, should_stop)
            if engine.burst and not tape and not forced:
                if keeping:
                    _keep_ended(decoder, rows)
                rows = _grow_in_burst(engine, cast(BurstDecoder, decoder), rows, decoding, should_stop)
            if keeping:
                _keep_ended(decoder, rows)
            parents, rows = _branch(rows)
            hidden = decoder.advance(parents, [row[0].tokens[-1] for row in rows])
    return [
        Sample(tuple(r.tokens), tuple(r.logprobs), r.stop_reason or "length", Features(r.prompt_logprob, (*r.states,)))
        for r in rollouts
    ]


def _keep_ended(decoder: Decoder, rows: list[Row]) -> None:
    """A rollout's last token has no keys yet."""
    ended = [(place, (*r.prompt, *r.tokens[:-1])) for place, row in enumerate(rows) for r in row if r.stop_reason]
    cast(KeepingDecoder, decoder).keep(ended)


def _prompt(rollout: _Sequence) -> Tokens:
    return rollout.prompt


def _take_joining(waiting: deque[Row], rows: list[Row], decoder: Decoder) -> list[Row]:
    free = decoder.capacity - sum(map(len, rows))
    # A prefill costs a pass over the weights however few prompts it has, so wait until several fit.
    if rows and (not decoder.continuous or free < decoder.capacity / 4):
        return []
    joining = []
    while waiting and len(waiting[0]) <= free:
        free -= len(waiting[0])
        joining.append(waiting.popleft())
    return joining


def _admit(engine: Engine, decoder: Decoder, joining: list[Row], decoding: Decoding) -> Tensor:
    """Prefill the joining prompts. Returns the hidden state at the last token of each."""
    prompts = [row[0].prompt for row in joining]
    hidden, paths = decoder.admit(prompts)
    if decoding.prompt_logprob:
        targets = [token for prompt in prompts for token in prompt[1:]]
        logprobs = engine.head.logprobs(hidden, np.concatenate([path[:-1] for path in paths]), targets, 1.0)
        for row, values in zip(joining, logprobs.split([len(prompt) - 1 for prompt in prompts]), strict=True):
            for rollout in row:
                rollout.prompt_logprob = values.double().mean().item() if len(values) else 0.0
    return hidden[engine.tensor([path[-1] for path in paths])]


def _grow(engine: Engine, rows: list[Row], hidden: Tensor, decoding: Decoding, should_stop: Stopper) -> None:
    """Give each rollout its next token. hidden: [rows, width]."""
    rollouts = [rollout for row in rows for rollout in row]
    places = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    if rollouts[0].forced:
        tokens = [rollout.forced[len(rollout.tokens)] for rollout in rollouts if rollout.forced]
        logprobs = engine.head.logprobs(hidden, places, tokens, decoding.temperature).tolist()
    else:
        uniforms = np.concatenate([rollout.uniforms.take(1) for rollout in rollouts])
        tokens, logprobs = engine.head.draw(hidden, places, uniforms, decoding.temperature)
    states = _on_host(hidden, decoding)
    for rollout, place, token, logprob in zip(rollouts, places, tokens, logprobs, strict=True):
        rollout.add(token, logprob, states[place], decoding, should_stop)


def _grow_in_burst(
    engine: Engine, decoder: BurstDecoder, rows: list[Row], decoding: Decoding, should_stop: Stopper
) -> list[Row]:
    """Give each unfinished rollout a row of its own, and several more tokens. Returns those rows."""
    parents, rows = _branch(rows, apart=True)
    if not rows:
        return rows
    rollouts = [rollout for (rollout,) in rows]
    count = min(engine.burst, decoding.max_tokens - max(len(rollout.tokens) for rollout in rollouts))
    uniforms = np.stack([rollout.uniforms.take(count) for rollout in rollouts], 1)
    decoder.reserve(parents, count)
    burst = run_burst(engine, decoder, [rollout.tokens[-1] for rollout in rollouts], uniforms, decoding.temperature)
    for step in zip(burst.tokens, burst.logprobs, _on_host(burst.hidden, decoding), strict=True):
        for rollout, token, logprob, state in zip(rollouts, *step, strict=True):
            if not rollout.stop_reason:
                rollout.add(token, logprob, state, decoding, should_stop)
    return rows


def _on_host(hidden: Tensor, decoding: Decoding) -> np.ndarray:
    """Without their coordinates, if no feature needs them."""
    return (hidden if decoding.state_positions else hidden[..., :0]).float().cpu().numpy()


def _branch(rows: list[Row], apart: bool = False) -> tuple[np.ndarray, list[Row]]:
    """Split each row by its rollouts' last token, or wholly `apart`, and drop the finished.

    Returns each new row's parent, and the rows.
    """
    children: dict[tuple[int, int], Row] = {}
    for parent, row in enumerate(rows):
        for number, rollout in enumerate(row):
            if not rollout.stop_reason:
                children.setdefault((parent, number if apart else rollout.tokens[-1]), []).append(rollout)
    # A row that keeps its parent's place needs no copy of its cache.
    staying = {parent: (parent, branch) for parent, branch in children if parent < len(children)}
    moving = (key for key in children if staying.get(key[0]) != key)
    order = [staying.get(place) or next(moving) for place in range(len(children))]
    return np.array([parent for parent, _ in order], np.int64), [children[key] for key in order]
