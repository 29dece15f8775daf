import csv
import json

import pytest

import solorl
from solorl.errors import InputError
from solorl.records import Problem, Reply
from solorl.tasks.files.reading import BadRow
from solorl.tasks.rewards import RewardOptions, Rewards
from solorl.tasks.rewards.cases import Case, read_tests
from solorl.tasks.rewards.code import program_of
from tests import runs

SUMS = [{"input": "1 2", "output": "3"}, {"input": "20 22\n", "output": "42\n"}]
ADDS = "print(sum(map(int, input().split())))"


@pytest.fixture(scope="module")
def rewards():
    return Rewards(RewardOptions(rewards="code"))


def problem(tests):
    return Problem("p", "question", columns={"tests": tests})


def score(rewards, text, tests):
    return rewards.score([Reply(problem(tests), text)])[0]


@pytest.mark.parametrize(
    "text",
    [
        "x = 1",
        "  x = 1",
        "Here:\n```python\nx = 1\n```\nDone.",
        "Here: ```Python\r\nx = 1\r\n```",
        "```python\nx = 0\n```\nRather:\n```py\nx = 1\n```\nIt prints\n```\n1\n```\n```bash\npython x.py\n```",
        "```\nx = 1```",
        "1. Write\n   ```python\n   x = 1\n   ```",
        "<answer>```python\nx = 1\n```</answer>",
        "```python\nx = 1",
        "x = 1\n```",
    ],
)
def test_the_program_is_the_last_python_block_or_else_the_reply(text):
    assert program_of(text).strip() == "x = 1"


@pytest.mark.parametrize(
    ("text", "reward", "said"),
    [
        (f"```python\n{ADDS}\n```", 1, "passed"),
        ("import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())), ' \\n')\nexit()", 1, "passed"),
        ("print(3)", 0, "test 2: printed '3\\n'"),
        (f"{ADDS}\n1 / 0", 0, "test 1: ZeroDivisionError: division by zero"),
        (f"<think>```python\n{ADDS}\n```</think>", 0, "no program"),
    ],
)
def test_a_program_is_paid_if_it_prints_every_output(rewards, text, reward, said):
    result = score(rewards, text, SUMS)
    assert (result.reward, result.correct, result.prediction) == (reward, reward, said)


LIBRARY = """
import collections, dataclasses, fractions, re
def same(value): print("noise"); return value
def sort_in_place(items): items.sort()
def apply(function, items): return (function(item) for item in list(items))
def count(text): return collections.Counter(text)
def starts(text): return re.match("a", text)
def refuse(): raise type("Own", (ValueError,), {})("no")
@dataclasses.dataclass
class Point:
    x: int
    def moved(self, by): return Point(self.x + by)
LIMIT = 3
if __name__ == "__main__": input()
"""
USES = [
    "from fractions import Fraction",
    "for v in None, True, 1.5, -7**9000, 1j, 'é\\ud800', b'\\0', [(1,), {2}], {(1, 2): {}}, Fraction(1, 3):\n"
    "    assert same(v) == v and type(same(value=v)) is type(v)",
    "assert math.isnan(same(math.nan)) and LIMIT == 3",
    "items = [2, 1]; sort_in_place(items); assert items == [1, 2]",
    "assert list(apply(lambda x: x + 1, range(2))) == [1, 2]",
    "assert count('aab') == {'a': 2, 'b': 1} and starts('ab') and not starts('b')",
    "assert Point(1).moved(2) == Point(3) != Point(4) and Point(5).x == 5 and isinstance(Point(1), Point)",
    "try:\n    refuse(); assert False\nexcept ValueError as error:\n    assert str(error) == 'no'",
]


def test_asserts_use_a_program_as_if_it_stood_above_them(rewards):
    assert score(rewards, LIBRARY, USES).prediction == "passed"
    assert score(rewards, LIBRARY, [*USES, "assert same(1) == 2"]).prediction == "AssertionError"


def test_a_task_may_ask_for_a_function_with_a_name_of_pythons_own(rewards):
    assert score(rewards, "def sum(a, b): return a + b", ["assert abs(sum(1, 2) - 3) < 1e-9"]).reward == 1


@pytest.mark.parametrize(
    "tests",
    [
        json.dumps(SUMS),
        repr(SUMS),
        {"inputs": ["1 2", "20 22\n"], "outputs": [3, "42\n"]},
        [{"Input": ["1 2"], "Output": 3}, {"stdin": "20 22\n", "stdout": "42\n", "kind": None}],
    ],
)
def test_tests_are_read_as_people_store_them(tests):
    assert read_tests(problem(tests)) == [Case("1 2", "3"), Case("20 22\n", "42\n")]


@pytest.mark.parametrize(
    ("tests", "fault"),
    [
        (None, "no tests"),
        ("[]", "no tests"),
        ('[{"input": 1', "not valid JSON"),
        (7, "test 1, '7', has no output"),
        ([*SUMS, {"input": "1", "output": None}], "test 3"),
        ([{"args": "1", "output": "1"}], "has no input"),
        ([{"input": {"a": 1}, "output": "1"}], "not text"),
        (["assert f(1) =="], "not valid Python"),
        (["assert " + "-" * 100_000 + "f()"], "not valid Python"),
        (["f(1) == 2"], "no assert"),
        ("def check(candidate):\n    assert candidate(1)", "no assert would run"),
        (["assert 1 == 1"], "nothing of the program"),
        (SUMS * 5001, "limit of 10,000"),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_tests_that_could_not_tell_right_from_wrong_are_refused(tests, fault):
    with pytest.raises(BadRow, match=fault):
        read_tests(problem(tests))


def test_a_run_checks_its_rows_trains_and_records_its_sandbox(tiny_model, tmp_path):
    def write(expected):
        rows = [(f"Print {n}.", json.dumps([{"input": "", "output": expected(n)}])) for n in range(6)]
        with (tmp_path / "tasks.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("Prompt", "Tests"), *rows, ("Print nothing.", "")])

    write(lambda n: "1")
    task = {"train": str(tmp_path / "tasks.csv"), "eval_size": 2, "rewards": ["code"], "prefill": "print(1)\n#"}
    recipe = runs.recipe(tiny_model, steps=1, rollouts=2, task=task, sampling={"max_tokens": 1})
    with pytest.raises(InputError, match=r"tasks.csv, row 8: there are no tests .* task.skip_invalid"):
        solorl.train(recipe, tmp_path / "run")
    task["skip_invalid"] = True
    solorl.train(recipe, tmp_path / "run")
    assert runs.rows(tmp_path / "run/metrics.jsonl")[0]["reward_mean"] == 1
    manifest = json.loads((tmp_path / "run/manifest.json").read_text())
    assert manifest["identity_parts"]["task.rewards"]["code"].startswith("in sandlock (Landlock and seccomp) for 5 s")
    assert manifest["versions"]["sandlock"] and not [note for note in manifest["notes"] if "no reward reads" in note]
    with pytest.raises(InputError, match=r"task\.rewards was .*5 s.* now .*6 s"):
        solorl.train(recipe, tmp_path / "run", ["task.code_seconds=6"])
    write(str)
    with pytest.raises(InputError, match=r"task\.(train|eval) was"):
        solorl.train(recipe, tmp_path / "run")
