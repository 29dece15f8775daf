"""Prompts fit the model's chat template and the data's layout, and what cannot be made to fit is said."""

import json
import logging
from pathlib import Path

import datasets
import pytest

import solorl
from solorl.errors import InputError
from solorl.models.settings import ModelSettings
from solorl.recipes.loading import load_recipe
from solorl.tasks.chat import Chat
from solorl.tasks.prepared import PreparedTask
from solorl.tasks.settings import TaskSettings
from solorl.training.setup import prepare_task
from tests import runs, tiny

INST = "<s>{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else '' }}{% endfor %}"
ASKED = "<|im_start|>user\nHalf of 8?<|im_end|>\n"
OPENING = "<|im_start|>assistant\n"
QUESTION = {"role": "user", "content": "Half of 8?"}


def prepared(model, rows, columns=(), **task):
    rows = [{"answer": "4"} | row for row in rows]
    return PreparedTask(TaskSettings(train=rows, eval=rows, **task), ModelSettings(name=model), 4, columns)


def first(model, row, **task):
    made = prepared(model, [row], **task)
    return made.shown(made.train[0])


def rendered(template, messages):
    chat = Chat(tiny.tokenizer(template))
    return chat.tokenizer.decode(chat.encode(messages)[0])


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        (ASKED + OPENING, ASKED + OPENING),
        (ASKED + OPENING.strip(), ASKED + OPENING),
        (ASKED, ASKED + OPENING),
        (ASKED + OPENING + "It is", ASKED + OPENING + "It is"),
        (f"<|im_start|>system\nHi<|im_end|>\n{ASKED}", f"<|im_start|>system\nHi<|im_end|>\n{ASKED}{OPENING}"),
    ],
)
def test_a_prompt_in_the_models_template_is_sent_once(tiny_model, written, sent):
    made = prepared(tiny_model, [{"prompt": written}, {"prompt": "Why <|im_end|>?"}])
    assert list(made.prompt(made.train[0]).ids) == tiny.tokenizer().encode(sent)
    assert made.prompt(made.train[1]).ids.count(2) == 1


def test_a_template_without_special_tokens_is_recognised_too():
    for text in ("<s>[INST] Half? [/INST]", "Half?"):
        assert rendered(INST, [{"role": "user", "content": text}]) == "<s>[INST] Half? [/INST]"


