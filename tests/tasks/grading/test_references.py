import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solorl.tasks.grading import reference_answer


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        ("3 * 400 = <<3*400=1200>>1,200\n#### 1,200", "1,200"),
        (r"First $\boxed{3}$, then $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
        (r"So $x = \boxed 2$.", "2"),
        (r"They are $\boxed{1}$, $\boxed{3}$ and $\boxed{8}$.", "1, 3, 8"),
        (r"So $x = \boxed{2}$ and $y = \boxed{2}$.", "x = 2, y = 2"),
        (r"See the diagram, which gives $\boxed{5}$ or, counting again, $\boxed{5}$.", "5"),
        (r"So $\boxed{\{1, 2\}}$.", r"\{1, 2\}"),
        ("9 * 2 = 18\nA: 18", "18"),
        ("France has one capital.\n#### Paris", "Paris"),
        (" 7\r\n", "7"),
    ],
)
def test_a_solution_gives_its_final_answer(solution, answer):
    assert reference_answer(solution) == answer


@pytest.mark.parametrize("answer", ["033", "Paris", "(1, 2)", "0", "-1", "Na", "Apollo 11", r"\text{none}", "3 + 4i"])
def test_a_bare_answer_stays_as_it_is(answer):
    assert reference_answer(answer) == answer


@pytest.mark.parametrize(
    "text",
    [None, "", " \n", "null", "None", "NaN", "N/A", "Proof", "notfound", "?", "a\n####", r"\boxed{}", r"\boxed{1"],
)
def test_an_unusable_reference_gives_none(text):
    assert reference_answer(text) is None


@pytest.mark.parametrize(
    "text",
    [
        "See Figure 3.",
        "see solution",
        "(see above)",
        r"\text{See the attached graph}",
        "Refer to the table on page 12",
        "As shown in the picture",
        "Answers will vary.",
        "Left as an exercise",
        "Proof omitted",
        "Look at the sketch",
        "Draw the line.\nAnswer: see below",
        "\u89c1\u89e3\u6790",
    ],
)
def test_a_reference_that_points_elsewhere_gives_none(text):
    assert reference_answer(text) is None


@pytest.mark.parametrize(
    "answer", ["see", "See you later", "none of the above", "below", "the Holy See", "check the back door"]
)
def test_words_that_a_pointer_also_has_stay_an_answer(answer):
    assert reference_answer(answer) == answer


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from([r"\boxed{", r"\boxed ", "}", "####", "Answer:", "\n", ".", "1"]) | st.characters()))
def test_reading_a_reference_twice_changes_nothing(pieces):
    answer = reference_answer("".join(pieces))
    assert reference_answer(answer) == answer
