import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from solorl.errors import InputError
from solorl.tasks.files.problem_set import prompt_key
from solorl.tasks.files.values import final_answer
from solorl.tasks.grading import reference_answer

quick = settings(
    derandomize=True, database=None, max_examples=80, deadline=None, suppress_health_check=list(HealthCheck)
)
PIECES = [*'{}[]",;:\t\r\n \\#\0é\ufeff', "question", '"question"', "answer", '"answer"', "1", "2,5", "1e999", "null"]
STARTS = ["", "question,answer\n", "question;answer\n", "question\tanswer\n", '{"question": "Q", "answer": ', "[{"]
texts = st.text(max_size=30) | st.lists(st.sampled_from(PIECES), max_size=20).map("".join)
keys = st.sampled_from(["prompt", "messages", "answer", "reward_model", "ground_truth", "role", "content", "data"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["user", "assistant"]) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


def check(read, *arguments, **options):
    try:
        problems = read(*arguments, **options)
    except InputError as error:
        assert str(error).startswith(arguments[0])
        assert not {"\n", "\x1b"} & set(str(error))
        # A mistake in a reader must not pass for a damaged file.
        assert not isinstance(error.__cause__, LookupError | TypeError | AttributeError | RuntimeError)
        return
    assert len({problem.id for problem in problems}) == len(problems) > 0
    for problem in problems:
        assert problem.reference.strip()
        json.dumps(problem.to_json(), ensure_ascii=False, allow_nan=False).encode()


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@quick
@given(start=st.sampled_from(STARTS), rest=texts.map(str.encode) | st.binary(max_size=30), skip=st.booleans())
def test_any_bytes_give_problems_or_a_clear_error(read, name, start, rest, skip):
    check(read, name, start.encode() + rest, skip_invalid=skip)


@quick
@given(row=st.fixed_dictionaries({"prompt": values, "answer": values}) | values, indent=st.sampled_from([None, 1]))
def test_any_json_gives_problems_or_a_clear_error(read, row, indent):
    check(read, "a.json", json.dumps(row, indent=indent))


@quick
@given(
    pairs=st.lists(st.tuples(st.text(',;|\t"\n éx{#\u2028', max_size=9), st.integers()), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_any_table_reads_back_as_written(read, pairs, delimiter, encoding, ending):
    pairs = [(f"Q{text}?", str(number)) for text, number in pairs]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows([("question", "answer"), *pairs])
    problems = read("a.csv", text.getvalue().encode(encoding))
    assert [(problem.prompt, problem.reference) for problem in problems] == pairs


@quick
@given(
    solution=st.lists(st.sampled_from(["So ", r"\boxed{3}", "The answer is 4.", "\n", "#### 5", "\nA:"])).map("".join),
    ending=st.text("0123456789", min_size=1) | texts,
)
def test_the_short_cut_for_gsm8k_agrees_with_the_grader(solution, ending):
    text = f"{solution}\n#### {ending}"
    assert final_answer(text) == reference_answer(text)


@quick
@given(text=st.text("ab \n\t\xa0\u2028"))
def test_a_key_ignores_all_spacing(text):
    assert prompt_key(text) == prompt_key(" ".join(text.split())) != prompt_key(text + "c")
