import json

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from solorl.errors import InputError
from solorl.recipes.loading import load_recipe
from solorl.tasks.files import FileOptions, load_problems
from solorl.training.setup import Setup
from tests import runs

SVAMP = [
    dict(ID="chal-1", Body="A pack costs 76.", Question="What is left?", Equation="( 76.0 - 25.0 )", Answer=51.0),
    dict(ID="chal-2", Body="Dan had $ 3, é", Question='How much is "left"?', Equation="( 4.0 - 3.0 )", Answer=1.0),
]
JOINED = [("A pack costs 76. What is left?", "51"), ('Dan had $ 3, é How much is "left"?', "1")]


def prompt_of(template, **row):
    return load_problems([{"answer": "7", **row}], FileOptions(template=template))[0].prompt


def workbook(path):
    book = openpyxl.Workbook()
    for row in [["Word problems"], [*SVAMP[0]], *([*row.values()] for row in SVAMP)]:
        book.active.append(row)
    book.save(path)


FILES = {
    "list.json": lambda path: path.write_text(json.dumps(SVAMP, indent=4)),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": SVAMP})),
    "columns.json": lambda path: pd.DataFrame(SVAMP).to_json(path),
    "lines.jsonl": lambda path: runs.write_problems(path, SVAMP),
    "a.csv": lambda path: pd.DataFrame(SVAMP).to_csv(path, index=False, float_format="%g"),
    "a.tsv": lambda path: pd.DataFrame(SVAMP).to_csv(path, index=False, float_format="%g", sep="\t"),
    "a.parquet": lambda path: pd.DataFrame(SVAMP).to_parquet(path),
    "a.arrow": lambda path: pd.DataFrame(SVAMP).to_feather(path),
    "a.xlsx": workbook,
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_prompts(name, read, tmp_path):
    FILES[name](tmp_path / name)
    problems = read(name, template="{Body} {Question}", columns=())
    assert [(problem.prompt, problem.reference) for problem in problems] == JOINED
    assert not problems.notes
    assert [problem.prompt for problem in read(name, template="{ID}")] == ["chal-1", "chal-2"]


@pytest.mark.parametrize("make", [list, pd.DataFrame, pa.Table.from_pylist, datasets.Dataset.from_list])
def test_rows_in_memory_give_them_too(make):
    problems = load_problems(make(SVAMP), FileOptions(template="{body} {question}"), columns=())
    assert [(problem.prompt, problem.reference) for problem in problems] == JOINED


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (r"{a} Put it in \boxed{}.", r"X Put it in \boxed{}."),
        (r"{a} Put it in \boxed{{}}.", r"X Put it in \boxed{}."),
        (r"{a} \boxed{answer}", r"X \boxed{answer}"),
        (r"\boxed{}{a}", r"\boxed{}X"),
        (r"{a} \frac{x}{\sqrt{2}} \sqrt[3]{y} \text{ cm}", r"X \frac{x}{\sqrt{2}} \sqrt[3]{y} \text{ cm}"),
        (r"\frac{{{a}}}{{{b c}}}", r"\frac{X}{Y}"),
        (r"{a}^{b c} x^{2} {1, 2} \{z\} {}", r"X^Y x^{2} {1, 2} \{z\} {}"),
        ('{a} as {"answer": {"n": 1}}', 'X as {"answer": {"n": 1}}'),
        ('{{"q": "{a}", "r": {{"n": 1}}}}', '{"q": "X", "r": {"n": 1}}'),
        ("{{a}} {a}{a} int f() {{", "{a} XX int f() {"),
        ("}} { B_C } {2}\n%s $a", "} Y Z\n%s $a"),
    ],
)
def test_only_names_in_single_braces_are_columns(template, prompt):
    assert prompt_of(template, **{"a": "X", "b c": "Y", "2": "Z"}) == prompt


@pytest.mark.parametrize("text", ["{b} {{b}} {answer} \\1 {", '[{"role": "system", "content": "x"}]'])
def test_a_columns_text_is_never_expanded_or_parsed(text):
    assert prompt_of("{a}", a=text, b="Y") == text
    assert prompt_of("{a}{b}", a=text, b=text) == text * 2


