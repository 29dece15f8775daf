"""Mamba-2's recurrence: state <- exp(log_decay) * state + outer(input, write), and output = state . read.

inputs: [rows, tokens, heads, head_dim]; log_decays: [rows, tokens, heads]; writes (B) and reads (C): [rows, tokens,
state_size]; state: [rows, heads, head_dim, state_size]. Both forms return outputs like `inputs`, and the last state.
"""

import torch
from torch import Tensor


def recurrent_step(
    inputs: Tensor, log_decays: Tensor, writes: Tensor, reads: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """For a single token."""
    state = (state * log_decays[:, 0, :, None, None].exp()).addcmul_(inputs[:, 0, :, :, None], writes[:, :, None])
    return (state.flatten(1, 2) @ reads.mT).view(inputs.shape), state


def chunked_scan(
    inputs: Tensor, log_decays: Tensor, writes: Tensor, reads: Tensor, state: Tensor, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """Matrix products within each chunk, and the recurrence only between chunks."""
    outputs = []
    chunks = zip(*(values.split(chunk_size, 1) for values in (inputs, log_decays, writes, reads)), strict=True)
    for chunk, log_decay, write, read in chunks:
        chunk, log_decay = chunk.transpose(1, 2), log_decay.transpose(1, 2)
        between, since_start = _decays_between(log_decay), log_decay.cumsum(-1).exp()[..., None]
        within = (between * (read @ write.mT).tril()[:, None]) @ chunk
        outputs.append((within + since_start * (read[:, None] @ state.mT)).transpose(1, 2))
        state = since_start[:, :, -1:] * state + (chunk * between[:, :, -1, :, None]).mT @ write[:, None]
    return torch.cat(outputs, 1), state


def _decays_between(log_decays: Tensor) -> Tensor:
    """[..., tokens] -> [..., tokens, tokens]: at (t, s), how much of token s is left at t; 1 above the diagonal.

    Each entry is its own sum. A difference of two long running sums would lose the digits that count.
    """
    return log_decays[..., None].expand(*log_decays.shape, log_decays.shape[-1]).tril(-1).cumsum(-2).exp()
