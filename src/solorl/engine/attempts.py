"""Trying an engine's work again: with less at once after running out of memory, or in any order of sums."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from solorl.engine.base import Engine
from solorl.errors import BackendError

logger = logging.getLogger(__name__)
T = TypeVar("T")


def within_means(
    engine: Engine, work: Callable[[], T], sampling: bool = False, release: Callable[[], None] = lambda: None
) -> T:
    """Losses are sums and seeds belong to rollouts, so a smaller budget changes nothing but rounding.

    `release` lets go of kept activations before another try.
    """
    while True:
        try:
            return work()
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                _shrink(engine, sampling)
            elif engine.ordered and "use_deterministic_algorithms" in str(error):
                engine.ordered = False
                logger.warning("%s. A resumed run may differ by rounding.", str(error).split(", but")[0])
            else:
                raise
        release()
        gc.collect()
        torch.cuda.empty_cache()


def _shrink(engine: Engine, sampling: bool) -> None:
    budget = engine.budget
    if (max(budget.prefill, budget.rows) if sampling else budget.tokens) == 1:
        raise BackendError(
            "Out of memory on a single sequence. Lower sampling.max_tokens, "
            "set backend.gradient_checkpointing = true, or use a smaller model."
        ) from None
    budget.halve(sampling)
    left = f"at most {budget.rows} rollouts at once" if sampling else f"{budget.tokens} tokens a pass"
    logger.warning("Out of memory; going on with %s.", left)
