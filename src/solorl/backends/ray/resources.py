"""What a run's workers need, against what a cluster's nodes have."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata

from solorl.backends.ray.options import RayOptions
from solorl.errors import InputError

Nodes = Sequence[Mapping[str, float]]
"""Each living node's resources, by Ray's names."""


@dataclass(frozen=True)
class Demand:
    workers: int
    cpus: float
    gpus: float

    @classmethod
    def of(cls, settings: RayOptions, nodes: Nodes) -> "Demand":
        gpus = settings.gpus_per_worker
        if gpus is None:
            gpus = settings.device == "cuda" or (settings.device == "auto" and any(map(_gpus, nodes)))
        return cls(settings.workers, settings.cpus_per_worker, float(gpus))

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus} if self.gpus else {"CPU": self.cpus}

    def room(self, nodes: Nodes) -> int:
        """How many such workers fit. None can span two nodes, and a fraction cannot span two devices."""

        def within(amount: float, need: float) -> int:
            return int(amount) * int(1 / need + 1e-9) if need < 1 else int(amount // need)

        usable = [{**node, "GPU": _gpus(node)} for node in nodes]
        return sum(min(within(node.get(name, 0), need) for name, need in self.bundle.items()) for node in usable)

    def require(self, nodes: Nodes) -> None:
        if (room := self.room(nodes)) < self.workers:
            total = {"CPU": sum(node.get("CPU", 0) for node in nodes), "GPU": sum(map(_gpus, nodes))}
            advice = f"Set backend.workers = {room}, lower" if room else "Lower"
            keys = "backend.cpus_per_worker" + " or backend.gpus_per_worker" * bool(self.gpus)
            if self.gpus and not total["GPU"]:
                advice, keys = "None has a GPU for CUDA. Remove", "backend.device and backend.gpus_per_worker"
            raise InputError(
                f"backend: the run asks for {self}, but Ray has {in_words(total)} on {_count(len(nodes), 'node')}, "
                f"which is room for {room}. {advice} {keys}, or give the backend.address of a larger cluster."
            )

    def __str__(self) -> str:
        return f"{_count(self.workers, 'worker')} with {in_words(self.bundle)} each"


def _gpus(node: Mapping[str, float]) -> float:
    """Those that torch can use as `cuda`. Ray lists other makers' under the same name."""
    kinds = [name.removeprefix("accelerator_type:") for name in node if name.startswith("accelerator_type:")]
    if any(re.match(r"Apple|Intel|M\d(-|$)", kind) for kind in kinds):
        return 0
    if any(kind.startswith("AMD") for kind in kinds) and "rocm" not in metadata.version("torch"):
        return 0
    return node.get("GPU", 0)


def in_words(resources: Mapping[str, float]) -> str:
    return " and ".join(_count(resources.get(name, 0), name) for name in ("CPU", "GPU"))


def _count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'s' * (number != 1)}"
