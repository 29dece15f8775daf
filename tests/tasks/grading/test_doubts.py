import pytest

from solorl.tasks.files import load_problems
from solorl.tasks.files.options import FileOptions

LETTERED = "Which is a metal? (A) neon (B) tin (C) salt"


def notes(question, answer):
    rows = [{"question": "What is 20 + 20?", "answer": "40"}, {"question": question, "answer": answer}]
    return load_problems(rows, FileOptions()).notes


@pytest.mark.parametrize(
    ("question", "answer", "doubt"),
    [
        ("Find both.", r"The least is $\boxed{3}$. The greatest is $\boxed{30}$.", "boxes other results"),
        (LETTERED, 0, "index"),
        (LETTERED, "3", "index"),
        ("Which city?", '["NYC", "New York"]', "list"),
        ("What is the loss?", "(4)", "minus"),
        ("How long?", "np.linalg.norm([3, 4])", "code"),
        ("What share?", "0.166667", "rounded"),
    ],
)
def test_a_reference_with_two_readings_is_reported_with_its_row(question, answer, doubt):
    (note,) = notes(question, answer)
    assert "row 2: " in note
    assert doubt in note


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Find both.", r"They are $\boxed{3}$ and $\boxed{30}$."),
        ("How many?", r"Counting gives $\boxed{8}$. A second way also gives $\boxed{ 8 }$."),
        (LETTERED, "B"),
        (LETTERED, "7"),
        ("A train goes from A. It stops at C. How often does it stop?", "1"),
        ("Which city?", '["NYC"]'),
        ("What is the loss?", "(40)"),
        ("How long?", "np.sqrt(2)"),
        ("What share?", "0.16666667"),
        ("What share?", "0.0000001"),
    ],
)
def test_a_plain_reference_is_not(question, answer):
    assert notes(question, answer) == []