@pytest.mark.parametrize(
    ("written", "task", "message"),
    [
        (ASKED, {"system": "Be brief."}, "task.system has no place"),
        (f"{ASKED}{OPENING}4<|im_end|>", {}, "finished reply"),
    ],
)
def test_a_templated_prompt_that_cannot_be_sent_is_refused_by_row(tiny_model, written, task, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        prepared(tiny_model, [{"prompt": "Plain?"}, {"prompt": written}], **task)


def test_a_prompt_in_another_models_template_is_reported(tiny_model):
    made = prepared(tiny_model, [{"prompt": "A long and plain question?"}, {"prompt": "[INST] Hi [/INST]"}])
    assert any("row 2: the prompt seems to be in a chat template" in note for note in made.notes)


def test_a_closing_assistant_message_is_continued_and_starts_the_graded_reply(tiny_model):
    made = prepared(tiny_model, [{"prompt": [QUESTION, {"role": "assistant", "content": "So \\boxed"}]}], prefill="{")
    assert made.shown(made.train[0]) == ASKED + OPENING + "So \\boxed{"
    reply = made.reply(made.prompt(made.train[0]), (*tiny.tokenizer().encode("4}"), 2), True)
    assert (reply.text, made.rewards.score([reply])[0].reward) == ("So \\boxed{4}", 1)


def test_a_thought_that_the_template_and_the_message_both_open_is_opened_once():
    text = rendered(tiny.TEMPLATE + "<think>\n", [QUESTION, {"role": "assistant", "content": "<think>Well"}])
    assert text == ASKED + OPENING + "<think>Well"


def test_a_system_message_that_the_template_drops_goes_before_the_question():
    assert (
        rendered(INST, [{"role": "system", "content": "Rhyme."}, QUESTION]) == "<s>[INST] Rhyme.\n\nHalf of 8? [/INST]"
    )
    with pytest.raises(InputError, match="leaves out message 2, whose role is tool"):
        rendered(INST, [QUESTION, {"role": "tool", "content": "4"}])


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used_even_if_it_wants_parts(tmp_path, file):
    model = tiny.save(tmp_path, template=None)
    template = tiny.TEMPLATE.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    (tmp_path / file).write_text(json.dumps({"chat_template": template}))
    assert first(model, {"prompt": [QUESTION]}) == ASKED + OPENING


def test_each_row_may_have_its_own_template_options_and_system_prompt(tmp_path):
    model = tiny.save(tmp_path, template=tiny.TEMPLATE + "{{ effort | default('-') }}")
    cells = [{"effort": "low<|im_end|>"}, '{"effort": "high"}', {"effort": None, "efort": 1}]
    made = prepared(model, [{"prompt": [QUESTION], "chat_template_kwargs": cell} for cell in cells])
    assert [made.shown(row).partition(OPENING)[2] for row in made.train] == ["low<|im_end|>", "high", "-"]
    assert made.prompt(made.train[0]).ids.count(2) == 1
    assert any("row 3: chat_template_kwargs sets 'efort'" in note for note in made.notes)
    assert first(model, {"prompt": "Q", "System Prompt": "Be brief."}).startswith("<|im_start|>system\nBe brief.")
    assert "metric" not in first(model, {"prompt": "Q", "system": "metric"})


@pytest.mark.parametrize(("cell", "message"), [({"chat_template": "{{ 7 }}"}, "no option"), ("yes", "a JSON object")])
def test_template_options_are_only_options(tiny_model, cell, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        prepared(tiny_model, [{"prompt": "Q", "chat_template_kwargs": cell}])


@pytest.mark.parametrize(
    ("turn", "stops"),
    [
        ("{{ m.role }}: {{ m.content }}\n<s>", (0, 2)),
        ("<|im_start|>{{ m.role }}: {{ m.content }}", (1, 2)),
        ("{{ m.role }}: {{ m.content }}<s><|im_end|>", (2,)),
        ("{{ m.role }}: {{ m.content }}\n", (2,)),
    ],
)
def test_a_reply_stops_where_the_template_ends_a_turn(tmp_path, turn, stops):
    model = tiny.save(tmp_path, template="{% for m in messages %}" + turn + "{% endfor %}")
    assert prepared(model, [{"prompt": "Q"}]).stop_ids == stops


def test_an_exported_model_stops_there_too(tmp_path):
    model = tiny.save(tmp_path / "model", template=tiny.TEMPLATE.replace("<|im_end|>", "<s>"))
    solorl.train(runs.recipe(model, steps=1), tmp_path / "run", quiet=True)
    exported = solorl.export(tmp_path / "run", tmp_path / "merged")
    assert json.loads((exported / "generation_config.json").read_text())["eos_token_id"] == [0, 2]


def test_a_token_without_an_embedding_is_named_with_its_row_and_harmless_where_unused(tmp_path):
    model, tokenizer = tiny.save(tmp_path), tiny.tokenizer()
    tokenizer.add_tokens(["[GAP]"])
    tokenizer.save_pretrained(tmp_path)
    rows = [{"prompt": "A rather long first question?"}, {"prompt": "[GAP]?"}]
    assert len(prepared(model, rows[:1]).train) == 1
    with pytest.raises(InputError, match=r"row 2: .*'\[GAP\]', for which the model has no embedding"):
        prepared(model, rows)


@pytest.mark.parametrize("file", ["tokenizer.json", "config.json"])
def test_a_git_lfs_pointer_is_named(tmp_path, file):
    model = tiny.save(tmp_path)
    (tmp_path / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n")
    with pytest.raises(InputError, match=f"{file} is a Git LFS pointer.*git lfs pull"):
        prepared(model, [{"prompt": "Q"}])


def test_a_huge_prompt_is_refused_or_skipped_without_being_encoded(tiny_model, monkeypatch):
    sizes, tokenize = [], Chat.tokenize
    monkeypatch.setattr(Chat, "tokenize", lambda chat, text, **options: sizes.append(len(text)) or tokenize(chat, text))
    rows = [{"prompt": "Q"}, {"prompt": "word " * 2_000_000}]
    with pytest.raises(InputError, match="row 2: the prompt's 10,000,000 characters"):
        prepared(tiny_model, rows)
    assert len(prepared(tiny_model, rows, skip_invalid=True).train) == 1
    assert max(sizes) <= 100_000


@pytest.mark.parametrize("held_out", ["test", "validation"])
def test_the_splits_of_a_dataset_dict_are_used(tiny_model, held_out):
    parts = {"train": runs.problems(9), held_out: runs.problems(12)[9:]}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()})
    made = prepare_task(load_recipe({"model.name": tiny_model, "task": {"train": splits}}))
    assert (len(made.train), [problem.reference for problem in made.eval]) == (9, ["90", "110", "132"])


def by_rubric(completions, **columns):
    return [float(word in text) for word, text in zip(columns["rubric"], completions, strict=True)]


def test_text_that_neither_the_prompt_nor_a_reward_uses_is_reported(tiny_model):
    rows = [{"prompt": "Who?", "setting": "Ann is in the room.", "rubric": "names the right person", "group": "a b c"}]
    notes = " ".join(prepared(tiny_model, rows, columns=["group"], rewards=by_rubric).notes)
    assert [f"column '{name}'" in notes for name in ("setting", "rubric", "group")] == [True, False, False]
    assert "'rubric'" in " ".join(prepared(tiny_model, rows).notes)
    assert "'setting'" not in " ".join(prepared(tiny_model, rows, template="{setting} {prompt}").notes)


@pytest.mark.parametrize(
    ("term", "good", "bad"), [("first_integer", "4", "2.5"), ("choice", "B", "Paris"), ("math", "4", "x" * 6000)]
)
def test_a_row_that_can_never_be_paid_is_reported(tiny_model, term, good, bad):
    rows = [{"prompt": f"Q{number}", "answer": bad if number == 150 else good} for number in range(1, 200)]
    (note,) = [note for note in prepared(tiny_model, rows, rewards=term).notes if "can be paid" in note]
    assert note.startswith(f"the list, row 150: no reply can be paid, since the term {term}")


def test_a_task_that_writes_its_prompts_gets_no_column_twice(tiny_model):
    class Reader(solorl.Task):
        def prompt(self, problem):
            return f"{problem.columns['context']} {problem.prompt}"

    assert first(tiny_model, {"question": "Who?", "context": "Ann came."}, type=Reader).count("Ann came.") == 1


def test_training_first_shows_a_prompt(tiny_model, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "solorl"):
        solorl.train(runs.recipe(tiny_model, steps=1), tmp_path)
    assert "as the model will see it:\n  | <|im_start|>user\n  | What is " in caplog.records[0].getMessage()


@pytest.mark.parametrize("cause", ["facts or options from other columns", "stops where the chat template ends"])
def test_a_run_from_before_an_adaptation_names_it_and_can_resume_as_it_began(tmp_path, cause):
    template = tiny.TEMPLATE.replace("<|im_end|>", "<s>") if "stops" in cause else tiny.TEMPLATE
    rows = [row | ({} if "stops" in cause else {"context": "Use whole numbers."}) for row in runs.problems()]
    recipe, run = runs.recipe(tiny.save(tmp_path / "model", template=template), task__train=rows), tmp_path / "run"
    solorl.train(recipe, run, ["steps=1", "task.adapt_prompts=false"], quiet=True)
    assert not any("adapt" in key for key in json.loads(Path(run, "manifest.json").read_text())["identity_parts"])
    with pytest.raises(InputError, match=rf"{cause}.*Set task\.adapt_prompts = false"):
        solorl.train(recipe, run, ["steps=2"], quiet=True)
    assert solorl.train(recipe, run, ["steps=2", "task.adapt_prompts=false"], quiet=True).summary["steps"] == 2


@pytest.mark.parametrize("name", ["largest", "arithmetic"])
def test_a_built_in_task_gives_no_cause_for_a_note(tiny_model, name):
    made = prepare_task(load_recipe({"model.name": tiny_model, "task.name": name}))
    assert (made.notes, made.adaptations) == ([], [])
