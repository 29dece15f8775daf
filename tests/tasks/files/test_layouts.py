import json

import pytest

from solorl.errors import InputError

USER = {"role": "user", "content": "Q"}
SOLUTION = {"role": "assistant", "content": r"So \boxed{7}."}


@pytest.mark.parametrize("case", [str, str.upper, str.title])
@pytest.mark.parametrize(
    ("row", "prompt", "reference"),
    [
        ({"question": "Q", "answer": "600 * 2 = <<600*2=1200>>1200\n#### 1,200"}, "Q", "1,200"),
        ({"problem": "Q", "solution": r"First \boxed{1}, but really $\boxed 2$."}, "Q", "2"),
        ({"problem": "Q", "solution": r"\boxed{9}", "answer": r"\frac{1}{2}"}, "Q", r"\frac{1}{2}"),
        ({"problem": "Q", "expected_answer": "3", "pass_rate_72b_tir": "n/a", "generated_solution": "4"}, "Q", "3"),
        ({"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "34"}}, (USER,), "34"),
        ({"prompt": "Q", "solution": "5"}, "Q", "5"),
        ({"messages": [USER, SOLUTION], "problem": "Q", "solution": SOLUTION["content"]}, "Q", "7"),
        ({"question": "Q", "final_answer": "Yes"}, "Q", "Yes"),
        ({"problem": "Q", "answer": "033"}, "Q", "033"),
        ({"problem": "Q", "answer": 9007199254740993}, "Q", "9007199254740993"),
        ({"messages": [USER, SOLUTION]}, (USER,), "7"),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "#### 7"}]}, (USER,), "7"),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}], "answer": ["7"]}, (USER,), "7"),
        ({"prompt": json.dumps([USER]), "reward_model": '{"ground_truth": 7}'}, (USER,), "7"),
    ],
)
def test_known_layouts_need_no_settings_in_any_letter_case(read, case, row, prompt, reference):
    problems = read("a.jsonl", json.dumps({case(key): value for key, value in row.items()}))
    assert [(problem.prompt, problem.reference) for problem in problems] == [(prompt, reference)]
    assert problems.notes == []


def test_gsm8k_gives_every_question_and_final_answer(read, shared):
    path = shared / "data/gsm8k/test.jsonl"
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    expected = [(row["question"], row["answer"].rpartition("#### ")[2]) for row in rows]
    assert [(problem.prompt, problem.reference) for problem in read(path)] == expected


def test_json_numbers_lose_no_digit(read):
    answers = ["18", '"1/2"', "18.0", "0.12345678901234567890123", "2.5E+00", "1e400", "true", '"2.50"']
    problems = read("a.jsonl", "".join(f'{{"question": "Q", "answer": {answer}}}\n' for answer in answers))
    expected = ["18", "1/2", "18", "0.12345678901234567890123", "2.5", "1e400", "true", "2.50"]
    assert [problem.reference for problem in problems] == expected


def test_named_columns_win_and_may_be_nested(read):
    row = {"question": "no", "answer": "no", "Text": "Q", "gold": {"value": 3}, "uid": 17.0}
    problem = read("a.jsonl", json.dumps(row), prompt_column="text", answer_column="gold.value", id_column="uid")[0]
    assert (problem.id, problem.prompt, problem.reference) == ("17", "Q", "3")


def test_reward_functions_get_the_other_columns_raw(read):
    row = json.dumps({"question": "Q", "answer": "2+2\n#### 4", "Level": 3, "tags": ["a"]})
    assert read("a.jsonl", row)[0].columns == {"answer": "2+2\n#### 4", "Level": 3, "tags": ["a"]}
    assert read("a.jsonl", columns=["level", "absent"])[0].columns == {"level": 3}


