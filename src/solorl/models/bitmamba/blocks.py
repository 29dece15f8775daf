"""The two residual blocks. Each takes the state that it left at the last token, and returns its new one.

hidden: [rows, tokens, width]. mask: [rows, earlier tokens + tokens], false at padding.
"""

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .bitlinear import BitLinear
from .configuration_bitmamba import BitMambaConfig
from .precision import RMSNorm, widened
from .scan import chunked_scan, recurrent_step

State = tuple[Tensor, Tensor]


class MambaBlock(GradientCheckpointingLayer):
    """Its state is the convolution's last inputs and the scan's state, whatever the length of the sequence."""

    def __init__(self, config: BitMambaConfig) -> None:
        super().__init__()
        inner, heads = config.inner_size, config.inner_size // config.head_dim
        channels = inner + 2 * config.state_size
        self.chunk_size = config.chunk_size
        self.projected_sizes = [inner, channels, heads]
        self.convolved_sizes = [inner, config.state_size, config.state_size]
        self.norm = RMSNorm(config.hidden_size)
        self.in_proj = BitLinear(config.hidden_size, sum(self.projected_sizes))
        self.conv1d = nn.Conv1d(channels, channels, config.conv_kernel, groups=channels)
        self.A_log, self.D, self.dt_bias = (nn.Parameter(torch.empty(heads)) for _ in range(3))
        self.out_norm = RMSNorm(inner)
        self.out_proj = BitLinear(inner, config.hidden_size)

    def forward(self, hidden: Tensor, mask: Tensor | None, state: State | None) -> tuple[Tensor, State]:
        rows, tokens, _ = hidden.shape
        gate, mixed, steps = widened(self.in_proj(self.norm(hidden))).split(self.projected_sizes, -1)
        steps = nn.functional.softplus(steps + self.dt_bias)
        if mask is not None:
            # Padding must look like the zeros before a sequence, and a step of 0 leaves the state as it is.
            mixed, steps = mixed * mask[:, -tokens:, None], steps * mask[:, -tokens:, None]
        recent, memory = state or self._empty_state(mixed)
        window = torch.cat([recent, mixed], 1)
        inputs, writes, reads = nn.functional.silu(self._convolve(window, tokens)).split(self.convolved_sizes, -1)
        inputs = inputs.reshape(rows, tokens, len(self.D), -1)
        terms = inputs * steps[..., None], -steps * widened(self.A_log).exp(), writes, reads, memory
        outputs, memory = recurrent_step(*terms) if tokens == 1 else chunked_scan(*terms, self.chunk_size)
        gated = (outputs + inputs * self.D[:, None]).flatten(2) * nn.functional.silu(gate)
        return hidden + self.out_proj(self.out_norm(gated)), (window[:, tokens:].clone(), memory)

    def _convolve(self, window: Tensor, tokens: int) -> Tensor:
        """A sum of shifted copies, so that one token and many get the same arithmetic."""
        taps = self.conv1d.weight[:, 0].T.contiguous()
        assert self.conv1d.bias is not None
        return sum((window[:, shift : shift + tokens] * tap for shift, tap in enumerate(taps)), self.conv1d.bias)

    def _empty_state(self, mixed: Tensor) -> State:
        (rows, _, channels), (inner, state_size, _), heads = mixed.shape, self.convolved_sizes, len(self.D)
        recent = mixed.new_zeros(rows, self.conv1d.kernel_size[0] - 1, channels)
        return recent, mixed.new_zeros(rows, heads, inner // heads, state_size)


class AttentionBlock(GradientCheckpointingLayer):
    """Causal grouped-query attention with no positions. Its state is the keys and values so far."""

    def __init__(self, config: BitMambaConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.head_dim = width // config.num_attention_heads
        self.norm = RMSNorm(width)
        self.q_proj = BitLinear(width, width)
        self.k_proj = BitLinear(width, config.num_key_value_heads * self.head_dim)
        self.v_proj = BitLinear(width, config.num_key_value_heads * self.head_dim)
        self.o_proj = BitLinear(width, width)

    def forward(self, hidden: Tensor, mask: Tensor | None, state: State | None) -> tuple[Tensor, State]:
        normed = self.norm(hidden)
        queries, keys, values = (
            widened(project(normed)).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if state:
            keys, values = torch.cat([state[0], keys], 2), torch.cat([state[1], values], 2)
        places = torch.arange(keys.shape[2], device=hidden.device)
        own = places[-hidden.shape[1] :, None]
        visible = places <= own
        if mask is not None:
            visible = visible & mask[:, None, None] | (places == own)  # padding sees itself, or its softmax is empty
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        return hidden + self.o_proj(attended.transpose(1, 2).flatten(2).to(hidden.dtype)), (keys, values)
