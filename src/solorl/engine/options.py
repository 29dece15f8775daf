"""The keys of a [backend] table that the engine reads."""

from typing import Literal

from pydantic import Field

from solorl.settings import Settings


class EngineOptions(Settings):
    path: Literal["auto", "batched"] = "auto"
    """`batched` keeps a model off the tuned path."""
    native_kernels: bool = True
    """On a CPU, compile solorl's kernels for this machine. Without a C compiler, torch's own are used."""
    memory_gb: float | None = Field(None, gt=0)
    """The most that cached keys and kept activations may each take; by default a third of the device's memory."""
    token_budget: int | None = Field(None, ge=1)
    """Tokens in one pass; by default 1,024 on a CPU and 8,192 on a GPU. It changes rounding, so it is journalled."""
    reuse_activations: bool = True
    """On native kernels, keep the sampling pass's activations, so that the update needs no forward pass."""
    cuda_graphs: bool = False
    """On a GPU, replay the tuned path's decoding steps as CUDA graphs. This has never been run."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
