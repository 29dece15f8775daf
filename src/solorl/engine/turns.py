"""Sampling turn after turn, such that a turn computes only its new tokens."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from solorl.engine.base import Engine
from solorl.engine.kept import MISSING, KeptKeys
from solorl.engine.kernels.cache import CacheShape
from solorl.engine.scheduler import Stopper, generate
from solorl.engine.tape import ROOT, Tape
from solorl.engine.tree import TokenTree, continued
from solorl.engine.tuned import TreeDecoder, TunedEngine
from solorl.records import Decoding, Request, Sample, Tokens

_KEPT_SHARE = 0.5
"""Of the memory for cached keys. The rest is for the rows that are decoded."""
_USUAL_TURNS = 4
"""It only decides how much of each token a tape keeps."""


def _earlier_turns(requests: Sequence[Request], decoding: Decoding) -> Sequence[Sequence[Request]]:
    """The last of `decoding.earlier`, from the first turn of these requests' episodes."""
    calls = [[request.prompt_ids for request in call] for call in (*decoding.earlier, requests)]
    first = len(decoding.earlier)
    while first and max(continued(calls[first - 1], [prompt[:-1] for prompt in calls[first]]), default=-1) >= 0:
        first -= 1
    return decoding.earlier[first:]


def _take_kept(engine: Engine, prompts: Sequence[Tokens]) -> KeptKeys | None:
    """If the prompts continue them. The engine is left with none, and so it stays if a call fails halfway."""
    kept, engine.kept = engine.kept, None
    return kept if kept and max(continued(kept.ended, prompts), default=-1) >= 0 else None


def sample(
    engine: Engine, requests: Sequence[Request], decoding: Decoding, should_stop: Stopper
) -> tuple[list[Sample], Tape | None]:
    """The tape is that of all turns so far. A call that continues no sequence of the last one starts from nothing."""
    prompts = [request.prompt_ids for request in requests]
    if not (decoding.goes_on and requests and isinstance(engine, TunedEngine) and not engine.rescales):
        engine.kept = None
        tape = engine.new_tape(prompts, decoding.max_tokens) if decoding.for_update else None
        return generate(engine, requests, decoding, tape=tape, should_stop=should_stop), tape
    kept = _take_kept(engine, prompts)
    if not kept and not engine.batch_invariant:
        # Keys that were computed in other batches would have other bits than those of a run that was not interrupted.
        for call in _earlier_turns(requests, decoding):
            sample(engine, call, replace(decoding, earlier=()), should_stop)
        kept = _take_kept(engine, prompts)
    if kept:
        decoding = replace(decoding, prompt_logprob=False)
    else:
        tape = engine.new_tape(prompts, _USUAL_TURNS * decoding.max_tokens, grows=True) if decoding.for_update else None
        kept = KeptKeys(int(_KEPT_SHARE * engine.budget.memory / engine.cache_bytes), tape)
    with torch.inference_mode():
        kept.begin(prompts, len(prompts) * decoding.max_tokens)
    opening = partial(engine.decoder, kind=partial(_KeepingDecoder, kept), share=1 - _KEPT_SHARE)
    samples = generate(engine, requests, decoding, tape=kept.tape, should_stop=should_stop, keeping=opening)
    kept.ended = [prompt + each.sampled_ids for prompt, each in zip(prompts, samples, strict=True)]
    engine.kept = kept
    return samples, kept.tape


class _KeepingDecoder(TreeDecoder):
    def __init__(self, kept: KeptKeys, engine: TunedEngine, room: CacheShape, tape: Tape | None) -> None:
        super().__init__(engine, room, tape)
        self.kept, self._shared = kept, 0

    def admit(self, prompts: list[Tokens]) -> tuple[Tensor, Sequence[np.ndarray]]:
        """Of prompts that go on from kept keys, it gives only the last token's hidden state."""
        admitted = self._resume(TokenTree(prompts)) if self.kept.earlier else super().admit(prompts)
        self.keep(list(enumerate(prompts, -len(prompts))))
        return admitted

    def _resume(self, tree: TokenTree) -> tuple[Tensor, Sequence[np.ndarray]]:
        entries, lasts = self.kept.locate(tree), np.array([path[-1] for path in tree.paths])
        entries[lasts] = MISSING
        first, self._shared = self._shared, self.room.shared
        known, new = (first + np.flatnonzero(which[first:]) for which in (entries >= 0, entries < 0))
        if self.tape:
            rows: list[int] = []
            computed = set(new.tolist())
            for node, (parent, token) in enumerate(zip(tree.parents.tolist(), tree.tokens.tolist(), strict=True)):
                row_of = self.tape.note if node in computed else self.tape.find
                rows.append(row_of(rows[parent] if parent >= 0 else ROOT, token))
            self._tape_rows += [rows[node] for node in lasts]
        pieces = np.split(new, range(self.engine.budget.prefill, len(new), self.engine.budget.prefill))
        attends = self.cache.resume(tree, first, known, self.kept.read(entries[known]), pieces)
        parts = [
            self.engine.run(tree.tokens[piece], tree.positions[piece], attend)
            for attend, piece in zip(attends, pieces, strict=True)
        ]
        return torch.cat(parts), list(new.searchsorted(lasts)[:, None])

    def keep(self, sequences: Sequence[tuple[int, Tokens]]) -> None:
        added = [(row, position) for row, sequence in sequences for position in self.kept.add(sequence)]
        if added:
            self.kept.fill(self.cache.read(*np.array(added).T))
