"""Reads a row's `tests`: inputs with their outputs, or assert lines."""

import ast
import builtins
import json
import sys
import textwrap
import warnings
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from solorl.records import Problem
from solorl.tasks.files.names import Names
from solorl.tasks.files.reading import BadRow, quoted

COLUMN = "tests"
MOST_TESTS = 10_000
_FORMS = 'Give a list of {"input": ..., "output": ...}, or of assert lines'
_ALIASES = {"np": "numpy"}
_UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


class Case(NamedTuple):
    input: str
    output: str


class Asserts(NamedTuple):
    source: str
    modules: dict[str, str]
    """Those that the lines use without an import, by their name there."""
    replaced: list[str]
    """The names of Python's own that stand for the program's, as `sum` does in a task to write `sum`."""


def read_tests(problem: Problem) -> list[Case] | Asserts:
    """Raises `BadRow`."""
    tests = problem.columns.get(Names(problem.columns).first(COLUMN) or COLUMN)
    if isinstance(tests, str):
        tests = _in_cell(tests.strip())
    if not tests:
        raise BadRow(f"there are no tests in a column '{COLUMN}', which the code reward needs", _FORMS)
    if isinstance(tests, dict) and isinstance(tests.get("inputs"), list) and isinstance(tests.get("outputs"), list):
        if len(tests["inputs"]) != len(tests["outputs"]) or not tests["inputs"] or tests.get("fn_name"):
            raise BadRow("the tests' inputs and outputs are not pairs of standard input and output", _FORMS)
        tests = [{"input": pair[0], "output": pair[1]} for pair in zip(tests["inputs"], tests["outputs"], strict=True)]
    tests = tests if isinstance(tests, list | tuple) else [tests]
    if len(tests) > MOST_TESTS:
        raise BadRow(f"there are more than the limit of {MOST_TESTS:,} tests", "Keep fewer")
    if all(isinstance(test, str) for test in tests):
        return _asserts("\n".join(map(textwrap.dedent, tests)))
    return [_case(test, number) for number, test in enumerate(tests, 1)]


def _in_cell(text: str) -> Any:
    """A table holds a list as JSON, or as Python printed it."""
    if not text.startswith(("[", "{")):
        return text
    for parse in json.loads, lambda text: ast.literal_eval(_parse(text, "eval")):
        with suppress(*_UNREADABLE):
            return parse(text)
    raise BadRow(f"the tests {quoted(text)} are not valid JSON", _FORMS)


def _parse(source: str, mode: str = "exec") -> Any:
    with warnings.catch_warnings(action="ignore"):  # about escapes such as "\d"
        return ast.parse(source, mode=mode)


def _case(test: Any, number: int) -> Case:
    names = Names(map(str, test) if isinstance(test, dict) else ())
    keys = names.first("input", "stdin"), names.first("output", "stdout", "expected_output")
    if keys[1] is None or test[keys[1]] is None:
        raise BadRow(f"test {number}, {quoted(test)}, has no output", _FORMS)
    if keys[0] is None and len(test) > 1:
        raise BadRow(f"test {number}, {quoted(test)}, has no input", _FORMS)
    return Case(*(_text(test.get(key), number) for key in keys))


def _text(value: Any, number: int) -> str:
    lines = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise BadRow(f"test {number} holds {quoted(value)}, which is not text", "Write it as it is read or printed")
    return "\n".join(map(str, lines))


def _asserts(source: str) -> Asserts:
    try:
        tree = _parse(source)
    except _UNREADABLE as error:
        raise BadRow(f"the tests are not valid Python: {quoted(error)}", _FORMS) from None
    nodes = list(ast.walk(tree))
    if not any(isinstance(node, ast.Assert) for node in nodes):
        raise BadRow("the tests have no assert", _FORMS)
    if all(
        isinstance(each, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Assign)
        for each in tree.body
    ):
        raise BadRow("the tests only define functions, so no assert would run", "Add a line that calls them")
    free = {node.id for node in nodes if isinstance(node, ast.Name)} - set(map(_bound_name, nodes))
    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    modules = {name: _ALIASES.get(name, name) for name in free & dotted & {*sys.stdlib_module_names, *_ALIASES}}
    if free - modules.keys() - vars(builtins).keys():
        return Asserts(source, modules, [])
    # A program that could replace `abs` or `set` could pass anything. So it replaces one name, where it must.
    calls = [node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    if not (calls := [name for name in calls if name in free]):
        raise BadRow("the tests use nothing of the program", "Call its function in them")
    return Asserts(source, modules, [Counter(reversed(calls)).most_common(1)[0][0]])


def _bound_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return getattr(node, "arg", None) if isinstance(node, ast.arg) else getattr(node, "name", None)
