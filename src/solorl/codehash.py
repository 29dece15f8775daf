"""What a user's function, class or instance does, as JSON that can be hashed.

It holds the source, and follows the names in it to helpers, constants, lists and dicts. It leaves out comments, the
place of the file, the insides of libraries, and the counters, logs and caches that the code itself changes as it runs.
"""

import argparse
import ast
import dataclasses
import enum
import functools
import hashlib
import inspect
import linecache
import numbers
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

SOURCE = "__solorl_source__"
"""The global in which a file that a recipe names keeps the source that was run."""
VERSION = 3
"""Version 1 describes a dataclass by the bytecode of its generated methods, which differs between Pythons.

Versions 1 and 2 include what a constructor changes outside its instance, such as a count of instances.
"""

_version = ContextVar("code_hashes", default=VERSION)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_CHANGING = re.compile(
    r"(append|extend|pop)(left|item)?|add|clear|discard|insert|move_to_end|put|remove|setdefault|subtract|update"
)
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
# Kept from first sight, since a file may be edited while its old code still runs.
_nodes: WeakKeyDictionary[FunctionType, ast.AST | None] = WeakKeyDictionary()


def version_in_use() -> int:
    return _version.get()


@contextmanager
def using_version(version: int) -> Iterator[None]:
    """A stored folder keeps its version, since its plan, evaluators and checkpoints are named after its hashes."""
    token = _version.set(version)
    try:
        yield
    finally:
        _version.reset(token)


def describe(code: Any) -> Any:
    first = _Walk(code, set(), set())
    first.value(code)
    # Only now is it known which names the code reads and changes.
    return _Walk(code, first.read, first.changed).value(code)


