"""The keys of a [backend] table for a learner that holds the model itself."""

from pydantic import Field

from solorl.engine.options import EngineOptions


class LocalOptions(EngineOptions):
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`cpu`, `cuda` or `cuda:N`. `auto` is CUDA where there is one."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in main memory between updates."""
