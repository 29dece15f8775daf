"""A rollout as vLLM's completion request, and its answer as a sample."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from solorl.errors import Diverged
from solorl.records import Decoding, Request, Sample, Tokens

# A field that is left out comes from the model's generation_config.json, and so do EOS ids unless they are ignored.
_FULL_SOFTMAX = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "ignore_eos": True,
}
_MOST_STOP_TEXTS = 4
"""vLLM refuses more. A reply that runs past one of the others is cut here."""


def body_of(adapter: str, request: Request, decoding: Decoding) -> dict[str, Any]:
    """One rollout a request, since `n` and lists of prompts share or shift seeds."""
    body = _FULL_SOFTMAX | {
        "model": adapter,
        "prompt": request.prompt_ids,
        "max_tokens": decoding.max_tokens,
        "temperature": decoding.temperature,
        "seed": request.seed,
        "logprobs": 0,
        "return_token_ids": True,
        "stop_token_ids": decoding.stop_ids,
    }
    if decoding.stop_texts:
        body |= {"stop": decoding.stop_texts[:_MOST_STOP_TEXTS], "skip_special_tokens": False}
        body |= {"spaces_between_special_tokens": False}
    return body


def sample_of(choice: dict[str, Any], stop_ids: Tokens, should_stop: Callable[[Sequence[int]], bool] | None) -> Sample:
    """Raises `LookupError`, `TypeError` or `ValueError` for an answer of another form."""
    ids, logprobs = zip(*zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True), strict=True)
    if not all(map(math.isfinite, logprobs)):
        raise Diverged("The vLLM server's log-probabilities are not finite. Start again with a lower optimizer.lr.")
    for end, token in enumerate(ids, 1):
        if token in stop_ids or (should_stop and should_stop(ids[:end])):
            return Sample(ids[:end], logprobs[:end], "stop")
    return Sample(ids, logprobs, "stop" if choice["finish_reason"] == "stop" else "length")
