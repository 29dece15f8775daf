"""The shape of a BitMamba model."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedConfig


class BitMambaConfig(PreTrainedConfig):
    """`attention_layers` lists the blocks that attention replaces; `True` spreads 8% of them evenly."""

    model_type = "bitmamba"

    def __init__(
        self,
        vocab_size: int = 64_000,
        hidden_size: int = 1024,
        num_hidden_layers: int = 40,
        state_size: int = 128,
        expand: float = 2,
        head_dim: int = 64,
        conv_kernel: int = 4,
        chunk_size: int = 256,
        attention_layers: Sequence[int] | bool = (),
        num_attention_heads: int | None = None,
        num_key_value_heads: int = 4,
        **kwargs: Any,
    ) -> None:
        if attention_layers is True:
            stride = num_hidden_layers // max(1, int(0.08 * num_hidden_layers))
            attention_layers = range(stride // 2, num_hidden_layers, stride)
        self.vocab_size, self.hidden_size, self.num_hidden_layers = vocab_size, hidden_size, num_hidden_layers
        self.state_size, self.expand, self.head_dim = state_size, expand, head_dim
        self.conv_kernel, self.chunk_size = conv_kernel, chunk_size
        self.attention_layers = list(attention_layers or ())
        self.num_attention_heads = num_attention_heads or max(1, hidden_size // 64)
        self.num_key_value_heads = num_key_value_heads
        if self.inner_size % head_dim:
            raise ValueError(f"head_dim = {head_dim} does not divide the inner width, {self.inner_size}.")
        heads = self.num_attention_heads
        if self.attention_layers and (hidden_size % heads or heads % num_key_value_heads):
            raise ValueError(
                f"{heads} attention heads must divide hidden_size = {hidden_size}, "
                f"and be a multiple of num_key_value_heads = {num_key_value_heads}."
            )
        super().__init__(**kwargs)

    @property
    def inner_size(self) -> int:
        return round(self.expand * self.hidden_size)


BitMambaConfig.register_for_auto_class()
