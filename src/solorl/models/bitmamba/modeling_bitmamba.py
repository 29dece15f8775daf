"""BitMamba as a transformers causal language model. Its tensors have the names that `.pt` checkpoints use."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, initialization
from transformers.utils import ModelOutput

from .bitlinear import BitLinear
from .blocks import AttentionBlock, MambaBlock, State
from .configuration_bitmamba import BitMambaConfig
from .precision import RMSNorm


@dataclass
class BitMambaCache:
    """Each block's state after `length` tokens. It holds only while the weights stay as they are."""

    states: list[State]
    length: int
    is_compileable = False

    def get_seq_length(self) -> int:
        return self.length

    def reorder_cache(self, rows: Tensor) -> None:
        for layer, (first, second) in enumerate(self.states):
            self.states[layer] = first.index_select(0, rows), second.index_select(0, rows)


@dataclass
class BitMambaOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: BitMambaCache | None = None


class BitMambaForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = BitMambaConfig
    supports_gradient_checkpointing = True
    quantized = True
    _input_embed_layer = "tok_embeddings"
    _is_stateful = True

    def __init__(self, config: BitMambaConfig) -> None:
        super().__init__(config)
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            AttentionBlock(config) if layer in config.attention_layers else MambaBlock(config)
            for layer in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(config.hidden_size)
        self.output = BitLinear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: BitMambaCache | None = None,
        use_cache: bool | None = False,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> BitMambaOutput:
        """input_ids: [rows, tokens]. attention_mask: [rows, cached tokens + tokens]. A `cache` is advanced in place."""
        if cache is None:
            # A new sequence: the weights may have changed since the last.
            self._keep_ternary_weights(bool(use_cache) and not torch.is_grad_enabled())
            cache = BitMambaCache([], 0) if use_cache else None
        mask = None if attention_mask is None else attention_mask.bool()
        hidden = self.tok_embeddings(input_ids)
        for layer, block in enumerate(self.layers):
            hidden, state = block(hidden, mask, cache.states[layer] if cache and cache.length else None)
            if cache:
                cache.states[layer : layer + 1] = [state]
        if cache:
            cache.length += input_ids.shape[1]
        logits, loss = self.output(self.norm(hidden)), None
        if labels is not None:
            loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return BitMambaOutput(loss=loss, logits=logits, cache=cache)

    def _keep_ternary_weights(self, keep: bool) -> None:
        for module in self.modules():
            if isinstance(module, BitLinear):
                module.kept = module.ternary() if keep else None

    def get_output_embeddings(self) -> BitLinear:
        return self.output

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, cache: BitMambaCache | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        new_ids = input_ids[:, cache.length :] if cache else input_ids
        return dict(input_ids=new_ids, attention_mask=attention_mask, cache=cache, use_cache=kwargs.get("use_cache"))

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, BitLinear):
            initialization.normal_(module.weight, std=module.in_features**-0.5)
        elif isinstance(module, nn.Embedding):
            initialization.normal_(module.weight)
        elif isinstance(module, RMSNorm):
            initialization.ones_(module.weight)
        elif isinstance(module, nn.Conv1d):
            bound = module.kernel_size[0] ** -0.5
            for weight in module.parameters():
                initialization.uniform_(weight, -bound, bound)
        elif isinstance(module, MambaBlock):
            heads = len(module.D)
            steps = torch.empty(heads).uniform_(math.log(0.001), math.log(0.1)).exp()
            initialization.copy_(module.A_log, torch.arange(1.0, heads + 1).log())
            initialization.ones_(module.D)
            initialization.copy_(module.dt_bias, steps.expm1().log())


BitMambaForCausalLM.register_for_auto_class("AutoModelForCausalLM")