@pytest.mark.parametrize("name", ["a.b", "a[0]", "a.__class__", "a!r", "a:>9", "0", "missing"])
def test_anything_but_a_columns_whole_name_is_a_missing_column_even_when_rows_are_skipped(name):
    options = FileOptions(template=f"{{{name}}}", skip_invalid=True)
    with pytest.raises(InputError, match=r"row 1: there is no column .* \(task.template\) among 'a', 'answer'"):
        load_problems([{"a": {"b": "x"}, "answer": "7"}], options)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (18.0, "18"),
        (0.1, "0.1"),
        (2**60, str(2**60)),
        ("033", "033"),
        (False, "false"),
        ([1, "é"], '[1, "é"]'),
    ],
)
def test_a_value_that_is_no_text_has_its_plain_spelling(value, text):
    assert prompt_of("Is it {a}?", a=value) == f"Is it {text}?"


@pytest.mark.parametrize("nothing", [None, "", " ", float("nan"), pd.NA], ids=repr)
def test_an_empty_cell_adds_nothing_with_a_note_and_a_row_of_them_is_bad(nothing):
    rows = [{"a": nothing, "b": "Why?", "answer": "7"}, {"a": nothing, "b": nothing, "answer": "7"}]
    problems = load_problems(rows[:1], FileOptions(template="{a} {b}"))
    assert problems[0].prompt == "Why?"
    assert problems.notes == ["the list, row 1: 'a' is empty, and adds nothing to the prompt."]
    with pytest.raises(InputError, match=r"row 2: the prompt is empty, with nothing in 'a', 'b'. .*skip_invalid"):
        load_problems(rows, FileOptions(template="{a} {b}"))


def test_a_row_that_lacks_a_column_or_holds_a_chat_is_bad():
    rows = [{"a": "x", "answer": "7"}, {"answer": "7"}, {"a": [{"role": "user", "content": "x"}], "answer": "7"}]
    problems = load_problems(rows, FileOptions(template="{a}", skip_invalid=True))
    assert (len(problems), problems.skipped) == (1, 2)
    assert "no column 'a'" in problems.notes[1] and "holds chat messages" in problems.notes[2]


def test_a_part_may_be_the_word_sum_where_a_row_of_totals_is_still_left_out(read):
    problems = read("a.csv", "kind,numbers,answer\nsum,1 2,3\nTotal,,3\n", template="The {kind} of {numbers}?")
    assert [problem.prompt for problem in problems] == ["The sum of 1 2?"]


def test_two_columns_of_one_name_are_refused(read):
    with pytest.raises(InputError, match="could each be 'a'"):
        read("a.csv", "a,a,answer\nx,y,3\n", template="{a}")


def test_the_answer_is_a_column_outside_the_template_where_there_is_one():
    (problem,) = load_problems(
        [{"q": "Same?", "reference": "x", "label": "no"}], FileOptions(template="{q} {reference}")
    )
    assert (problem.reference, [*problem.columns]) == ("no", ["q", "reference", "label"])


@pytest.mark.parametrize(
    ("template", "note"),
    [
        ("{a} {answer}", "from which the answer is read"),
        (r"{a} \sqrt{b}", "keeps 'b' in braces as LaTeX"),
        (r"{a}\n{a}", "a backslash and an n"),
        ("{a} {b}", "'b' looks like the mark of a missing value"),
    ],
)
def test_what_is_probably_not_meant_is_noted(template, note):
    (found,) = load_problems([{"a": "x", "b": "#REF!", "answer": "7"}], FileOptions(template=template)).notes
    assert note in found


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(template=""), "names no column"),
        (dict(template="{{ question }}"), "names no column"),
        (dict(template="{a} {b"), "at character 5 has no partner"),
        (dict(template="{a}}"), "at character 4 has no partner"),
        (dict(template="{a} \boxed{}"), "read as an escape"),
        (dict(template="{a}" * 40_000), "at most 100,000"),
        (dict(template="{a}", prompt_column="a"), "Remove one"),
    ],
)
def test_a_bad_template_is_refused_with_the_recipe(keys, message):
    with pytest.raises(InputError, match=f"task.template: .*{message}"):
        load_recipe({"model.name": "owner/model", "task": {"train": "a.csv", **keys}})


def test_a_run_is_named_by_the_prompts_that_its_template_gives(tiny_model):
    def identity(*overrides):
        return Setup(load_recipe(runs.recipe(tiny_model), overrides)).identity

    assert identity("task.template=Q: {question}") == identity("task.template=Q: {Question}")
    assert identity("task.template=Q: {question}")["task.train"] != identity("task.template={question}")["task.train"]