class _Walk:
    def __init__(self, root: Any, read: set[str], changed: set[str]) -> None:
        """`read` and `changed` hold variables as `name`, and attributes as `.name`."""
        self.root, self.read, self.changed = root, read, changed
        self._seen: dict[Any, Any] = {}

    def value(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return [value.name, self.value(value.value)]
        if isinstance(value, bool | int | float | str | None):
            # An absolute path says where a log or a cache lies, and changes when a folder moves.
            return "a path" if isinstance(value, str) and "\n" not in value and _is_path(value) else value
        if isinstance(value, numbers.Number | bytes | range):
            return str(value)
        if isinstance(value, re.Pattern):
            return [str(value.pattern), value.flags]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.value(item)) for item in value)
        if isinstance(value, tuple):
            return [self.value(item) for item in value]
        if not self._is_new(id(value), value):
            return "as above"
        if isinstance(value, Mapping):
            return [[self.value(key), self.value(item)] for key, item in value.items()] if _is_table(value) else None
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if hasattr(type(value), "tobytes") and getattr(value, "dtype", None) != "O":
            return hashlib.sha256(value.tobytes()).hexdigest()
        return self._code(value)

    def _is_new(self, key: Any, value: Any = None) -> bool:
        new = key not in self._seen
        self._seen[key] = value  # kept alive, so that its id is not used again
        return new

    def _code(self, value: Any) -> Any:
        if isinstance(value, functools.partial):
            return self.value((value.func, value.args, tuple(sorted(value.keywords.items()))))
        if inspect.ismethod(value):
            return self.value((value.__func__, value.__self__))
        if isinstance(value, property | functools.cached_property):
            return self.value(value.fget if isinstance(value, property) else value.func)
        if inspect.isfunction(value) and self._is_own(value.__globals__.get("__name__")):
            return self._function(value)
        if isinstance(value, ModuleType):
            return self._members(vars(value), only_read=True) if self._is_own(value.__name__) else value.__name__
        if inspect.isclass(value):
            own = [base for base in value.__mro__ if self._is_own(base.__module__)]
            return [self._class(base) for base in own] or value.__name__
        if isinstance(value, staticmethod | classmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
            return self.value(value.__wrapped__)
        return value.__name__ if inspect.isroutine(value) else self._instance(value)

    def _class(self, kind: type) -> Any:
        if "__dataclass_fields__" not in vars(kind) or version_in_use() == 1:
            return self._members({name: each for name, each in vars(kind).items() if not _is_hooked_in(each, kind)})
        fields, options = dataclasses.fields(kind), vars(kind)["__dataclass_params__"]
        # Generated methods and `asdict` read every field, without naming it in any source.
        self.read |= {f".{field.name}" for field in fields}
        defaults = {
            field.name: default
            for field in fields
            for default in (field.default, field.default_factory)
            if default is not dataclasses.MISSING
        }
        return [
            [[field.name, field.init, field.kw_only, field.compare, field.repr] for field in fields],
            [options.eq, options.order, options.frozen],
            self._members(defaults),
            self._members({name: member for name, member in vars(kind).items() if not _is_generated(member)}),
        ]

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ()) if hasattr(value, name)]
        state = {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})
        state = {k: v for k, v in state.items() if not isinstance(getattr(kind, k, None), functools.cached_property)}
        if isinstance(value, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(kind):
            # A script's settings also hold `steps` and `out`, which the code does not read.
            return [self.value(kind), self._members(state, only_read=not callable(value) and value is not self.root)]
        counts = value is self.root or self._is_own(kind.__module__) or hasattr(kind, "model_fields")
        return [self.value(kind), self._members(state) if counts else None]

    def _members(self, members: Mapping[str, Any], only_read: bool = False) -> Any:
        return [
            [name, self.value(value)]
            for name, value in sorted(members.items())
            if f".{name}" not in self.changed
            and (f".{name}" in self.read or not only_read)
            and (not name.startswith(("__", "_abc_")) or _is_written(value))
        ]

    def _function(self, function: FunctionType) -> Any:
        code, node = function.__code__, _node_of(function)
        positional = reversed(code.co_varnames[: code.co_argcount])
        bound = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        bound |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and cell != type(cell)():  # a cell is empty until its variable is set
                bound[name] = cell.cell_contents
        names = {name for inner in _codes(code) for name in inner.co_names}
        self.read |= {f".{name}" for name in names}
        if node:
            names &= {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
            outer = names | bound.keys()
            self.changed |= {
                name
                for name in _changed_in(node)
                if name in outer or (name.startswith(".") and code.co_name not in _CONSTRUCTORS)
            }
            if version_in_use() > 2:
                self.changed |= {_named(target) for target in _targets_in(node) if _is_shared(target, outer)}
        return [
            ast.unparse(node) if node else [_bytecode(inner) for inner in _codes(code)],
            [[name, self.value(value)] for name, value in sorted(bound.items()) if name not in self.changed],
            self._globals(names, function.__globals__),
        ]

    def _globals(self, names: set[str], namespace: dict[str, Any]) -> Any:
        return [[name, self._global(name, namespace)] for name in sorted(names & namespace.keys()) if name[:2] != "__"]

    def _global(self, name: str, namespace: dict[str, Any]) -> Any:
        """In a recipe's file, a global is the statements that set it: its value may hold a time or a secret."""
        statements = _assignments(namespace.get(SOURCE, b"")).get(name)
        if not statements:
            return None if name in self.changed else self.value(namespace[name])
        if not self._is_new((id(namespace), name)):
            return "as above"
        parts = [part for statement in statements for part in ast.walk(statement)]
        self.read |= {f".{part.attr}" for part in parts if isinstance(part, ast.Attribute)}
        named = {part.id for part in parts if isinstance(part, ast.Name)}
        function = self.value(namespace[name]) if inspect.isfunction(namespace[name]) else None
        return [[ast.unparse(statement) for statement in statements], function, self._globals(named, namespace)]

    def _is_own(self, module: str | None) -> bool:
        """Whether a module is the user's, and so not a library that an upgrade may change."""
        package = (module or "").partition(".")[0]
        if package == "solorl" or package in sys.stdlib_module_names - {"__main__", "test"}:
            return False
        file = Path(getattr(sys.modules.get(module or ""), "__file__", None) or "")
        installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        return not installed or module == getattr(self.root, "__module__", None)


def _is_path(text: str) -> bool:
    return re.match(r"(/|[A-Za-z]:\\)[\w.-]+[/\\][\w.-]", text) is not None


def _is_table(mapping: Mapping[Any, Any]) -> bool:
    """`os.environ` and the like are mappings, but no part of the code."""
    return isinstance(mapping, dict) or type(mapping).__name__ == "mappingproxy"


def _is_written(member: Any) -> bool:
    """Whether a special method counts: it has source, or it builds or calls the object."""
    return inspect.isfunction(member) and (member.__name__ in ("__call__", "__init__") or bool(_node_of(member)))


def _is_generated(member: Any) -> bool:
    """Whether `dataclass` put this method into its class."""
    if not inspect.isfunction(member):
        return False
    code = getattr(inspect.unwrap(member), "__code__", member.__code__)
    return code.co_qualname.startswith("__create_fn__.") or member.__globals__ is vars(dataclasses)


def _is_hooked_in(member: Any, kind: type) -> bool:
    """As it makes the first optimizer of a class, torch writes an inherited `step` into the class."""
    is_hooked = inspect.isfunction(member) and hasattr(member, "hooked")
    return is_hooked and not member.__qualname__.startswith(f"{kind.__qualname__}.")


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _bytecode(code: CodeType) -> Any:
    constants = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in code.co_consts]
    return [code.co_code.hex(), code.co_names, [repr(c) for c in constants if not isinstance(c, CodeType)]]


def _changed_in(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Global | ast.Nonlocal):
            stored = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
            yield from stored.intersection(node.names)
    yield from map(_named, _targets_in(tree))


def _targets_in(tree: ast.AST) -> Iterator[ast.Name | ast.Attribute]:
    for node in ast.walk(tree):
        target: ast.AST | None = None
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node
        elif isinstance(node, ast.AugAssign):
            target = node.target
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            target = node.func.value if _CHANGING.fullmatch(node.func.attr) else None
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name | ast.Attribute):
            yield target


