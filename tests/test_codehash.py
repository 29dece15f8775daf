"""Each case is source that defines `f`, with one part written in two ways, as «this|that»."""

import itertools
import linecache
import re
import sys

import pytest

from solorl import codehash, plugins

DATACLASS = "from dataclasses import *\n@dataclass\n"
DIFFERENT = {
    "body": "def f(): return «1|2»",
    "default": "def f(x=«1|2», *, y=0): return x",
    "constant": "A = «1|2»\ndef f(): return A",
    "constant in a comprehension": "A = «1|2»\ndef f(): return [A for _ in 'x']",
    "helper": "def g(): return «1|2»\ndef f(): return g()",
    "table": "A = {'a': [«1|2»]}\ndef f(): return A['a']",
    "table filled later": "A = {}\nA['a'] = «1|2»\ndef f(): return A",
    "set": "A = {'a', '«b|c»'}\ndef f(): return A",
    "pattern": "import re\nA = re.compile('«a|b»')\ndef f(): return A",
    "array": "import numpy\nA = numpy.arange(«1|2»)\ndef f(): return A",
    "enum": "import enum\nE = enum.Enum('E', 'a b')\nA = E.«a|b»\ndef f(): return A",
    "closure": "def make(a):\n def f(): return a\n return f\nf = make(«1|2»)",
    "partial": "import functools\ndef g(a): return a\nf = functools.partial(g, a=«1|2»)",
    "decorated": "import functools\n@functools.cache\ndef f(): return «1|2»",
    "lambda": "g, f = lambda: 0, lambda: «1|2»",
    "recursion": "def f(n): return f(n - «1|2»)",
    "base class": "class A:\n def g(self): return «1|2»\nclass f(A): pass",
    "property": "class f:\n @property\n def g(self): return «1|2»",
    "instance": "class A:\n def __init__(self, a): self.a = a\nf = A(«1|2»)",
    "method": "class A:\n def __init__(self, a): self.a = a\n def g(self): return self.a\nf = A(«1|2»).g",
    "dataclass default": DATACLASS + "class f:\n a: int = «1|2»",
    "dataclass factory": DATACLASS + "class f:\n a: list = field(default_factory=lambda: [«1|2»])",
    "dataclass field order": DATACLASS + "class f:\n «a|b»: int\n «b|a»: int",
    "dataclass method": DATACLASS + "class f:\n def __post_init__(self): self.a = «1|2»",
    "dataclass's own __init__": DATACLASS + "class f:\n a: int\n def __init__(self): self.a = «1|2»",
    "dataclass instance": DATACLASS + "class A:\n a: int\nA = A(«1|2»)\ndef f(): return asdict(A)",
    "setting": "import argparse\nargs = argparse.Namespace(a=«1|2»)\ndef f(): return args.a",
}
ALIKE = {
    "comment": "def f(): return 1  # «a|b»",
    "docstring": "def f():\n '«a|b»'\n return 1",
    "layout": "«|\n\n»def f(): return «1|(1)»",
    "another function": "def g(): return «1|2»\ndef f(): return 1",
    "another lambda": "f, g = lambda: 0, lambda: «1|2»",
    "the order of a set": "def make(a):\n def f(): return a\n return f\nf = make({«0, 8|8, 0»})",
    "a log's place": "def make(log):\n def f(): return log\n return f\nf = make('/logs/«a|b»')",
}
STATEFUL = {
    "list": "A = []\ndef f(): A.append(1)",
    "count": "A = 0\ndef f():\n global A\n A += 1",
    "cache": "def f(cache={}): cache[len(cache)] = 1",
    "closure": "def make():\n a = 0\n def f():\n  nonlocal a\n  a += 1\n return f\nf = make()",
    "instance": "class A:\n calls = 0\n def __call__(self): self.calls += 1\nf = A()",
    "dataclass": DATACLASS + "class A:\n a: list = field(default_factory=list)\n"
    " def __call__(self): self.a.append(1)\nf = A()",
    "cached property": "import functools\nclass A:\n @functools.cached_property\n def a(self): return 1\n"
    " def __call__(self): return self.a\nf = A()",
}
_numbers = itertools.count()


def both(case):
    return [re.sub(r"«(.*?)\|(.*?)»", rf"\{side}", case, flags=re.DOTALL) for side in (1, 2)]


@pytest.fixture
def in_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def define(source):
        (file := tmp_path / f"{next(_numbers)}.py").write_text(source)
        return plugins.load(f"{file}:f")

    return define


