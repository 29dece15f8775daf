"""Compiles the C files beside this one, once for each compiler and processor, and loads them."""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor

from solorl import durable

logger = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_FLAGS = ["-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-pthread", "-fPIC"]
_SIGNATURES = {
    "project": "ipippp",
    "multiply": "iipiippi",
    "pack": "ippi",
    "run_stack": "p",
    "attend": "ippppp",
    "attend_backward": "ippppppi",
    "normalize": "iiippdpp",
    "gate": "iiippiddppp",
    "rotate": "iiiipiiippip",
}
_TYPES = {"i": ctypes.c_int64, "p": ctypes.c_void_p, "d": ctypes.c_double}


@functools.cache
def available() -> bool:
    try:
        library()
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        said = getattr(error, "stderr", None) or str(error)
        logger.warning(
            "The CPU kernels could not be compiled (%s), so steps are slower. "
            "Install GCC or Clang, name one in CC, or set backend.native_kernels = false.",
            said.strip().partition("\n")[0][:200],
        )
        return False
    return True


@functools.cache
def library() -> ctypes.CDLL:
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    # The macros name the compiler's version and every instruction set, so machines can share a home folder.
    identity = [*compiler, _run([*compiler, "-dM", "-E", "-x", "c", os.devnull])]
    identity += [path.read_text() for path in sorted(_HERE.glob("*.[ch]"))]
    key = hashlib.sha256("\0".join(identity).encode()).hexdigest()[:24]
    try:
        folder = platformdirs.user_cache_path("solorl")
        loaded = ctypes.CDLL(str(_find(folder, key) or _compile(compiler, folder, key)))
    except (OSError, RuntimeError, subprocess.CalledProcessError):  # a home that is missing, full or read-only
        with tempfile.TemporaryDirectory() as temporary:
            loaded = ctypes.CDLL(str(_compile(compiler, Path(temporary), key)))
    for name, signature in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = [_TYPES[letter] for letter in signature], None
    return loaded


def _name(key: str, built: Path) -> str:
    """With a hash of the content, since loading a damaged file would crash the process."""
    return f"{key}-{hashlib.sha256(built.read_bytes()).hexdigest()[:16]}.so"


def _find(folder: Path, key: str) -> Path | None:
    return next((path.absolute() for path in folder.glob(f"{key}-*.so") if path.name == _name(key, path)), None)


def _compile(compiler: list[str], folder: Path, key: str) -> Path:
    durable.make_folder(folder)
    with tempfile.TemporaryDirectory(dir=folder) as workshop:
        built = Path(workshop).absolute() / "kernels.so"
        _run([*compiler, "-shared", *map(str, sorted(_HERE.glob("*.c"))), "-lm", "-o", str(built)])
        return built.replace(folder.absolute() / _name(key, built))


def _run(command: list[str]) -> str:
    """Out of reach of Ctrl-C, after which a run would finish its step on other kernels than it resumes with."""
    apart: dict[str, Any] = {"stdin": subprocess.DEVNULL, "start_new_session": True}
    return subprocess.run(command, capture_output=True, errors="replace", check=True, timeout=600, **apart).stdout


def lanes() -> int:
    """The floats in one of this processor's vectors."""
    return ctypes.c_int64.in_dll(library(), "lanes").value


def multiplies_bfloat16() -> bool:
    """Whether this processor has instructions for it, and the compiler knows them."""
    return bool(ctypes.c_int64.in_dll(library(), "has_pairs").value)


def address(tensor: Tensor) -> int:
    """Any other type would be read out of bounds. The caller keeps the tensor alive, and answers for its layout."""
    if tensor.dtype is not torch.float32:
        raise TypeError(f"the CPU kernels take float32, not {tensor.dtype}")
    return tensor.data_ptr()
