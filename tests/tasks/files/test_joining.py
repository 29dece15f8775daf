import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from solorl.errors import InputError
from solorl.records import Reply
from solorl.tasks.rewards import RewardOptions, Rewards

COLOURS = ["red", "green", "blue"]
LETTERED = "Sky?\n\nA. red\nB. green\nC. blue"


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "Who won?", "Context": "Ann beat Bo."}, "Ann beat Bo.\n\nWho won?"),
        ({"query": "Who won?", "passages": ["Ann played.", "Bo lost."]}, "Ann played.\nBo lost.\n\nWho won?"),
        ({"Instruction": "Multiply by 2.", "Input": 2}, "Multiply by 2.\n\n2"),
        ({"instruction": "Name a prime.", "input": "<noinput>"}, "Name a prime."),
        ({"instruction": "Name a prime.", "input": None}, "Name a prime."),
        ({"instruction": "Be exact.", "story": "Bo has 3.", "problem": "Half?"}, "Be exact.\n\nBo has 3.\n\nHalf?"),
        ({"problem": "Bo has 3.", "question": "Half?"}, "Bo has 3.\n\nHalf?"),
        ({"problem": "Half of 3?", "question": "Half of 3?"}, "Half of 3?"),
        ({"question": "Half?", "text": "Bo has 3."}, "Bo has 3.\n\nHalf?"),
        ({"question": "Half of 2?", "text": "User: Half of 2? Assistant: 1"}, "Half of 2?"),
        ({"prompt": "Bo has 3. Half?", "body": "Bo has 3."}, "Bo has 3. Half?"),
        ({"prompt": "[INST] Half? [/INST]", "body": "Bo has 3."}, "[INST] Half? [/INST]"),
        ({"question": "What is a + b + c?", "a": 1, "b": 0, "c": 0}, "What is a + b + c?"),
        ({"question": "Say it.", "options": {"seed": 1, "mode": "fast"}}, "Say it."),
    ],
)
def test_facts_in_other_columns_are_in_the_prompt_once(read, row, prompt):
    problems = read([row | {"answer": 1}])
    assert (problems[0].prompt, problems[0].reference) == (prompt, "1")
    assert bool(problems.adaptations) == ("\n" in prompt)


@pytest.mark.parametrize("setting", [{"prompt_column": "question"}, {"adapt_prompts": False}])
def test_a_setting_keeps_the_question_alone(read, setting):
    problem = read([{"question": "Sky?", "body": "It is noon.", "choices": COLOURS, "answer": 2}], **setting)[0]
    assert (problem.prompt, problem.reference) == ("Sky?", "2")


@pytest.mark.parametrize(
    "row",
    [
        {"options": COLOURS, "answer": "C"},
        {"options": COLOURS, "label": "(c)"},
        {"choices": {"text": COLOURS, "label": ["1", "2", "3"]}, "answerKey": "3"},
        {"choices": [{"label": key, "text": text} for key, text in zip("XYZ", COLOURS, strict=True)], "answer": "Z"},
        {"options": dict(zip("ABC", COLOURS, strict=True)), "answer_idx": "C"},
        {"options": ["A)red", "B)green", "C)blue"], "correct": "C"},
        {"Choices": str(COLOURS), "Answer": "2"},
        {"Choices": "['red' 'green' 'blue']", "Answer": 2.0},
        {"Choices": json.dumps(COLOURS), "Answer": 3},
        {"Choices": "red | green | blue", "Answer": "c"},
        {"A": "red", "B": "green", "C": "blue", "D": "", "answer": "C"},
        {"Option A": "red", "Option B": "green", "Option C": "blue", "Correct Option": "C"},
        {"choice_1": "red", "choice_2": "green", "choice_3": "blue", "answer": 3},
        {"ending0": "red", "ending1": "green", "ending2": "blue", "label": 2},
        {"question": LETTERED, "choices": COLOURS, "answer": 2},
    ],
)
def test_options_are_lettered_and_the_answer_becomes_its_letter(read, row):
    problem = read([{"question": "Sky?"} | row])[0]
    assert (problem.prompt, problem.reference) == (LETTERED, "C")


