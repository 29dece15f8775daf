import re
from typing import ClassVar

import pytest

import solorl
from solorl.backends.local.settings import LocalSettings
from solorl.backends.protocol import Sample
from solorl.errors import InputError
from solorl.models.settings import ModelSettings
from solorl.store.journal import Journal
from solorl.tasks.prepared import PreparedTask
from solorl.tasks.settings import TaskSettings
from tests import runs, tiny


def workload(model, max_tokens=4, **task):
    return PreparedTask(TaskSettings(**task), ModelSettings(name=model), max_tokens, [])


def text_of(made, problem):
    return made.chat.tokenizer.decode(made.prompt(problem).ids)


def test_largest_prefills_the_reply_and_grades_the_first_integer(tiny_model):
    made = workload(tiny_model, name="largest", train_size=4, eval_size=2)
    prompt = made.prompt(made.train[0])
    assert re.fullmatch(
        r"<\|im_start\|>user\nLargest of .*assistant\nThe answer is", text_of(made, prompt.problem), re.S
    )
    replies = [f" {prompt.problem.reference}, or 100", f" 100, or {prompt.problem.reference}"]
    replies = [made.reply(prompt, tuple(made.chat.tokenizer.encode(text)), False) for text in replies]
    assert [score.reward for score in made.rewards.score(replies)] == [1, 0]


def test_a_prompt_holds_system_examples_instruction_and_prefill_in_order(tiny_model):
    examples = [{"question": "1+1?", "answer": "2"}]
    made = workload(tiny_model, train=runs.problems(), system="S", examples=examples, instruction="I", prefill="P")
    turns = re.findall(r"<\|im_start\|>(\w+)\n([^<]*)", text_of(made, made.train[0]))
    asked = made.train[0].prompt + "\n\nI"
    assert turns == [("system", "S"), ("user", "1+1?\n\nI"), ("assistant", "2"), ("user", asked), ("assistant", "P")]


def test_math_asks_for_a_box_unless_the_prompt_already_says_how_to_answer(tiny_model):
    made = workload(tiny_model, train=runs.problems())
    prompts = ["1+1?", "1+1? Use \\boxed{}.", ({"role": "user", "content": "1+1?"},)]
    assert [text_of(made, solorl.Problem("", prompt)).count("\\boxed") for prompt in prompts] == [1, 1, 0]


def test_a_split_leaves_no_copy_of_a_held_out_problem_in_training(tiny_model):
    made = workload(tiny_model, train=runs.problems(30) * 3, eval_size=5)
    assert (len(made.train), len(made.eval)) == (75, 5)
    assert not {problem.prompt for problem in made.train} & {problem.prompt for problem in made.eval}
    assert any("Duplicates" in note for note in made.notes)


@pytest.mark.parametrize(("count", "keys", "noted"), [(40, {}, True), (40, {"eval_size": 4}, False), (200, {}, False)])
def test_a_split_too_small_to_measure_with_is_reported_unless_it_was_asked_for(tiny_model, count, keys, noted):
    notes = workload(tiny_model, train=runs.problems(count), **keys).notes
    assert any("only 4, so accuracy moves in steps of 25 points" in note for note in notes) == noted


def test_overlap_between_train_and_eval_is_reported(tiny_model):
    made = workload(tiny_model, train=runs.problems(10), eval=runs.problems(12)[7:])
    assert any(note.startswith("3 of 5 evaluation problems") for note in made.notes)


def test_a_prompt_that_does_not_fit_is_refused_by_row_or_counted(tmp_path):
    model = tiny.save(tmp_path / "model", "gpt2", n_positions=100)
    data = runs.write_problems(tmp_path / "data.jsonl", [*runs.problems(5), {"question": "x" * 61, "answer": "1"}])
    task = {"train": data, "eval": runs.problems(9)[7:], "instruction": ""}
    with pytest.raises(InputError, match=r"data\.jsonl, row 6: .* 79 tokens .* context of 100"):
        workload(model, 22, **task)
    assert len(workload(model, 21, **task).train) == 6
    skipping = workload(model, 22, **task, skip_invalid=True)
    assert (len(skipping.train), skipping.skipped) == (5, 1)


def test_stop_ids_come_from_the_tokenizer_and_both_configurations(tmp_path):
    model = tiny.save(tmp_path, eos_token_id=7)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert workload(model, train=runs.problems()).stop_ids == (2, 7, 9)


def test_gsm8k_takes_its_two_files_from_a_folder(tiny_model, shared):
    made = workload(tiny_model, name="gsm8k", train=str(shared / "data/gsm8k"), train_size=100)
    assert (len(made.train), len(made.eval), made.eval[0].reference) == (100, 1319, "18")