def _named(target: ast.Name | ast.Attribute) -> str:
    return target.id if isinstance(target, ast.Name) else f".{target.attr}"


def _is_shared(target: ast.AST, outer: set[str]) -> bool:
    """Whether it is an attribute of a class, or of something from outside the function."""
    if not isinstance(target, ast.Attribute):
        return False
    owner = ast.unparse(target.value)
    return owner.partition(".")[0] in outer | {"cls"} or owner.startswith("type(") or owner.endswith(".__class__")


@functools.lru_cache(32)
def _parse(source: str | bytes) -> ast.Module:
    """Without docstrings, and empty if it is not Python."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return tree


@functools.lru_cache(32)
def _assignments(source: bytes) -> dict[str, list[ast.stmt]]:
    """For each global, the top-level statements that set or change it."""
    found: dict[str, list[ast.stmt]] = {}
    for statement in _parse(source).body:
        is_main = isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
        if not is_main and not isinstance(statement, _DEFINITIONS):
            parts = list(ast.walk(statement))
            stored = {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
            loops = [part.target for part in parts if isinstance(part, ast.comprehension)]
            stored -= {part.id for target in loops for part in ast.walk(target) if isinstance(part, ast.Name)}
            for name in stored | set(_changed_in(statement)):
                found.setdefault(name, []).append(statement)
    return found


def _node_of(function: FunctionType) -> ast.AST | None:
    """A function's own syntax, which for a lambda is not the whole line that it stands in."""
    if function not in _nodes:
        code = function.__code__
        linecache.checkcache(code.co_filename)
        source = function.__globals__.get(SOURCE) or "".join(linecache.getlines(code.co_filename))
        nodes = [node for node in ast.walk(_parse(source)) if _defines(node, code)]
        _nodes[function] = nodes[-1] if nodes else None
    return _nodes[function]


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if not isinstance(node, ast.Lambda) or ("<lambda>", node.lineno) != (code.co_name, code.co_firstlineno):
        return False
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno or 0, node.body.end_col_offset or 0)
    spans = [(line or 0, column or 0) for line, _, column, end_column in code.co_positions() if end_column]
    return all(start <= span < end for span in spans)
