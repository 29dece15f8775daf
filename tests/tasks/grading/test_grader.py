import json
import re
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solorl.errors import InputError
from solorl.tasks.grading import grade, judge

HERE = Path(__file__).parent
QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def hard_cases():
    """One parameter for each titled section of the file."""
    for section in (HERE / "hard_cases.txt").read_text(encoding="utf-8").split("\n\n# ")[1:]:
        title, *lines = section.strip().split("\n")
        yield pytest.param([(*line[2:].replace("¶", "\n").split(" ::: "), line[0] == "+") for line in lines], id=title)


def misgraded(cases):
    return [case for case in cases if grade(case[0], case[1]) is not case[2]]


def test_the_ninety_labelled_cases_are_right():
    cases = [(row["completion"], row["reference"], row["correct"]) for row in read_lines(HERE / "cases.jsonl")]
    assert len(cases) == 90
    assert misgraded(cases) == []


@pytest.mark.parametrize("cases", list(hard_cases()))
def test_hard_cases_are_right(cases):
    assert cases
    assert misgraded(cases) == []


def test_it_agrees_with_every_label_of_gsm8k_model_solutions(shared):
    cases = [
        (sample["solution"], row["ground_truth"], sample["is_correct"])
        for row in read_lines(shared / "data/gsm8k/model_solutions.jsonl")
        for sample in row.values()
        if isinstance(sample, dict)
    ]
    assert len(cases) == 2640
    assert misgraded(cases) == []


def test_a_thought_that_was_cut_off_holds_no_answer():
    assert judge(r"<think>maybe \boxed{44}", "44").prediction is None
    assert judge(r"maybe \boxed{44}", "44", thinking=True).prediction is None


def test_a_number_tried_on_the_way_is_not_the_answer():
    assert not grade("I tried 44 but settled on 46", "44")
    assert grade("I tried 44 but settled on 46", "46")


def test_leading_zeros_do_not_matter():
    assert grade(r"\boxed{58}", "058")


@pytest.mark.parametrize("gap", ["\n", " ", ". "])
@pytest.mark.parametrize("prose", ["That took 3 steps. ", "and so the story goes on ", "x"])
def test_prose_after_a_marker_does_not_hide_the_answer(gap, prose):
    assert grade("#### 61" + gap + (prose * 500)[:500], "61")


@pytest.mark.parametrize(
    ("answer", "reference"), [(r"\frac{1}{5^{40}}", r"\frac{1}{5^{41}}"), ("5x+y-2=0", "x-7y+9=0"), ("tops", "spot")]
)
def test_what_fools_math_verify_is_wrong(answer, reference):
    result = judge(rf"\boxed{{{answer}}}", reference)
    assert (result.correct, result.prediction, result.error) == (False, answer, None)


@pytest.mark.parametrize("reference", ["", "  ", None, "null", "proof", "notfound", float("nan")])
def test_an_unusable_reference_is_never_matched(reference):
    assert not grade(rf"\boxed{{{reference}}}", reference)


@pytest.mark.parametrize("reference", [0.00001, 1e-5, Fraction(1, 100_000), Decimal("1E-5"), np.float64(1e-5)])
def test_a_reference_may_be_a_number(reference):
    assert grade(r"\boxed{10^{-5}}", reference)
    assert grade(r"\boxed{0}", 0)


@pytest.mark.parametrize(
    "reference",
    [np.array([0.1], np.float32), np.array([["1/10"]], object), np.array(b"0.1"), np.str_(".1"), [0.1], ("0.1",)],
    ids=repr,
)
def test_an_array_or_list_of_one_stands_for_its_member(reference):
    assert grade(r"\boxed{\frac{1}{10}}", reference)
    assert not grade(r"\boxed{\frac{1}{11}}", reference)


@pytest.mark.parametrize("reference", [np.array([1, 2]), {"value": 1}, 10**5000], ids=["array", "mapping", "huge"])
def test_what_is_not_one_reference_is_refused(reference):
    with pytest.raises(InputError, match="reference"):
        grade("1", reference)


@QUICK
@given(st.integers(1, 10**4), st.integers(1, 999))
def test_a_fraction_equals_its_float_and_its_ten_decimals(numerator, denominator):
    for reference in (numerator / denominator, f"{numerator / denominator:.10f}"):
        assert grade(f"{numerator}/{denominator}", reference)
        assert not grade(f"{numerator * 1000 + 1}/{denominator * 1000}", reference)


def test_an_escape_for_half_a_character_leaves_a_prediction_that_can_be_stored():
    assert judge(r'\boxed{["a\ud83d"]}', '["a"]').prediction.encode() == b"a?"


def test_a_completion_that_is_not_text_is_refused():
    with pytest.raises(InputError, match="as text, not list"):
        grade([{"role": "assistant", "content": "5"}], "5")


def test_model_text_is_never_run(tmp_path):
    trace = tmp_path / "ran"
    for code in (f"open('{trace}','w')", rf"\text{{__import__('os').mkdir('{trace}')}}+x"):
        assert not grade(rf"\boxed{{{code}}}", "x+1")
    assert not trace.exists()


@pytest.mark.parametrize("piece", ["{", "}", "{}", "9", "1,", r"\boxed{", "<think>", "####", " ", "$", "answer is "])
def test_an_answer_is_found_beside_a_megabyte_of_noise(piece):
    noise = piece * (1_000_000 // len(piece))
    assert not grade(noise, "7")
    assert not grade(rf"\boxed{{{noise}}}", "7")
    assert grade(noise + r"</think> \boxed{7}", "7")
    assert grade(r"\boxed{7} " + noise, "7")


@QUICK
@given(
    st.integers(-(10**40), 10**40), st.sampled_from([r"\boxed{%s}", "#### %s", "The answer is %s.", "I get %s cats."])
)
def test_an_integer_equals_itself_and_not_its_neighbour(number, form):
    for written in (f"{number}", f"{number:,}", f"{number}.00"):
        assert grade(form % written, number)
        assert not grade(form % written, number + 1)


@QUICK
@given(st.fractions(), st.fractions(), st.integers(1, 99))
def test_fractions_are_equal_exactly_when_their_values_are(first, second, scale):
    completion = rf"\boxed{{\dfrac{{{first.numerator * scale}}}{{{first.denominator * scale}}}}}"
    assert grade(completion, first)
    assert grade(completion, second) == (first == second)


PIECES = re.split(
    " +",
    r"\boxed{ \boxed \text{ \frac \sqrt \pm \cup \{ \} \\ \begin{pmatrix} \end{pmatrix} "
    r"& { } ( ) [ ] $ ^ _ ! % , . = < - / "
    r"#### Answer: <think> </think> or cm million 0 1 25 000 e x \overline{ \approx ² ½ ٣ \circ",
)
NOISE = st.lists(st.sampled_from([*PIECES, " ", "\n"]) | st.characters(), max_size=12).map("".join)


@settings(QUICK, max_examples=300)
@given(NOISE, NOISE)
def test_any_text_gives_a_verdict(completion, reference):
    for text in (completion, rf"\boxed{{{completion}}}", f"The answer is {completion}"):
        for expected in (reference, "25"):
            result = judge(text, expected)
            assert result.correct is False or (result.correct is True and result.prediction)


@QUICK
@given(NOISE)
def test_nothing_before_the_last_box_or_inside_a_thought_matters(noise):
    assert judge(noise + r"</think>\boxed{7}", "7").prediction == "7"
    assert judge("<think>" + noise.replace("</think>", ""), "7").prediction is None
