import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solorl.errors import InputError
from solorl.recipes import counterparts
from solorl.recipes.loading import arm_recipe, known_fields, load_recipe

TEXT = '# café\nsteps = 2\n[model]\nname = "owner/model"\n[task]\ntrain = "data.jsonl"\nrewards = ["mine.py:reward"]\n'


def value_of(recipe, key):
    for name in key.split("."):
        recipe = recipe[name] if isinstance(recipe, dict) else getattr(recipe, name)
    return recipe


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("optimizer.lr=1e-4", 1e-4),
        ("optimizer.lr=.001", 0.001),
        ("steps=1e3", 1000),
        (" steps = 7", 7),
        ("strict=True", True),
        ("task.thinking=false", False),
        ("task.eval_size=None", None),
        ("optimizer.decay=none", "none"),
        ("task.system=", ""),
        ("task.system=1.10", "1.10"),
        ("task.answer_column=true", "true"),
        ("task.prefill= x = [1]", " x = [1]"),
        ('task.prefill="a\\nb"', "a\nb"),
        ("task.instruction=Use \\boxed{}.", "Use \\boxed{}."),
        ("experiment.seeds=[0, 1]", [0, 1]),
        ("experiment.seeds=0,1", [0, 1]),
        ("experiment.seeds=3", [3]),
        ("optimizer.betas=(0.8,0.9)", (0.8, 0.9)),
        ("task.rewards=[math,exact]", ["math", "exact"]),
        ("trackers=", []),
        ("task.reward_weights.math=2", 2),
        ("arms.kernel.task.system=12", "12"),
    ],
)
def test_an_override_means_what_was_typed_in_a_shell(override, expected):
    assert value_of(load_recipe("demo", [override]), override.partition("=")[0].strip()) == expected


def test_later_overrides_win_and_leave_the_rest_of_a_table():
    recipe = load_recipe("demo", ["optimizer.lr=1", "steps=1", "steps=2"], None, {"optimizer": {"lr": 2}})
    assert (recipe.steps, recipe.optimizer.lr, recipe.optimizer.max_gradient_norm) == (2, 2, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_recipe_is_read_as_editors_and_powershell_save_it(tmp_path, encoding, newline):
    (tmp_path / "recipe.toml").write_text(TEXT, encoding, newline=newline)
    assert load_recipe(tmp_path / "recipe.toml").steps == 2


def test_a_recipe_can_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, TEXT.encode())
    os.close(writing)
    assert load_recipe(f"/dev/fd/{reading}").steps == 2
    os.close(reading)


def test_a_folder_does_not_hide_the_built_in_recipe_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("demo").mkdir()
    assert load_recipe("demo").task.name == "largest"


def test_paths_are_relative_to_the_file_and_in_an_override_to_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("study/owner/local").mkdir(parents=True)
    Path("study/recipe.toml").write_text(TEXT + '[arms.a]\nmodel.name = "owner/local"\nloss.type = "mine.py:loss"')
    recipe, study = load_recipe("study/recipe.toml", ["task.eval=test/*.csv"]), tmp_path.resolve() / "study"
    assert (recipe.task.train, recipe.task.rewards) == (f"{study}/data.jsonl", [f"{study}/mine.py:reward"])
    assert (recipe.task.eval, recipe.model.name) == (f"{study.parent}/test/*.csv", "owner/model")
    arm = arm_recipe(recipe, "a", 0)
    assert (arm.model.name, arm.loss.type) == (f"{study}/owner/local", f"{study}/mine.py:loss")


def test_rows_in_memory_are_left_as_they_are():
    rows = [{"question": "1+1?", "answer": "2", "type": "a.py:b", "dotted.name": 1}]
    assert load_recipe({"model.name": "owner/model", "task": {"train": rows}}).task.train == rows


def test_an_arm_overrides_the_recipe_and_its_overrides():
    recipe = load_recipe("demo", ["group_size=2", "optimizer.lr=1"])
    grpo, kernel = arm_recipe(recipe, "grpo", 5), arm_recipe(recipe, "kernel", 5)
    assert (grpo.group_size, kernel.group_size, grpo.optimizer.lr, grpo.seed, grpo.arms) == (8, 2, 1, 5, {})


