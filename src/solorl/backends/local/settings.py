"""The [backend] table for a model in this process."""

from typing import Any, Literal

from pydantic import Field

from solorl import process
from solorl.backends.protocol import Learner
from solorl.backends.settings import BackendSettings, Blueprint


class LocalSettings(BackendSettings):
    type: Any = "local"
    """`local`, `ray` or `tinker`."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`cpu`, `cuda` or `cuda:N`. `auto` is CUDA where there is one."""
    path: Literal["auto", "batched"] = "auto"
    """`batched` keeps a model off the tuned path."""
    native_kernels: bool = True
    """On a CPU, compile solorl's kernels for this machine. Without a C compiler, torch's own are used."""
    memory_gb: float | None = Field(None, gt=0)
    """The most that cached keys and kept activations may each take; by default a third of the device's memory."""
    token_budget: int | None = Field(None, ge=1)
    """Tokens in one forward pass; by default 1,024 on a CPU and 8,192 on a GPU. Running out of memory halves it."""
    reuse_activations: bool = True
    """On a CPU, keep the sampling pass's activations, so that the update needs no forward pass."""
    cuda_graphs: bool = False
    """On a GPU, replay the tuned path's decoding steps as CUDA graphs. This has never been run."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in main memory between updates."""

    def open(self, blueprint: Blueprint) -> Learner:
        process.tune()
        from solorl.backends.local.learner import LocalLearner

        return LocalLearner(blueprint, self)
