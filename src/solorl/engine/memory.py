"""The memory that a device has."""

import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

LIBRARIES = 5e8
"""Bytes that Python, torch and transformers take before any model."""
_GROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def trained_bytes(dtype: torch.dtype) -> int:
    """For each weight that trains: it, its gradient and two moments in float32, and the first two in its own type."""
    return 16 + (2 * dtype.itemsize if dtype.itemsize < 4 else 0)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    own = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(limit for limit in (psutil.virtual_memory().total, *own, *_group_limits()) if limit > 0)


def _group_limits() -> Iterator[int]:
    """A container, Slurm or systemd limits the process's control group or one above it, which psutil does not see."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.is_file() else ():
        _, controllers, path = line.split(":", 2)
        root, name = (_GROUPS / controllers, "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
        for group in (Path(path), *Path(path).parents):
            file = root / group.relative_to("/") / name
            if file.is_file() and (limit := file.read_text().strip()).isdigit():
                yield int(limit)


def free_memory(device: torch.device) -> float:
    """What other programs leave. This process's own memory counts as free, since it keeps what it has freed."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(total_memory(device), psutil.virtual_memory().available + psutil.Process().memory_info().rss)
