"""The keys of the [backend] table for workers on Ray."""

import re
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from solorl.backends.local.options import LocalOptions
from solorl.backends.settings import BackendSettings


class RayOptions(LocalOptions, BackendSettings):
    type: Any = "ray"
    """`local`, `ray` or `tinker`."""
    workers: int = Field(2, ge=1)
    """Processes that each take a share of every step."""
    shard: bool = False
    """Each worker holds a part of the model and of its optimizer (FSDP2), and not the whole."""
    cpus_per_worker: float = Field(1.0, ge=0.01)
    """The cores that Ray reserves for a worker, which runs as many threads."""
    gpus_per_worker: float | None = Field(None, ge=0)
    """0 or 1, or a fraction for runs of one worker that share a GPU. By default 1 if the cluster has CUDA GPUs."""
    address: str | None = None
    """The `host:port` of a running cluster's head, or `auto`. Without it, solorl starts a Ray on this machine."""

    @field_validator("address")
    @classmethod
    def _names_a_head(cls, address: str | None) -> str | None:
        if address in (None, "auto"):
            return address
        found = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", address or "")
        if not found or not 0 < int(found[1]) < 65536:
            raise ValueError(
                "give 'auto', or the host:port that `ray start --head` printed. "
                "Ray Client (ray://) and the dashboard (http://) do not work: run solorl on a node of the cluster"
            )
        return address

    @model_validator(mode="after")
    def _one_device_each(self) -> Self:
        gpus = self.gpus_per_worker
        if ":" in self.device:
            raise ValueError('Ray gives each worker its GPU. Set device = "cuda", and choose with CUDA_VISIBLE_DEVICES')
        if gpus is not None and gpus > 1:
            raise ValueError(
                "a worker has one GPU. Set gpus_per_worker = 1 and raise workers, with shard = true for room"
            )
        if gpus and gpus < 1 and self.workers > 1:
            raise ValueError("NCCL needs a GPU for each worker of a run. Set gpus_per_worker = 1, or workers = 1")
        if gpus is not None and self.device == ("cpu" if gpus else "cuda"):
            raise ValueError(f'device = "{self.device}" contradicts gpus_per_worker = {gpus:g}. Remove one of them')
        if self.cpus_per_worker > 1 and self.cpus_per_worker % 1:
            raise ValueError("Ray reserves whole cores, or a fraction of one. Round cpus_per_worker")
        if self.shard and self.cuda_graphs:
            raise ValueError("a sharded model's steps cannot be replayed as CUDA graphs. Remove cuda_graphs")
        return self

    @property
    def sharded(self) -> bool:
        """One worker's part is the whole, which the local learner runs faster."""
        return self.shard and self.workers > 1