def test_rewards_may_do_without_an_answer(read):
    rows = '{"prompt": "A", "answer": "1"}\n{"prompt": "B", "answer": "proof"}\n{"prompt": "C", "answer": [1, 2]}\n'
    assert [problem.reference for problem in read("a.jsonl", rows, need_reference=False)] == ["1", None, None]
    assert read("a.csv", "prompt\nA\n", need_reference=False)[0].reference is None


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,answer\nQ,1\n", {}, "no column for the prompt.*'text', 'answer'.*task.prompt_column"),
        ("Title\nquestion,result\nQ,1\n", {}, "row 2: .*no column for the answer.*task.answer_column"),
        ("question,answer\nQ,1\n", {"id_column": "uid"}, "no column 'uid'"),
        ("question,answer,Answer\nQ,1,2\n", {}, "could each be the answer"),
        ('{"text": "Q"}\n{"text": "R"}\n', {}, "no column for the prompt.*'text'"),
    ],
)
def test_a_missing_column_is_refused_even_when_skipping(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read("a.txt", content, skip_invalid=True, **options)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"question": "Q", "answer": ""}', "the answer is empty"),
        ('{"question": "Q", "answer": null}', "the answer is empty"),
        ('{"question": "Q", "answer": NaN}', "missing value"),
        ('{"question": "Q", "answer": "proof"}', "nothing to grade"),
        ('{"question": "Q", "answer": "notfound"}', "nothing to grade"),
        ('{"question": "Q", "answer": "#DIV/0!"}', "missing value"),
        ('{"question": "Q", "answer": [1, 2]}', "several parts"),
        (r'{"question": "Q", "answer": "\frac{1}{2}"}', "lost a backslash"),
        (r'{"question": "Q", "answer": "\sqrt{2}"}', "Double each backslash"),
        ('{"question": "Q", "solution": "We argue by induction on the number of sides."}', "no final answer"),
        ('{"question": "Q"}', "no column for the answer"),
        ('{"question": " ", "answer": 1}', "the prompt is empty"),
        (r'{"question": "\ud83d", "answer": 1}', "broken character"),
        ('{"question": [{"role": "usr", "content": "Q"}], "answer": 1}', "role 'usr'"),
        ('{"question": [{"role": "user", "content": [{"type": "image"}]}], "answer": 1}', "other than text"),
        ("""{"question": "[{'role': 'user', 'content': 'Q'}]", "answer": 1}""", "printed Python list"),
        ('{"question": "Q", "answer": 1', "not valid JSON"),
        ("[1, 2]", "not an object"),
        pytest.param('{"question": "Q", "answer": 1, "x": ' + "[" * 70 + "]" * 70 + "}", "nested deeper", id="deep"),
        pytest.param('{"question": ' + "[" * 100_000, "nested deeper", id="deeper"),
        pytest.param('{"question": "Q", "answer": ' + "9" * 5000 + "}", "too many digits", id="digits"),
    ],
)
def test_a_bad_row_is_named_and_stops_the_run_unless_skipped(read, row, message):
    good = '{"question": "A", "answer": 1}\n'
    with pytest.raises(InputError, match=rf"^a\.jsonl, row 3: .*{message}.*task\.skip_invalid = true"):
        read("a.jsonl", f"{good}\n{row}\n{good}")
    problems = read("a.jsonl", skip_invalid=True)
    assert (len(problems), problems.skipped, problems.where(1)) == (2, 1, "a.jsonl, row 4")
    assert any(note.startswith("a.jsonl, row 3: skipped") for note in problems.notes)


def test_skipping_every_row_is_refused_and_many_skips_make_few_notes(read):
    rows = "question,answer\n" + "".join(f"Q,\\boxed{{{number}\n" for number in range(500))
    with pytest.raises(InputError, match="every row is bad"):
        read("a.csv", rows, skip_invalid=True)
    problems = read("a.csv", rows + "Q,1\n", skip_invalid=True)
    assert problems.skipped == 500
    assert len(problems.notes) == 12


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        ([{"prompt": "P", "question": "Q", "answer": 1}], "from 'prompt' and not from 'question'"),
        ([{"question": "Q", "choices": ["a", "b"], "answer": 1}], "also holds 'choices'"),
        ([{"question": "Q", "answer": 1}, {"problem": "R", "solution": 2}], "row 2: the keys differ"),
        ([{"question": "cafÃ©", "answer": 1}], "wrong encoding"),
        ([{"question": "2 \times 3", "answer": 6}], "lost its backslash"),
        ([{"question": "Q", "answer": "She sells half of them and keeps the rest"}], "prose"),
    ],
)
def test_doubts_are_noted(read, rows, note):
    assert note in " ".join(read("a.json", json.dumps(rows)).notes)
