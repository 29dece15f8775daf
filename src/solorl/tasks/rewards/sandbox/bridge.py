"""Lets tests in one sandbox call a program in another, which so never sees what they expect, and compares nothing.

Plain data is copied. Any other object stays where it is, and the other side gets a `Remote` for it.
"""

from __future__ import annotations

import builtins
import json
import operator
import os
from collections.abc import Callable
from importlib import import_module

TYPE_CHECKING = False  # typing would add to the start of every program
if TYPE_CHECKING:
    from typing import Any

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_TEXTS = {"Fraction": "fractions", "Decimal": "decimal"}
_MUTABLE = (list, dict, set)


def _call(function: Callable, args: list, kwargs: dict) -> tuple:
    """Also gives the arguments that it may have changed in place."""
    return function(*args, **kwargs), [each for each in (*args, *kwargs.values()) if isinstance(each, _MUTABLE)]


_ON_TESTS: dict[str, Callable] = {"call": _call, "iter": iter, "next": next, "len": len, "bool": bool}
"""All that a program may do to an object of the tests. Its attributes would lead to their source."""
_ON_PROGRAM = _ON_TESTS | {each.__name__: each for each in (getattr, setattr, str, repr, isinstance)}
_ON_PROGRAM |= {each.__name__: each for each in (operator.getitem, operator.setitem, operator.eq)}


class Peer:
    def __init__(self, reading: int, writing: int, operations: dict[str, Callable]) -> None:
        self._reading, self._writing, self._operations = os.fdopen(reading, "rb"), os.fdopen(writing, "wb"), operations
        self._lent: dict[int, object] = {}
        self._remotes: dict[int, Remote] = {}

    def ask(self, operation: str, *operands: object) -> Any:
        self._send(operation, operands)
        try:
            return self.listen()
        except StopIteration as error:  # Out of a call, it would end a test's loop as if all had gone well.
            raise error if operation == "next" else RuntimeError("StopIteration") from None

    def listen(self) -> object:
        """Serve the other side until it answers."""
        while line := self._reading.readline():
            kind, value = json.loads(line)
            if kind == "return":
                return self._decode(value)
            if kind == "raise":
                known = getattr(builtins, value[0])
                raise (known if issubclass(known, Exception) else Exception)(value[1])
            try:
                self._send("return", self._operations[kind](*self._decode(value)))
            except Exception as error:
                name = next(each.__name__ for each in type(error).__mro__ if each.__module__ == "builtins")
                self._write("raise", [name, str(error)])
        os._exit(1)  # No exception, which a test might expect and catch.

    def _send(self, kind: str, value: object) -> None:
        self._write(kind, self._encode(value))

    def _write(self, kind: str, encoded: object) -> None:
        try:
            self._writing.write(json.dumps([kind, encoded]).encode() + b"\n")
            self._writing.flush()
        except OSError:
            os._exit(1)

    def _encode(self, value: object) -> object:
        kind = type(value)
        if kind is Remote:
            return ["yours", vars(value)["_number"]]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            return self._encode(value.tolist())
        if value is None or isinstance(value, float | str | bool):
            return value
        if isinstance(value, int):
            return value if value.bit_length() < 64 else ["int", hex(value)]
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        if isinstance(value, complex):
            return ["complex", repr(value)]
        if _TEXTS.get(kind.__name__) == kind.__module__:
            return [kind.__name__, str(value)]
        if isinstance(value, dict):
            return ["dict", [[self._encode(key), self._encode(item)] for key, item in value.items()]]
        for name, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                return [name, list(map(self._encode, value))]
        self._lent[id(value)] = value
        return ["mine", id(value)]

    def _decode(self, encoded: object) -> Any:
        if not isinstance(encoded, list):
            return encoded
        kind, value = encoded
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(self._decode, value))
        if kind == "dict":
            return {self._decode(key): self._decode(item) for key, item in value}
        if kind in _TEXTS:
            return getattr(import_module(_TEXTS[kind]), kind)(value)
        if kind == "mine":
            return self._remotes.setdefault(value, Remote(self, value))
        if kind == "yours":
            return self._lent[value]
        return int(value, 16) if kind == "int" else bytes.fromhex(value) if kind == "bytes" else complex(value)


def _forwarded(operation: str) -> Callable:
    return lambda self, *operands: self._peer.ask(operation, self, *operands)


class Remote:
    """An object of the other side. It equals no plain value, whatever its own `__eq__` would say."""

    _peer: Peer

    def __init__(self, peer: Peer, number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    __getattr__, __setattr__ = _forwarded("getattr"), _forwarded("setattr")
    __getitem__, __setitem__ = _forwarded("getitem"), _forwarded("setitem")
    __iter__, __next__, __len__, __bool__ = map(_forwarded, ("iter", "next", "len", "bool"))
    __str__, __repr__, __hash__ = _forwarded("str"), _forwarded("repr"), object.__hash__

    def __eq__(self, other: object) -> bool:
        return type(other) is Remote and self._peer.ask("eq", self, other) is True

    def __instancecheck__(self, value: object) -> bool:
        return type(value) is Remote and self._peer.ask("isinstance", value, self) is True

    def __call__(self, *args: object, **kwargs: object) -> object:
        result, changed = self._peer.ask("call", self, list(args), kwargs)
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, _MUTABLE)]
        for before, after in zip(given, changed, strict=True):
            if before != after:
                before.clear()
                before.extend(after) if isinstance(before, list) else before.update(after)
        return result


def serve(names: dict, reading: int, writing: int) -> None:
    Peer(reading, writing, _ON_PROGRAM | {"name": names.__getitem__, "has": names.__contains__}).listen()


def test(job: str, reading: int, writing: int) -> None:
    """Returns only if every line has run."""
    peer, tests = Peer(reading, writing, _ON_TESTS), json.loads(job)

    class Names(dict):
        def __missing__(self, name: str) -> object:
            if peer.ask("has", name) is not True:
                os._exit(1)
            return peer.ask("name", name)

    names = Names({name: value for name, value in vars(builtins).items() if name not in tests["replaced"]})
    names.update({name: import_module(module) for name, module in tests["modules"].items()})
    exec(compile(tests["source"], "tests.py", "exec"), {"__name__": "tests", "__builtins__": names})
