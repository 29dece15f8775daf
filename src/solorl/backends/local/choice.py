"""Picks the fastest engine that is shown, on this very model, to agree with a plain forward pass."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from solorl.backends.local.batched import BatchedEngine
from solorl.backends.local.engine import Engine
from solorl.backends.local.generation import generate
from solorl.backends.local.kernels import NATIVE, TORCH
from solorl.backends.local.native import library
from solorl.backends.local.native.attention import SIZE_MULTIPLE
from solorl.backends.local.settings import LocalSettings
from solorl.backends.local.tuned import ARCHITECTURES, TunedEngine, head_size
from solorl.backends.protocol import Decoding, Request

logger = logging.getLogger(__name__)

_PROMPTS = [(3, 4, 5), (3, 6, 7, 5, 4, 6, 3)]
_REPLIES = [(6, 3, 7), (5, 4)]
_STRIDES = (131, 997)
"""Spread those ids over ordinary tokens. On control tokens, a trained model can magnify rounding a hundredfold."""


def choose_engine(model: Any, settings: LocalSettings) -> Engine:
    """model: a transformers model. For a PEFT model, pass `get_base_model()`."""
    tolerance = 2e-3 if model.dtype == torch.float32 else 0.3
    for name, build in _candidates(model, settings):
        try:
            engine = build()
            # A fault shows on any tokens, and bad luck in rounding does not.
            if (gap := _gap(engine, _STRIDES[0])) > tolerance:
                gap = _gap(engine, _STRIDES[1])
        # Whatever an unfamiliar model or a new transformers raises, a slower engine can still run it.
        except Exception as error:
            logger.warning("This model cannot take the %s (%s: %s).", name, type(error).__name__, error)
            continue
        if gap <= tolerance:
            return engine
        # Rounded activations magnify an adapter's float noise on every path alike, so a slower one would not help.
        if getattr(model, "quantized", False):
            logger.warning("This quantised model's log-probabilities depend on the batch, here by %.2g.", gap)
            return engine
        logger.warning("This model cannot take the %s: log-probabilities differ by %.2g.", name, gap)
    return BatchedEngine(model, settings, cached=False)


def _candidates(model: Any, settings: LocalSettings) -> Iterator[tuple[str, Callable[[], Engine]]]:
    """The fastest first."""
    suited = model.device.type == "cpu" and model.dtype == torch.float32
    native = settings.native_kernels and suited and library.available()
    causal = not getattr(model.config, "use_bidirectional_attention", False)
    if settings.path == "auto" and model.config.model_type in ARCHITECTURES and causal:
        if native and not head_size(model.config) % SIZE_MULTIPLE:
            yield "tuned path on native kernels", lambda: TunedEngine(model, settings, NATIVE)
        yield "tuned path", lambda: TunedEngine(model, settings, TORCH)
    if native:
        yield "cached path on native kernels", lambda: BatchedEngine(model, settings, True, NATIVE)
    yield "cached path", lambda: BatchedEngine(model, settings, True)


@torch.no_grad()
def _gap(engine: Engine, stride: int) -> float:
    """The largest difference in log-probability between decoding and the model's own unbatched forward pass."""
    size = engine.head.layer.weight.shape[0]
    prompts, replies = ([tuple(i * stride % size for i in row) for row in rows] for rows in (_PROMPTS, _REPLIES))
    samples = generate(engine, [Request(prompt, 0) for prompt in prompts], Decoding(3, 1.0, ()), forced=replies)
    gaps = []
    for prompt, reply, sample in zip(prompts, replies, samples, strict=True):
        logits = engine.model(input_ids=engine.tensor([prompt + reply[:-1]]), use_cache=False).logits[0]
        plain = logits[len(prompt) - 1 :].float().log_softmax(-1)[range(len(reply)), reply]
        gaps.append((plain - engine.tensor(sample.logprobs)).abs().max())
    return torch.stack(gaps).max().item()
