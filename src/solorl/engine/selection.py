"""Picks the fastest engine that is shown, on this very model, to agree with a plain forward and backward pass."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from solorl.engine.base import Engine, Scored, shards
from solorl.engine.batched import BatchedEngine
from solorl.engine.fused import FusedEngine
from solorl.engine.kernels.native import library
from solorl.engine.kernels.native.attention import SIZE_MULTIPLE
from solorl.engine.kernels.sets import GPU, NATIVE, NATIVE_BFLOAT16, TORCH
from solorl.engine.options import EngineOptions
from solorl.engine.scheduler import generate
from solorl.engine.tuned import ARCHITECTURES, TunedEngine, head_size
from solorl.records import Decoding, Request

logger = logging.getLogger(__name__)

_PROMPTS = [(3, 4, 5), (3, 6, 7, 5, 4, 6, 3)]
_REPLIES = [(6, 3, 7), (5, 4)]
_BURST_TOKENS = 7
_STRIDES = (131, 997)
"""Spread those ids over ordinary tokens. On control tokens, a trained model can magnify rounding a hundredfold."""


def choose_engine(model: Any, settings: EngineOptions, bfloat16: bool = False) -> Engine:
    """model: a transformers model. For a PEFT model, pass `get_base_model()`.

    `bfloat16` lets the native kernels multiply in that type, where the processor can.
    """
    for name, build in _candidates(model, settings, bfloat16):
        try:
            engine = build()
            tolerance = 2e-3 if model.dtype == torch.float32 and not engine.kernels.rounds else 0.3
            # A fault shows on any tokens, and bad luck in rounding does not.
            if not max(gaps := _gaps(engine, _STRIDES[0])) <= tolerance:
                gaps = _gaps(engine, _STRIDES[1])
        # Whatever an unfamiliar model or a new transformers raises, a slower engine can still run it.
        except Exception as error:
            logger.warning("This model cannot take the %s (%s: %s).", name, type(error).__name__, error)
            continue
        if all(gap <= tolerance for gap in gaps):
            return engine
        # Rounded activations magnify an adapter's float noise on every path alike, so a slower one would not help.
        if getattr(model, "quantized", False):
            logger.warning("This quantised model's log-probabilities depend on the batch, here by %.2g.", gaps[0])
            return engine
        what = "gradients" if gaps[0] <= tolerance else "log-probabilities"
        logger.warning("This model cannot take the %s: %s differ by %.2g.", name, what, gaps[gaps[0] <= tolerance])
    return BatchedEngine(model, settings, cached=False)


def _candidates(model: Any, settings: EngineOptions, bfloat16: bool) -> Iterator[tuple[str, Callable[[], Engine]]]:
    """The fastest first."""
    suited = model.device.type == "cpu" and model.dtype == torch.float32
    native = settings.native_kernels and suited and library.available()
    kernels = NATIVE_BFLOAT16 if native and bfloat16 and library.multiplies_bfloat16() else NATIVE
    plain = GPU if model.device.type == "cuda" and shards(model) == 1 else TORCH
    causal = not getattr(model.config, "use_bidirectional_attention", False)
    if settings.path == "auto" and model.config.model_type in ARCHITECTURES and causal:
        if native and not head_size(model.config) % SIZE_MULTIPLE:
            if FusedEngine.suits(model):
                yield "tuned path with fused layers", lambda: FusedEngine(model, settings, kernels)
            yield "tuned path on native kernels", lambda: TunedEngine(model, settings, kernels)
        if plain.gpu and settings.cuda_graphs:
            yield "tuned path with CUDA graphs", lambda: TunedEngine(model, settings, plain)
        yield "tuned path", lambda: TunedEngine(model, settings.model_copy(update={"cuda_graphs": False}), plain)
    if native:
        yield "cached path on native kernels", lambda: BatchedEngine(model, settings, True, kernels)
    yield "cached path", lambda: BatchedEngine(model, settings, True, plain)


def _gaps(engine: Engine, stride: int) -> tuple[float, float]:
    """Against the model's own unbatched passes: decoding's largest difference in log-probability, and the relative
    error of the gradient at the embeddings, which every layer's backward pass leads to.
    """
    size = engine.head.layer.weight.shape[0]
    prompts, replies = ([tuple(i * stride % size for i in row) for row in rows] for rows in (_PROMPTS, _REPLIES))
    tape = engine.new_tape(prompts, 3)
    requests = [Request(prompt, 0) for prompt in prompts]
    samples = generate(engine, requests, Decoding(3, 1.0, ()), tape=tape, forced=replies)
    if engine.burst:  # forced tokens are decoded one by one, so bursts need rollouts of their own
        samples += generate(engine, requests, Decoding(_BURST_TOKENS, 1.0, ()))
        prompts, replies = prompts * 2, [sample.sampled_ids for sample in samples]

    def plain(row: int) -> Tensor:
        prompt, reply = prompts[row], replies[row]
        logits = engine.model(input_ids=engine.tensor([prompt + reply[:-1]]), use_cache=False).logits[0]
        return logits[len(prompt) - 1 :].float().log_softmax(-1)[range(len(reply)), reply]

    with torch.no_grad():
        gap = torch.cat([plain(row) - engine.tensor(s.logprobs) for row, s in enumerate(samples)]).abs().max().item()
    if not engine.projections:  # the backward pass is autograd's own
        return gap, 0.0
    scored = [Scored(prompts[0] + replies[0][:-1], replies[0])]
    ours = _input_gradient(engine, lambda: engine.logprobs(scored, 1.0, lambda _, values: values.sum(), tape))
    exact = _input_gradient(engine, lambda: plain(0).sum().backward())
    return gap, (torch.dist(ours, exact) / exact.norm().clamp(min=1e-20)).item()


def _input_gradient(engine: Engine, backward: Callable[[], Any]) -> Tensor:
    leaves: list[Tensor] = []

    def cut(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
        leaves.append(embedded.detach().requires_grad_(torch.is_grad_enabled()))
        return leaves[-1].clone()

    try:
        with engine.model.get_input_embeddings().register_forward_hook(cut), torch.enable_grad():
            backward()
    finally:
        engine.model.zero_grad()
    return next(leaf.grad for leaf in leaves if leaf.grad is not None)
