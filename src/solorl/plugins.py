"""Users' own code, named in a recipe as `file.py:Name` or `module:Name`."""

import copy
import difflib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from solorl import codehash
from solorl.errors import InputError
from solorl.records import fingerprint

T = TypeVar("T")
_latest: dict[str, ModuleType] = {}
_pins: list[None] = []


def is_reference(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def anchor(reference: str, folder: Path) -> str:
    """Make the path of a `file.py:Name` reference absolute, and leave anything else as it is."""
    source, _, name = reference.rpartition(":")
    try:
        return f"{(folder / Path(source).expanduser()).resolve()}:{name}" if source.endswith(".py") else reference
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{source!r:.200} cannot be a file ({error!s:.200}). Correct the path.") from None


@contextmanager
def pinned() -> Iterator[None]:
    """Keep each file as it was last loaded, so that editing it cannot change a run that is under way."""
    _pins.append(None)
    try:
        yield
    finally:
        _pins.pop()


def load(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if _pins and hasattr(_latest.get(source), name):
        return getattr(_latest[source], name)
    if source.endswith(".py") and not os.path.isfile(source):  # noqa: PTH113
        raise InputError(f"{reference:.500}: there is no file {source:.500}. Paths are relative to the recipe file.")
    try:
        if source.endswith(".py"):
            module = _latest[source] = _run_file(Path(source).resolve(), Path(source).read_bytes())
        else:
            module = importlib.import_module(source)
    except (Exception, SystemExit) as error:  # a script may parse the command line as it loads
        reason = f"{type(error).__name__}: {error!s:.2000}"
        raise InputError(f"{reference:.500}: importing {source:.500} failed with {reason}") from error
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        names = ", ".join(own) or "nothing"
        raise InputError(f"{reference:.500}: {source} defines no '{name:.100}'. It defines: {names}.")
    return getattr(module, name)


@functools.cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"solorl_plugin_{hashlib.sha256(source).hexdigest()[:16]}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    setattr(module, codehash.SOURCE, source)
    # As for a script, the file's neighbours can be imported. Compiling here avoids a stale cached .pyc.
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    finally:
        # At the end of the path they serve imports inside functions, and hide no library.
        sys.path.remove(str(path.parent))
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
    return module


def check_type(name: str, built_in: Iterable[str]) -> None:
    """Refuse a `type` that is neither built in nor a reference to the user's code."""
    known = list(built_in)
    if name not in known and not is_reference(name):
        hint = "".join(f" Did you mean '{near}'?" for near in difflib.get_close_matches(name[:100], known, 1))
        raise ValueError(
            f"there is no type {name!r:.100}.{hint} Choose {', '.join(known)}, or your own as file.py:Name"
        )


def construct(key: str, given: Any, options: Mapping[str, Any], kind: type[T]) -> T:
    """A new object from a reference, a class or an instance. An instance is copied, so that runs share no state."""
    made = load(given) if is_reference(given) else given
    if isinstance(made, type):
        try:
            inspect.signature(made).bind(**options)
        except TypeError as error:
            raise InputError(f"{key}: {name_of(made)} does not take the keys of its table: {error}.") from None
        try:
            made = made(**options)
        except (Exception, SystemExit) as error:
            raise InputError(f"{key}: {name_of(made)}() raised {type(error).__name__}: {error}") from error
    else:
        made = copy.deepcopy(made)
    if not isinstance(made, kind):
        raise InputError(f"{key}: {name_of(made)} must extend {kind.__module__}.{kind.__name__}.")
    return made


def name_of(code: Any) -> str:
    if isinstance(code, functools.partial):
        return name_of(code.func)
    return getattr(code, "__name__", type(code).__name__)


def identity(code: Any) -> str:
    """A hash of what a function, class or instance does. `codehash` says what it covers."""
    return f"{name_of(code)}@{fingerprint(codehash.describe(code))}"
