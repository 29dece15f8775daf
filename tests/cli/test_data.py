import json
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from solorl.cli.data import data
from solorl.errors import InputError


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(data)

    def run(content, *arguments):
        Path("a.csv").write_text(content, encoding="utf-8")
        return CliRunner().invoke(app, ["a.csv", *arguments], catch_exceptions=False)

    return run


def test_json_has_one_line_a_problem_and_notes_go_to_standard_error(run):
    result = run("question,answer\né\u2028?,033\né\u2028?,033\n", "--json")
    line = {"prompt": [{"role": "user", "content": "é\u2028?"}], "reference": "033"}
    assert [json.loads(text) for text in result.stdout.splitlines()] == [line, line]
    assert "Duplicates" in result.stderr
    assert run(result.stdout, "--json").stdout == result.stdout


def test_the_summary_shows_columns_counts_problems_and_doubts(run):
    shown = run("Problem,Solution,level\nA,#### 7,1\nB,,2\n", "--skip-invalid").stdout
    for part in ("from 'Problem'", "from 'Solution'", "Problems: 1. Rows skipped: 1.", "'level'", "reference  7"):
        assert part in shown
    assert "Note: a.csv, row 3: skipped, because the answer is empty." in shown


def test_users_text_stays_text(run):
    shown = run("question,answer,\x1b[2J\n[bold]x[/oops] \x1b[31m,1,2\n").stdout
    assert r"[bold]x[/oops] \x1b[31m" in shown
    assert "\x1b" not in shown


def test_reading_keys_come_as_flags_or_overrides(run):
    result = run("q;a\nQ;1,200\n", "--prompt-column", "q", "task.answer_column=a", 'task.decimal=","', "--json")
    assert json.loads(result.stdout)["reference"] == "1.200"
    assert json.loads(run("prompt\nQ\n", "--no-answers", "--json").stdout)["reference"] is None


@pytest.mark.parametrize(
    ("argument", "message"),
    [("task.colum=x", "task.prompt_column"), ("task.encoding=klingon", "task.encoding: "), ("--json", "a.csv, row 2")],
)
def test_bad_input_names_the_key_or_row(run, argument, message):
    with pytest.raises(InputError, match=message):
        run("question,answer\nQ,\n", argument)


def test_a_template_shows_the_joined_prompt_and_a_bad_one_is_named(run):
    content = "Body,Question,Answer\nTom has 3.,How many?,3\n"
    shown = run(content, "task.template={Body} {Question}").stdout
    assert "prompt from 'Body', 'Question', answer from 'Answer'" in shown
    assert "Tom has 3. How many?" in shown
    assert "'Body' holds text that is not in the prompt" in run(content, "--prompt-column", "Question").stdout
    with pytest.raises(InputError, match=r"task\.template: the \{ at character 1 has no partner"):
        run(content, "task.template={Body {Question}")


def test_a_recipe_shows_whole_prompts_in_the_models_template_and_what_is_wrong(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    long = "Count on. " * 60
    Path("a.csv").write_text(f"question,answer,hint\n{long}End?,2.5,think of two halves\nNext?,3,\n")
    Path("r.toml").write_text(f"model.name = '{tiny_model}'\ntask = {{ train = 'a.csv', eval = 'a.csv' }}\n")
    app = typer.Typer()
    app.command()(data)
    arguments = ["r.toml", "task.rewards=first_integer", "task.prefill=It is"]
    shown = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert f"  | {long}End?<|im_end|>\n  | <|im_start|>assistant\n  | It is\n  reference  2.5" in shown
    assert "row 2: the column 'hint' holds text" in shown
    assert "row 2: no reply can be paid" in shown
    lines = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout.splitlines()
    assert json.loads(lines[1])["text"] == "<|im_start|>user\nNext?<|im_end|>\n<|im_start|>assistant\nIt is"


def test_json_holds_a_rows_system_prompt(run):
    line = json.loads(run("system,question,answer\nBe brief.,Q,1\n", "--json").stdout)
    assert [message["content"] for message in line["prompt"]] == ["Be brief.", "Q"]