@pytest.mark.parametrize(
    ("options", "answers", "references", "doubted"),
    [
        (COLOURS, [1, 2, 0], ["B", "C", "A"], False),
        (COLOURS, [1, 2, 3], ["A", "B", "C"], False),
        (COLOURS, [1, 2], ["B", "C"], True),
        (["2", "4", "6"], [2, 6, 4], ["(A) 2", "(C) 6", "(B) 4"], False),
        (["2", "4", "6"], [2, 0, 1], ["C", "A", "B"], False),
        (COLOURS, ["Blue", "red"], ["(C) blue", "(A) red"], False),
        (COLOURS, ["A", "BC", "B"], ["A", "BC", "B"], False),
    ],
)
def test_the_whole_column_decides_how_an_answer_names_its_option(read, options, answers, references, doubted):
    problems = read([{"question": f"Q{answer}", "choices": options, "answer": answer} for answer in answers])
    assert [problem.reference for problem in problems] == references
    assert any("could be an index from 1" in note for note in problems.notes) == doubted


def test_an_index_past_the_options_is_a_bad_row(read):
    with pytest.raises(InputError, match="row 4: the answer '7' is not an index from 0 of 3 options"):
        read([{"question": "Sky?", "choices": COLOURS, "answer": answer} for answer in (0, 1, 2, 7)])


@pytest.mark.parametrize("term", ["math", "choice", "exact"])
def test_an_answer_that_is_an_options_text_pays_that_text_and_its_letter(read, term):
    problem = read([{"question": "Sky?", "choices": COLOURS, "answer": "blue"}])[0]
    replies = [Reply(problem, f"\\boxed{{{answer}}}") for answer in ("C", "blue", "B", "green")]
    assert [score.correct for score in Rewards(RewardOptions(rewards=term)).score(replies)] == [1, 1, 0, 0]


def test_options_follow_the_last_message_of_a_chat(read):
    row = {"prompt": [{"role": "user", "content": "Sky?"}], "choices": COLOURS, "answer": "C"}
    assert read([row])[0].messages == [{"role": "user", "content": LETTERED}]


@pytest.mark.parametrize("store", ["list", "parquet", "frame", "dataset", "table"])
def test_every_source_joins_columns_and_notices_text_that_is_left_out(read, store):
    row = {"passage": "It is noon.", "question": "Sky?", "choices": COLOURS, "answer": 2, "source": "a book of quizzes"}
    rows = [row | {"weather": "There are no clouds.", "explanation": "Short waves scatter more.", "rank": 4}]
    pq.write_table(table := pa.Table.from_pylist(rows), "a.parquet")
    stores = {"parquet": "a.parquet", "frame": pd.DataFrame(rows), "dataset": datasets.Dataset.from_list(rows)}
    problems = read((stores | {"list": rows, "table": table})[store], columns=())
    assert (problems[0].prompt, problems[0].columns) == (f"It is noon.\n\n{LETTERED}", {})
    assert list(problems.unseen) == ["weather"]
    assert "'There are no clouds.'" in problems.unseen["weather"]


def test_a_transform_applies_even_where_it_makes_the_prompt_column(read):
    data = datasets.Dataset.from_dict({"n": [3, 4]})
    squared = data.with_transform(
        lambda rows: {"prompt": [f"{n}²?" for n in rows["n"]], "answer": [n * n for n in rows["n"]]}
    )
    assert [(problem.prompt, problem.reference) for problem in read(squared)] == [("3²?", "9"), ("4²?", "16")]
    with pytest.raises(InputError, match="row 1: its transform raised KeyError"):
        read(data.with_transform(lambda rows: rows["m"]))


def test_the_advice_for_an_answer_of_several_parts_works(read):
    rows = [{"prompt": "List them.", "answer": {"primes": [2, 3], "count": 2}}]
    with pytest.raises(InputError, match=r"task\.answer_column.*own reward.*--no-answers"):
        read(rows)
    assert read(rows, answer_column="answer.count")[0].reference == "2"
    assert read(rows, need_reference=False)[0].columns["answer"]["primes"] == [2, 3]


def test_a_question_behind_millions_of_blank_lines_is_joined_and_does_not_hang(read):
    (problem,) = read([{"question": "\n" * 2_000_000 + "Sky?", "choices": COLOURS, "answer": "C"}])
    assert problem.prompt.endswith(LETTERED)
