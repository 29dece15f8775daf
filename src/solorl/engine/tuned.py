"""The tuned path: transformers' own model, run over token trees with our attention and projections."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solorl.engine.base import BURST, GRAPH_BURST, Decoder, Engine, Forward, can_pack, replaced_forwards
from solorl.engine.head import Head
from solorl.engine.kernels.attention import IMPLEMENTATION, Attend
from solorl.engine.kernels.cache import CacheShape, DecodeCache
from solorl.engine.kernels.native.rowwise import rounds_rows_alike
from solorl.engine.kernels.sets import Kernels
from solorl.engine.options import EngineOptions
from solorl.engine.projections import Pass, Projection, fused_projections
from solorl.engine.tape import ROOT, ActivationPool, Tape
from solorl.engine.tree import TokenTree, common_length, count_nodes, partition
from solorl.records import Tokens

ARCHITECTURES = frozenset(
    {"gemma", "gemma2", "gemma3_text", "gpt2", "llama", "mistral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3"}
)
"""Model types in which attention alone mixes tokens. The tests hold each of them to plain transformers."""
_SEQUENCES_KEPT = 5
"""Unless told how much memory it may take, a tape keeps the tokens of this many sequences: less than autograd would
keep of two."""
_OUTPUTS_ONLY_COST = 1 / 3
"""Past that allowance a token keeps only its layers' outputs. With its backward pass, it then costs this share."""
_TAPED_PASS = 3
"""So an update's pass that may have a tape takes this many token budgets."""


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class TunedEngine(Engine):
    path = "tuned"

    def __init__(self, model: Any, settings: EngineOptions, kernels: Kernels) -> None:
        super().__init__(model, settings, kernels)
        config, head = model.config, model.get_output_embeddings()
        cap = getattr(config, "final_logit_softcapping", None)
        self.current = Pass()
        for layer in self.layers if can_pack(self.layers, model, kernels) else ():
            self.projections += fused_projections(layer, self.current, kernels)
        transform = None
        if kernels.native and self.projections and head.weight.requires_grad:
            # Torch's product would round a token's logits by the batch that it is in.
            self.projections.append(Projection([head], Pass(), kernels, final=True))
            transform = head
        self.head = Head(head, (lambda hidden: torch.tanh(head(hidden) / cap) * cap) if cap else transform, kernels)
        self._stand_ins = [pair for layer in self.layers for pair in kernels.stand_ins(layer)]
        self._before = {layer: before for before, layer in pairwise(self.layers)}
        self._activations = ActivationPool(self._tape_widths())
        # Such rotary scaling depends on the furthest position in a pass, which the host must be asked for.
        self.rescales = rescales = any(
            kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")
        )
        alike = kernels.native and not rescales and all(map(rounds_rows_alike, self.layers))
        self.batch_invariant = alike and bool(self.projections)
        """Whether a token's activations have the same bits however they are come by, so that a tape is a mere cache."""
        if self.device.type == "cuda":
            self.graphs = settings.cuda_graphs and not rescales
            self.burst = GRAPH_BURST if self.graphs else BURST
        groups = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        self.cache_bytes = 2 * len(self.layers) * groups * head_size(config) * model.dtype.itemsize

    def _tape_widths(self) -> dict[Hashable, int]:
        widths: dict[Hashable, int] = {each: sum(each.widths) for each in self.projections if not each.final}
        return widths | dict.fromkeys(self.layers, self.model.config.hidden_size)

    def new_tape(self, prompts: Sequence[Tokens], max_tokens: int, grows: bool = False) -> Tape | None:
        """Keeps layers' outputs for every token, and the far wider projections' for as many as memory allows."""
        if not self.batch_invariant or not self.settings.reuse_activations or not prompts:
            return None
        nodes, sampled = count_nodes(prompts), len(prompts) * max_tokens
        expected = nodes + sampled // 2
        # The other half is for the backward pass.
        longest = int(
            self.budget.memory
            * self.budget.taped
            / 2
            / (4 * sum(self._activations.widths[layer] for layer in self.layers))
        )
        if expected > longest:
            return None
        length = sum(map(len, prompts)) // len(prompts) + max_tokens
        return self._tape(longest if grows else min(longest, nodes + sampled), expected, length)

    def _tape(self, capacity: int, expected: int, length: int) -> Tape:
        allowed = self._allowance(length)
        detailed = max(0, allowed - int(_OUTPUTS_ONLY_COST * max(0, expected - allowed)))
        # Computing only the missing rows again would round differently, unless no row depends on the others.
        if self.settings.gradient_checkpointing or (detailed < capacity and not self.batch_invariant):
            detailed = 0
        rows = dict.fromkeys(self._activations.widths, min(detailed, capacity)) | dict.fromkeys(self.layers, capacity)
        return self._activations.tape(capacity, rows)

    def _allowance(self, length: int) -> int:
        """The memory for activations, in tokens that keep them all, given the length of a sequence."""
        fitting = int(self.budget.memory * self.budget.taped / (4 * sum(self._activations.widths.values())))
        if self.settings.memory_gb:
            return fitting
        return min(fitting, max(self.budget.tokens, int(_SEQUENCES_KEPT * length)))

    @contextmanager
    def _patched(self, tape: Tape | None, rows: Tensor | None = None) -> Iterator[None]:
        """Outside this block the model is untouched, and so remains the plain twin of this path."""
        forwards = self._stand_ins + self.packed_forwards()
        if tape or (self.settings.gradient_checkpointing and torch.is_grad_enabled()):
            forwards += [(layer, partial(self._layer, layer, layer.forward)) for layer in self.layers]
        plain, self.model.config._attn_implementation = self.model.config._attn_implementation, IMPLEMENTATION
        self.current.tape, self.current.rows = tape, rows
        try:
            with replaced_forwards(forwards):
                yield
        finally:
            self.current.tape = self.current.rows = None
            self.model.config._attn_implementation = plain

    def _layer(self, layer: Any, forward: Callable, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        tape, rows = self.current.tape, self.current.rows
        if tape and rows is None:
            output = forward(hidden, *args, **kwargs)
            tape.record(layer, output[0])
            return output
        known, recall = None, hidden.detach
        if tape and rows is not None:
            known = tape.outputs(layer, rows)
            if layer in self._before:
                recall = partial(tape.outputs, self._before[layer], rows)
        anchor = torch.empty(0, requires_grad=any(weight.requires_grad for weight in layer.parameters()))
        return _Deferred.apply(lambda inputs: forward(inputs, *args, **kwargs), known, recall, hidden, anchor)

    def run(self, tokens: Any, positions: Any, attend: Attend) -> Tensor:
        """Final hidden states [tokens, width] of a flat list of tokens, among which `attend` says who sees whom."""
        # Given ids, GPT-2 would bring them to the host to look for padding.
        embedded = self.model.get_input_embeddings()(self.tensor(tokens)[None])
        hidden = self._hidden_states(embedded, self.tensor(positions)[None], attend)
        if self.current.tape and self.current.rows is None:
            self.current.tape.written += len(hidden)
        return hidden

    def _hidden_states(self, embedded: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        inputs = {"inputs_embeds": embedded, "position_ids": positions}
        return self.model.base_model(**inputs, use_cache=False, attend=attend).last_hidden_state[0]

    def forwards(self, sequences: Sequence[Tokens], tape: Tape | None) -> Iterator[Forward]:
        """The parts depend on the token budget alone, so neither a tape nor the memory changes a gradient's bits."""
        wide = self.batch_invariant and torch.is_grad_enabled()
        for part in partition(sequences, self.budget.tokens * (_TAPED_PASS if wide else 1)):
            tree = TokenTree([sequences[index] for index in part])
            rows = tape.locate(tree) if tape else None
            with self._recomputed(tree) if rows is None else self._patched(tape, rows):
                yield self._forward(part, tree)

    def _recomputed(self, tree: TokenTree) -> AbstractContextManager[None]:
        """Set up a pass that has no tape from sampling. One made now takes far less memory than autograd's graph."""
        if not torch.is_grad_enabled() or not self.projections:
            return self._patched(None)
        tape = self._tape(len(tree), len(tree), int(tree.positions.max()) + 1)
        with self._patched(tape), torch.no_grad():
            self._forward([], tree)
        return self._patched(tape, torch.arange(len(tree)))

    def _forward(self, indices: list[int], tree: TokenTree) -> Forward:
        return Forward(indices, self.run(tree.tokens, tree.positions, self.kernels.attention(tree)), tree.paths)

    @contextmanager
    def decoder(
        self,
        prompts: list[Tokens],
        rollouts: int,
        max_tokens: int,
        tape: Tape | None,
        kind: Any = None,
        share: float = 1,
    ) -> Iterator[Decoder]:
        """`kind` makes a subclass of `TreeDecoder`, which takes that `share` of the memory."""
        shared = min(common_length(prompts[0], prompts[-1]), min(map(len, prompts)) - 1)
        rest = max(map(len, prompts)) - shared
        row_bytes = (rest + max_tokens) * self.cache_bytes
        capacity = max(1, min(rollouts, self.budget.rows, int(share * self.budget.memory / row_bytes)))
        with self._patched(tape), torch.inference_mode():
            yield (kind or TreeDecoder)(self, CacheShape(capacity, shared, rest, max_tokens, self.device), tape)


class TreeDecoder:
    continuous = True

    def __init__(self, engine: TunedEngine, room: CacheShape, tape: Tape | None) -> None:
        self.engine, self.room, self.tape, self.capacity = engine, room, tape, room.rows
        self.cache = engine.kernels.cache(room)
        self._shared_hidden: list[Tensor] = []
        self._shared_rows: list[int] = []
        self._tape_rows: list[int] = []

    def admit(self, prompts: list[Tokens]) -> tuple[Tensor, Sequence[np.ndarray]]:
        tree, shared, size = TokenTree(prompts), self.room.shared, self.engine.budget.prefill
        # The shared prefix is the tree's first nodes. After the first admission, it is known.
        known = shared if self._shared_hidden else 0
        if self.tape:
            rows = list(self._shared_rows)
            for parent, token in zip(tree.parents[known:].tolist(), tree.tokens[known:].tolist(), strict=True):
                rows.append(self.tape.note(rows[parent] if parent >= 0 else ROOT, token))
            self._shared_rows = rows[:shared]
            self._tape_rows += [rows[path[-1]] for path in tree.paths]
        parts = list(self._shared_hidden)
        pieces = [slice(start, min(start + size, len(tree))) for start in range(known, len(tree), size)]
        for attend, piece in zip(self.cache.prefill(tree, pieces), pieces, strict=True):
            parts.append(self.engine.run(tree.tokens[piece], tree.positions[piece], attend))
        hidden = torch.cat(parts)
        self._shared_hidden = [hidden[:shared].clone()]
        return hidden, tree.paths

    def advance(self, parents: np.ndarray, tokens: list[int]) -> Tensor | None:
        self.cache.branch(parents)
        if self.tape:
            pairs = zip(parents, tokens, strict=True)
            self._tape_rows = [self.tape.note(self._tape_rows[parent], token) for parent, token in pairs]
        return self.engine.run(tokens, self.cache.extend(), self.cache) if tokens else None

    def reserve(self, parents: np.ndarray, count: int) -> None:
        assert isinstance(self.cache, DecodeCache)
        self.cache.branch(parents)
        self.cache.reserve(count)

    def step(self, tokens: Tensor) -> Tensor:
        assert isinstance(self.cache, DecodeCache)
        return self.engine.run(tokens, self.cache.step(), self.cache)


class _Deferred(torch.autograd.Function):
    """A layer whose graph is built only when the backward pass reaches it, so one layer's graph exists at a time.

    `known` is its output, if a tape has it. The graph is then cheap too, since the projections play their outputs.
    `recall` gives `hidden` again, which so need not be held beside its copy on the tape.
    `anchor` requires a gradient if the layer trains, so that the backward pass comes here and ends at the lowest such.
    """

    @staticmethod
    def forward(
        ctx: Any, layer: Callable, known: Tensor | None, recall: Callable[[], Tensor], hidden: Tensor, anchor: Tensor
    ) -> Tensor:
        ctx.layer, ctx.recall = layer, recall
        return layer(hidden) if known is None else known

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        hidden = ctx.recall().requires_grad_(ctx.needs_input_grad[3])
        with torch.enable_grad():
            output = ctx.layer(hidden)
        del ctx.recall, ctx.layer  # or the tape's memory could not be lent again
        output.backward(gradient)
        return None, None, None, hidden.grad, None
