import gzip

import pytest
import zstandard

from solorl.errors import InputError

WESTERN = [
    *(
        "£5 + £3",
        "3 \xd7 4 ÷ 2",
        "½ + ¼",
        "€",
        "90°",
        "x² + y²",
        "“x” \u2013 y…",
        "Größe der Übung",
        "¿Cuántos años?",
        "É",
    ),
    *(
        "Où est l\u2019élève ?",
        "Hvor mange æbler på øen?",
        "Quantas maçãs são?",
        "Paljonko on äöää",
        "5 µm ± 2",
        "a\xa0b",
    ),
]
OTHERS = ["2\xd73÷4≤5≠6", "a\u200bb\u200b", "┌─┐│└┘", "😀🎉", "二加二等于几", "Сколько будет"]
FORMS = {
    "a.csv": "question,answer\n{},4\n",
    "b.csv": "question,answer\n{},44\n",
    "a.jsonl": '{{"question": "{}", "answer": 1}}\n',
}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_one_short_row_of_signs_or_accents_is_read_as_written(read, encoding):
    texts = WESTERN if encoding == "cp1252" else WESTERN + OTHERS
    for name, form in FORMS.items():
        assert [read(name, form.format(text).encode(encoding))[0].prompt for text in texts] == texts


def test_windows_1252_is_noted_with_a_word_to_judge_it_by(read):
    assert "'mo¿e'" in read("a.csv", "question,answer\nIle może,4\n".encode("cp1250")).notes[0]
    assert read("a.csv", encoding="cp1250")[0].prompt == "Ile może"


def test_a_byte_order_mark_outranks_the_setting(read):
    for encoding in ("utf-8-sig", "utf-16"):
        assert (
            read("a.csv", "question,answer\nQ,1\n答えは何,4\n".encode(encoding), encoding="cp1251")[1].prompt
            == "答えは何"
        )


def test_a_stray_byte_before_the_first_accent_costs_one_row(read):
    problems = read("a.csv", b"question,answer\ncaf\xe9,1\n" + "thé,2\n".encode(), skip_invalid=True)
    assert ([problem.prompt for problem in problems], problems.skipped) == (["thé"], 1)


def test_a_row_that_names_an_encoding_does_not_set_it(read):
    assert read("a.csv", "question,answer\n<meta charset=cp1252> é,1\n")[0].prompt.endswith(" é")


def test_bytes_that_are_no_text_are_refused(read):
    with pytest.raises(InputError, match="not a text file"):
        read("a.csv", bytes(range(256)) * 9)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.csv.zst"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstandard.compress])
def test_the_content_and_not_the_name_tells_the_compression(read, name, pack):
    assert read(name, pack("question,answer\ncafé,1\n".encode()))[0].prompt == "café"


def test_a_stray_byte_in_another_columns_name_reaches_no_reward(read):
    problem = read("a.csv", b"question,answer,ann\xe9e\n" + "thé ou café,2,1999\n".encode())[0]
    assert problem.columns == {"answer": "2", "ann?e": "1999"}
