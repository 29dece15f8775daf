"""The tuned path for models of Llama's shape, whose passes without a gradient never return to Python between layers."""

from collections.abc import Hashable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from solorl.engine.base import Forward, can_pack
from solorl.engine.kernels.attention import Attend
from solorl.engine.kernels.native.attention import Attended, Pooled, TreeAttention
from solorl.engine.kernels.native.products import PackedLinear
from solorl.engine.kernels.native.stack import Layer, Stack
from solorl.engine.kernels.sets import NATIVE, Kernels
from solorl.engine.options import EngineOptions
from solorl.engine.projections import Pass, Projection, fused_projections
from solorl.engine.tape import Tape
from solorl.engine.tree import TokenTree
from solorl.engine.tuned import TunedEngine, head_size

_ARCHITECTURES = frozenset({"llama", "mistral", "qwen2", "qwen3", "smollm3"})
_MEMBERS = [3, 1, 2, 1]
"""Of a layer's projections: into and out of attention, and into and out of the MLP."""


class FusedEngine(TunedEngine):
    """The backward pass is that of any tuned model, but that attention's outputs are on the tape too."""

    def __init__(self, model: Any, settings: EngineOptions, kernels: Kernels) -> None:
        super().__init__(model, settings, kernels)
        self._stack: Stack | None = None

    @staticmethod
    def suits(model: Any) -> bool:
        if model.config.model_type not in _ARCHITECTURES or model.config.hidden_act != "silu":
            return False
        layers = model.base_model.layers
        members = [len(each.members) for layer in layers for each in fused_projections(layer, Pass(), NATIVE)]
        return members == _MEMBERS * len(layers) and can_pack(layers, model, NATIVE)

    def _projections_of(self, index: int) -> list[Projection]:
        return self.projections[len(_MEMBERS) * index : len(_MEMBERS) * (index + 1)]

    def _tape_widths(self) -> dict[Hashable, int]:
        """In the order in which the stack records them."""
        heads, size = self.model.config.num_attention_heads, head_size(self.model.config)
        modules = super()._tape_widths()
        widths: dict[Hashable, int] = {}
        for index, layer in enumerate(self.layers):
            widths |= {module: modules[module] for module in (*self._projections_of(index)[:3], layer)}
            widths |= {("attended", index): heads * size, ("log totals", index): heads}
        return widths

    def weights_changed(self) -> None:
        super().weights_changed()
        self._stack = None

    def _new_stack(self) -> Stack:
        config, layers = self.model.config, []
        for index, layer in enumerate(self.layers):
            attention = layer.self_attn
            norms = [layer.input_layernorm, layer.post_attention_layernorm]
            norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
            linears = [cast(PackedLinear, each.linear) for each in self._projections_of(index)]
            window = (
                config.sliding_window if config.model_type == "mistral" else getattr(attention, "sliding_window", None)
            )
            gains = [None if norm is None else norm.weight for norm in norms]
            layers.append(Layer(linears, gains, window, bool(getattr(attention, "use_rope", True))))
        heads = config.num_attention_heads, config.num_key_value_heads, head_size(config)
        return Stack(layers, *heads, self.layers[0].self_attn.scaling, config.rms_norm_eps)

    def _hidden_states(self, embedded: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        if torch.is_grad_enabled() or self.current.rows is not None:
            return super()._hidden_states(embedded, positions, attend)
        base, tape = self.model.base_model, self.current.tape
        self._stack = self._stack or self._new_stack()
        cos, sin = base.rotary_emb(embedded, positions)
        recording = (tape.places, tape.written) if tape else (None, 0)
        return base.norm(self._stack(embedded[0], cos[0], sin[0], cast(Pooled, attend), *recording))

    def _forward(self, indices: list[int], tree: TokenTree) -> Forward:
        tape, rows = self.current.tape, self.current.rows
        attend = TreeAttention(tree, partial(_attended, tape, rows) if tape and rows is not None else None)
        return Forward(indices, self.run(tree.tokens, tree.positions, attend), tree.paths)


def _attended(tape: Tape, rows: Tensor, layer: int) -> Attended | None:
    if not tape.kept(("attended", layer)):
        return None
    (out, missing), (log_totals, _) = (tape.take((name, layer), rows) for name in ("attended", "log totals"))
    return Attended(out, log_totals, missing.numpy())