def test_a_table_that_changes_its_type_sheds_the_old_types_keys():
    settings = [
        "baseline.bandwidth=0.5",
        "loss={type='ppo', clip_high=1.28, kl_penalty=0.1}",
        "arms.grpo.loss.type=gspo",
    ]
    recipe = load_recipe("demo", settings)
    grpo, kernel = arm_recipe(recipe, "grpo", 0), arm_recipe(recipe, "kernel", 0)
    assert (grpo.baseline.type, grpo.loss.spec.high, grpo.loss.kl_penalty) == ("group", 1.0004, 0.1)
    assert (kernel.baseline.bandwidth, kernel.loss.spec.high) == (0.5, 1.28)


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("stpes=1", "Did you mean 'steps'?"),
        ("Steps=1", "Did you mean 'steps'?"),
        ("lr=1", "Did you mean 'optimizer.lr'?"),
        ("learning_rate=1", "Did you mean 'optimizer.lr'?"),
        ("optimiser.lr=1", "Did you mean 'optimizer'?"),
        ("sampling.max-tokens=1", "Did you mean 'sampling.max_tokens'?"),
        ("model.steps=1", "Did you mean 'steps'? In a file, it goes above the first [table]."),
        ("baseline.bandwith=1", "Did you mean 'baseline.bandwidth'?"),
        ("baseline.tau=1", 'It belongs to baseline.type = "tfidf".'),
        ("backend.workers=2", 'It belongs to backend.type = "ray".'),
        ("baseline.type=kernal", "Did you mean 'kernel'?"),
        ("baseline=group", "Set baseline.type."),
        ("task.examples=[{q='a', answer='b'}]", "An example has question and answer."),
    ],
)
def test_a_wrong_key_gets_the_nearest_right_one(override, advice):
    with pytest.raises(InputError) as refusal:
        load_recipe("demo", [override])
    assert advice in str(refusal.value)


TABLES = sorted({key.partition(".")[0] for key in known_fields()})
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a.=~/[,\0", max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "a", "", 1]), inner, max_size=2)
    ),
    max_leaves=3,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([*known_fields(), *TABLES]), st.sampled_from(["", "arms.kernel."]), VALUES, st.booleans())
def test_any_value_for_any_key_gives_a_recipe_or_a_message(key, arm, value, typed):
    try:
        recipe = load_recipe("demo", [f"{arm}{key}={value}"] if typed else {arm + key: value})
        for name in recipe.arms:
            assert arm_recipe(recipe, name, 0).to_json()["seed"] == 0
    except InputError as error:
        assert key.partition(".")[0] in str(error)


def test_every_counterpart_of_another_trainers_key_exists():
    assert counterparts.RENAMED.keys() <= known_fields().keys()
    assert counterparts.DIFFERENCES.keys() <= set(" ".join(counterparts.RENAMED.values()).split())


@pytest.mark.parametrize(
    ("override", "advised"),
    [
        ("beta=0.04", ["loss.kl_penalty=0.04"]),
        ("lora.r=8", ["model.lora_rank=8"]),
        ("training.Learning-Rate=1e-5", ["optimizer.lr=1e-5"]),
        ("task.train_file=a.csv", ["task.train=a.csv"]),
        ("loss.epsilon_high=0.28", ["loss.clip_high=1.28", "loss.type=ppo"]),
        ("optimizer.epsilon=1e-6", ["optimizer.eps=1e-6"]),
        ("scale_rewards=group", ["baseline.std_scaling=true", "baseline.type=group", "group_size=4"]),
        ("eval.every=5", ["evaluation.every=5"]),
    ],
)
def test_the_advice_on_another_trainers_key_works(override, advised):
    with pytest.raises(InputError) as refusal:
        load_recipe("demo", [override])
    key = advised[0].partition("=")[0]
    assert key in str(refusal.value) or f"'{key.partition('.')[0]}'" in str(refusal.value)
    assert load_recipe("demo", advised) != load_recipe("demo")


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("sampling.top_k=50", "full softmax"),
        ("sampling.min_tokens=5", "Remove it"),
        ("model.load_in_4bit=true", "[model] has: name, adapter, tokenizer,"),
        ("optimizer.momentum=0.9", "[optimizer] has: type, lr,"),
        ("use_liger_kernel=true", "The top level has: seed, steps,"),
    ],
)
def test_a_key_without_a_counterpart_is_not_sent_to_one_that_means_something_else(override, advice):
    with pytest.raises(InputError) as refusal:
        load_recipe("demo", [override])
    assert advice in str(refusal.value)
    assert "Did you mean" not in str(refusal.value)
