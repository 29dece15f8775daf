import numpy as np
import pytest

from solorl.errors import InputError
from solorl.experiments.scores import Scores, pair, read_scores

EXPECTED = {"7": 1.0, "é8": 0.0, "9": 0.25}
CSV = "item_id,value\n7,1\né8,0\n9,0.25\n"
JSONL = '{"item_id": 7, "value": true}\n{"item_id": "é8", "value": false}\n{"item_id": 9.0, "value": "0.25"}\n'


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_scores(tmp_path / name)

    return write_and_read


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.jsonl", JSONL, "utf-8"),
        ("a.jsonl", JSONL.replace("\n", "\r\n\r\n"), "utf-16"),
        ("a.jsonl", JSONL.replace("item_id", "Item_ID"), "utf-8-sig"),
        ("a.csv", CSV, "utf-8"),
        ("a.csv", CSV.replace("7,", "7.0,"), "utf-8-sig"),
        ("a.csv", CSV, "cp1252"),
        ("a.txt", CSV.replace(",", "\t"), "utf-16"),
        ("a.CSV", "Item ID;VALUE\r\n7;TRUE\r\né8;False\r\n9;0,25\r\n", "utf-8"),
        ("a.csv", 'item_id,value\n7,1\né8,0\n9,"0,250"\n', "utf-8"),
        ("a.csv", "Results of Monday,,\n,,\nnote, value ,item_id\nx, 100% , 7\n,,\ny,0%,é8\nz,25%,9\n", "utf-8"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, name, text, encoding):
    assert read(name, text, encoding).values == EXPECTED


def test_ids_that_only_look_like_the_same_number_stay_apart(read):
    assert list(read("a.csv", "item_id,value\n1.1,1\n1.10,0\n01,1\n1,0\n").values) == ["1.1", "1.10", "01", "1"]


def test_the_evaluator_is_kept(read):
    assert read("a.csv", "item_id,value,evaluator_id\n1,1,abc\n2,0,\n").evaluator_id == "abc"
    assert read("b.csv", CSV).evaluator_id is None


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV + "7,0\n", r"a.csv, \w+ 5: item '7' is repeated"),
        ("a.jsonl", JSONL + '{"item_id": "7", "value": 1}\n', r"a.jsonl, \w+ 4: item '7' is repeated"),
        ("a.csv", CSV + "q,n/a\n", "item 'q' has the value 'n/a'"),
        ("a.csv", CSV + "q,nan\n", "item 'q' has the value 'nan'"),
        ("a.csv", CSV + "q,1_0\n", "item 'q' has the value '1_0'"),
        ("a.csv", CSV + "q,1e999\n", "item 'q' has the value '1e999'"),
        ("a.csv", "item_id;value\nq;1,200\n", "may mark decimals or thousands"),
        ("a.csv", "item_id;value\np;0,5\nq;1.200\n", "may mark decimals or thousands"),
        ("a.csv", CSV + "q,\n", "item 'q' has no value"),
        ("a.csv", CSV + "q,0,5\n", r"a.csv, \w+ 5"),
        ("a.csv", CSV + ",1\n", r"a.csv, \w+ 5: the item_id is empty"),
        ("a.jsonl", JSONL + '{"item_id": "q", "value": null}\n', "item 'q' has no value"),
        ("a.jsonl", JSONL + '{"item_id": "q", "value": [1]}\n', r"item 'q' has the value '\[1\]'"),
        ("a.jsonl", JSONL + '{"item_id": "q", "value": NaN}\n', "item 'q' has the value 'nan'"),
        ("a.jsonl", JSONL + '{"item_id": "q", "val', r"a.jsonl, \w+ 4"),
        ("a.jsonl", '{"item_id": 1, "accuracy": 1}\n', "'value'.*accuracy"),
        ("a.csv", "name,accuracy\n1,1\n", "'item_id'.*'name', 'accuracy'"),
        ("a.csv", "item_id,value,value\n1,1,0\n", "(?i)a.csv.*value"),
        ("a.csv", "item_id,value,evaluator_id\n1,1,x\n2,1,y\n", "'y'.*'x'"),
        ("a.csv", "item_id,value\n", "a.csv"),
        ("a.jsonl", "", "a.jsonl"),
    ],
)
def test_a_bad_file_is_refused_by_name(read, name, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(name, text)
    assert "task." not in str(refusal.value)


def test_what_reading_left_out_or_guessed_is_noted(read):
    scores = read("a.csv", CSV + "Total,1.25\n", "cp1252")
    assert scores.values == EXPECTED
    assert [("Windows-1252" in note, "totals" in note, "task." in note) for note in scores.notes] == [
        (True, False, False),
        (False, True, False),
    ]


def test_parquet_and_xlsx_read_as_csv_does(tmp_path):
    import openpyxl
    import pyarrow.parquet

    columns = {"item_id": [7, 8], "value": [True, False], "evaluator_id": ["e", "e"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    for row in [list(columns), *zip(*columns.values(), strict=True)]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    for name in ("a.parquet", "a.xlsx"):
        scores = read_scores(tmp_path / name)
        assert (scores.values, scores.evaluator_id) == ({"7": 1, "8": 0}, "e")


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv"):
        read_scores(tmp_path / "absent.csv")
    with pytest.raises(InputError, match=r"eval\.jsonl"):
        read_scores(tmp_path)


def test_items_pair_by_id_and_not_by_position():
    ids = [str(number) for number in range(50)]
    first = {item: int(item) / 100 for item in ids}
    second = {item: int(item) / 100 + 0.5 for item in np.random.default_rng(0).permutation(ids)}
    table = pair({"a": [Scores("a", first)], "b": [Scores("b", second)]}, (0, 1))
    np.testing.assert_allclose(table[1] - table[0], np.full((1, 50), 0.5))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Scores("b", {"1": 1}), "b is missing 1 of the items in a: '2'"),
        (Scores("b", dict.fromkeys("123456789", 1)), "a is missing 7 of the items in b: '3', .* and 2 more"),
        (Scores("b", {"1": 1, "2": 1}, "lenient"), "a has evaluator_id 'strict' and b has 'lenient'"),
        (Scores("b", {"1": 1, "2": 80}), "b, item '2': the value 80 is outside the bounds"),
        (Scores("b", {"1": 1, "2": float("nan")}), "b, item '2': the value is not a finite number"),
        (Scores("b", {}), "b has no scores"),
    ],
)
def test_runs_that_do_not_match_are_refused_by_name(other, message):
    with pytest.raises(InputError, match=message):
        pair({"a": [Scores("a", {"1": 1, "2": 0}, "strict")], "b": [other]}, (0, 1))


def test_arms_need_the_same_number_of_seeds():
    with pytest.raises(InputError, match="a has 1, b has 2"):
        pair({"a": [Scores("a", EXPECTED)], "b": [Scores("b0", EXPECTED), Scores("b1", EXPECTED)]}, (0, 1))


def test_one_file_under_two_names_is_not_two_seeds(read, tmp_path):
    first, copy = read("a.csv", CSV), read("b.csv", CSV)
    (tmp_path / "link.csv").hardlink_to(tmp_path / "a.csv")
    assert pair({"arm": [first, copy]}, (0, 1)).shape == (1, 2, 3)
    with pytest.raises(InputError, match=r"link\.csv is given twice for arm"):
        pair({"arm": [first, read_scores(tmp_path / "link.csv")]}, (0, 1))
