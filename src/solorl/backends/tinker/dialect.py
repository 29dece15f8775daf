"""What solorl's backend tells `solorl serve` beyond the Tinker API. No other server is sent any of it.

Rounding depends on which sequences share a batch. These hints fix the batches, whatever the network does to the
requests, so that the server does the local backend's arithmetic at the local backend's cost.
"""

import re

LORA_ALPHA = 32.0
"""The API has no field for it."""
LOSS_INPUTS = {
    "cross_entropy": ("weights",),
    "importance_sampling": ("logprobs", "advantages"),
    "ppo": ("logprobs", "advantages"),
    "cispo": ("logprobs", "advantages"),
}
"""The losses that a server computes, and what each needs for every target."""

ARCH_PREFIX = "solorl/"
"""`get_info` names our server's architecture `solorl/PATH/DTYPE`."""
TEMPERATURE = "temperature"
"""A key of `loss_fn_config`: score at this temperature, not at 1."""
SAMPLED_MAX_TOKENS = "sampled_max_tokens"
"""A key of `loss_fn_config`: solorl 0.1.0 sends it beside datums with no advantage, which are left out."""
PROMPT_LENGTH = "prompt_length"
"""A key of `loss_fn_inputs`, with one number: the prompt's own tokens need no log-probabilities."""

LARGEST_BATCH = 512
"""The requests that one sampler has in flight. Each holds a socket, and a process often has only 1,024."""
BATCH_PATH = re.compile(r"tinker://(?P<model>[^/]+)/batch/(?P<size>[1-9][0-9]{0,8})(?P<update>-update)?")


def batch_path(model_id: str, size: int, for_update: bool) -> str:
    """Names a sampler that takes `size` requests as one batch, from a model's weights until they next change."""
    return f"tinker://{model_id}/batch/{size}{'-update' if for_update else ''}"