@pytest.fixture
def in_notebook(monkeypatch):
    def define(source):
        name, namespace = f"<cell {next(_numbers)}>", {"__name__": "notebook"}
        monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
        exec(compile(source, name, "exec"), namespace)
        return namespace["f"]

    return define


@pytest.fixture(params=["in_file", "in_notebook"])
def define(request):
    return request.getfixturevalue(request.param)


def same(define, case):
    first, second = (plugins.identity(define(source)) for source in both(case))
    return first == second


@pytest.mark.parametrize("case", DIFFERENT)
def test_what_can_change_a_result_changes_the_hash(case, define):
    assert not same(define, DIFFERENT[case])
    assert same(define, both(DIFFERENT[case])[0])


@pytest.mark.parametrize("case", ALIKE)
def test_what_cannot_change_a_result_leaves_the_hash(case, define):
    assert same(define, ALIKE[case])


@pytest.mark.parametrize("case", STATEFUL)
def test_running_the_code_leaves_its_hash(case, define):
    before = plugins.identity(function := define(STATEFUL[case]))
    function()
    assert plugins.identity(function) == before


def test_a_files_times_and_environment_are_no_part_of_it(in_file, monkeypatch):
    source, hashes = "import os, time\nA = os.environ['MINE'], time.time()\ndef f(): return A", set()
    for value in "ab":
        monkeypatch.setenv("MINE", value)
        hashes.add(plugins.identity(in_file(source)))
    assert len(hashes) == 1


def test_a_scripts_settings_count_only_where_they_are_read(in_notebook):
    assert same(in_notebook, "import argparse\nargs = argparse.Namespace(a=1, steps=«1|2»)\ndef f(): return args.a")


def test_a_neighbouring_module_counts_where_it_is_used(in_file, tmp_path):
    def identity(used, unused):
        sys.modules.pop("scales", None)
        (tmp_path / "scales.py").write_text(f"USED, UNUSED = {used}, {unused}")
        return plugins.identity(in_file("import scales\ndef f(): return scales.USED"))

    assert identity(1, 1) == identity(1, 22) != identity(333, 1)


def test_code_without_source_is_told_apart_by_its_bytecode():
    assert not same(eval, "lambda: «1|2»")
    assert same(eval, "lambda: 1")


@pytest.mark.parametrize(
    ("options", "pinned"),
    [("", "A@0f6791314f4f3aa0"), ("frozen=True, slots=True, order=True, kw_only=True", "A@c24e58c98f4e72cb")],
)
def test_a_dataclass_has_one_hash_under_every_python(options, pinned, in_notebook):
    instance = in_notebook(
        f"from dataclasses import *\n@dataclass({options})\nclass A:\n a: int = 1\n"
        " b: list = field(default_factory=list)\n def __call__(self): return self.a\nf = A(a=2)"
    )
    assert plugins.identity(instance) == pinned
    with codehash.using_version(1):
        assert plugins.identity(instance) != pinned


@pytest.mark.parametrize("body", ["pass", "def step(self): super().step()"])
def test_making_an_optimizer_does_not_change_its_class(body, tmp_path):
    (tmp_path / "own.py").write_text(f"import torch\nclass Own(torch.optim.SGD):\n    {body}\nW = [torch.zeros(1)]")
    before = plugins.identity(kind := plugins.load(f"{tmp_path / 'own.py'}:Own"))
    kind(plugins.load(f"{tmp_path / 'own.py'}:W"))
    assert plugins.identity(kind) == before


@pytest.mark.parametrize(
    "line", ["Game.made += 1", "type(self).made += 1", "self.__class__.all.append(self)", "Log.last = self"]
)
def test_what_a_constructor_changes_outside_its_instance_counts_only_in_older_folders(line, tmp_path):
    source = "class Log:\n  last = None\nclass Game:\n  made, all = 0, []\n  def __init__(self, size):\n"
    (tmp_path / "game.py").write_text(f"{source}    self.size = size\n    {line}")
    kind = plugins.load(f"{tmp_path / 'game.py'}:Game")
    with codehash.using_version(2):
        older = plugins.identity(kind)
    before = plugins.identity(kind)
    assert plugins.identity(kind(3)) != plugins.identity(kind(4))
    assert plugins.identity(kind) == before
    with codehash.using_version(2):
        assert plugins.identity(kind) != older
