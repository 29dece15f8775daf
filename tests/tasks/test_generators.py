import re

import pytest

from solorl.errors import InputError
from solorl.records import fingerprint
from solorl.tasks import generators
from solorl.tasks.generators import generate


def test_largest_shares_no_set_of_numbers_between_train_and_eval():
    sets = []
    for rows in generate("largest", None, None):
        numbers = [[int(number) for number in re.findall(r"\d+", row["question"])] for row in rows]
        assert all(2 <= len(set(each)) == len(each) <= 5 and max(each) < 100 for each in numbers)
        assert [row["answer"] for row in rows] == [str(max(each)) for each in numbers]
        sets.append(set(map(frozenset, numbers)))
    assert not sets[0] & sets[1]


def test_arithmetic_has_right_answers_and_holds_problems_out():
    train, held_out = generate("arithmetic", None, None)
    assert not {row["question"] for row in train} & {row["question"] for row in held_out}
    for row in held_out:
        first, sign, second = re.fullmatch(r"What is (\d+) (.) (\d+)\?", row["question"]).groups()
        assert int(row["answer"]) == {"+": int.__add__, "-": int.__sub__, "*": int.__mul__}[sign](
            int(first), int(second)
        )


@pytest.mark.parametrize(("name", "digest"), [("largest", "4d664300885db005"), ("arithmetic", "19e25ea0aec25107")])
def test_the_problems_behind_published_figures_do_not_change(name, digest):
    assert fingerprint(generate(name, None, None)) == digest


def test_a_smaller_size_gives_the_first_of_the_same_problems():
    (train, held_out), (more_train, more_held_out) = generate("largest", 10, 5), generate("largest", 20, 10)
    assert (train, held_out) == (more_train[:10], more_held_out[:5])


def test_asking_for_more_held_out_problems_than_exist_is_refused(monkeypatch):
    monkeypatch.setattr(generators, "_MOST_MISSES", 200)
    with pytest.raises(InputError, match=r"task\.eval_size: arithmetic has only about"):
        generate("arithmetic", 1, 10**9)