def test_gsm8k_never_evaluates_on_the_training_file_of_a_folder(tiny_model, tmp_path):
    runs.write_problems(tmp_path / "train.jsonl", runs.problems(5))
    runs.write_problems(tmp_path / "test.jsonl", runs.problems(8)[5:])
    made = workload(tiny_model, name="gsm8k", train=str(tmp_path), eval=str(tmp_path))
    assert (len(made.train), len(made.eval)) == (5, 3)


@pytest.mark.parametrize("architecture", ["llama", "mamba2"])
def test_roles_that_the_template_refuses_are_found_by_row_before_training(tmp_path, architecture):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    model = tiny.save(tmp_path / "model", architecture, template=refusal + tiny.TEMPLATE)
    turns = [{"role": "system", "content": "Add."}, {"role": "user", "content": "1+1?"}]
    data = runs.write_problems(tmp_path / "data.jsonl", [*runs.problems(5), {"question": turns, "answer": "2"}])
    with pytest.raises(InputError, match=r"data\.jsonl, row 6: .*no system"):
        workload(model, train=data, eval=runs.problems(9)[7:])


def test_only_a_task_that_is_graded_on_its_first_integer_needs_no_ending(tiny_model):
    sizes = {"train_size": 4, "eval_size": 2}
    assert not workload(tiny_model, name="largest", **sizes).needs_ending
    assert not workload(tiny_model, name="arithmetic", **sizes).needs_ending
    assert workload(tiny_model, name="largest", rewards=["math"], **sizes).needs_ending


class Echo(solorl.Task):
    def problems(self):
        return [solorl.Problem(word, word, columns={"size": len(word)}) for word in ("sun", "set", "sunset")]

    def prompt(self, problem):
        return f"Say {problem.prompt}."

    def grade(self, problem, completion):
        return float(len(completion) == problem.columns["size"])


def test_a_task_gives_its_own_problems_prompts_and_grades(tiny_model):
    made = workload(tiny_model, type=Echo, train=runs.problems(), eval_size=1)
    assert sorted(problem.id for problem in (*made.train, *made.eval)) == ["set", "sun", "sunset"]
    prompt = made.prompt(made.train[0])
    assert f"user\nSay {prompt.problem.id}.<|im_end|>" in text_of(made, prompt.problem)
    replies = [made.reply(prompt, tuple(made.chat.tokenizer.encode(text)), False) for text in (prompt.problem.id, "a")]
    assert [(score.reward, score.correct) for score in made.rewards.score(replies)] == [(1, 1), (0, 0)]


class SunSet(LocalSettings):
    """Always samples `sun` and `set`, and shows what it is then asked to train on."""

    trained: ClassVar[list] = []

    def open(self, blueprint):
        learner, ids = super().open(blueprint), tuple(map(tiny.VOCABULARY.index, ("sun", "set")))
        update = learner.update
        learner.sample = lambda requests, _: [Sample(ids, (-5.0, -5.0), "length") for _ in requests]
        learner.update = lambda given: self.trained.extend(given.datums) or update(given)
        return learner


def test_training_gets_the_sampled_ids_and_not_the_ids_of_their_text(tiny_model, tmp_path):
    seen = []

    def reward(completions, **_):
        seen.extend(completions)
        return [place % 2 for place in range(len(completions))]

    recipe = runs.recipe(tiny_model, steps=1, baseline__type="batch_mean", backend__type=SunSet)
    solorl.train(recipe, tmp_path / "out", rewards=reward, quiet=True)
    assert set(seen) == {"sunset"}
    assert len(tiny.tokenizer().encode("sunset")) == 1
    assert {tuple(tiny.VOCABULARY[token] for token in d.sampled_ids) for d in SunSet.trained} == {("sun", "set")}


def test_a_model_with_no_template_and_no_pad_token_trains_on_prompts_with_one_bos(tmp_path):
    model = tiny.save(tmp_path / "model", template=None, add_bos=True, pad_token_id=None)
    result = solorl.train(runs.recipe(model, steps=1), tmp_path / "out", quiet=True)
    assert result.metrics[0]["updated_rollouts"] == 8
    for rollout in Journal(tmp_path / "out").batch(1).rollouts:
        assert tiny.tokenizer().decode(rollout.prompt_ids) == f"<s>{rollout.question}\n"


@pytest.mark.parametrize(("rewards", "warns"), [("first_integer", False), ("math", True)])
def test_truncation_warns_only_where_a_reply_needs_its_ending(tiny_model, tmp_path, caplog, rewards, warns):
    task = {"name": "largest", "train_size": 8, "eval_size": 2, "rewards": rewards}
    result = solorl.train(runs.recipe(tiny_model, steps=1, task=task, sampling__max_tokens=1), tmp_path, quiet=True)
    assert result.metrics[0]["truncated_share"] == 1
    assert ("were cut off" in caplog.text) == warns
