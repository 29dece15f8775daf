"""Settings of this process that make CPU training fast. A user's own environment variables win."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_ON_HEAP = 32 << 20


def before_torch() -> None:
    """Torch and the hub's client read these variables once, as they load."""
    # Idle OpenMP threads spin for milliseconds by default, which starves the working one beside a busy process.
    # With much less than this, they fall asleep between one small product and the next.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


@functools.cache
def tune() -> None:
    """For a process that will run a model."""
    before_torch()
    # By default glibc hands each large tensor back to the kernel, and pays a page fault per 4 KB of the next.
    _mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
    _mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


@contextmanager
def off_the_heap() -> Iterator[None]:
    """For loading weights: any that are freed later then go back to the system, and leave no holes in the heap."""
    _mallopt(_M_MMAP_THRESHOLD, 256 << 10)
    try:
        yield
    finally:
        _mallopt(_M_MMAP_THRESHOLD, _LARGEST_ON_HEAP)


def _mallopt(option: int, value: int) -> None:
    ours = sys.platform == "linux" and not any(name.startswith("MALLOC_") for name in os.environ)
    if ours and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(option, value)
