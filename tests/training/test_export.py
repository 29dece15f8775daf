import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5Config, Qwen3_5ForConditionalGeneration

import solorl
from solorl.backends.local import merging
from solorl.models import pretrained
from solorl.models.settings import ModelSettings
from tests import runs, tiny
from tests.models.bitmamba import small
from tests.training.folders import files, flip_a_bit

SHAPED = {"task__system": "Be `brief`.", "task__instruction": "Say it.", "task__prefill": "It is"}


def train(model, folder, **overrides):
    solorl.train(runs.recipe(model, **SHAPED | overrides), folder, quiet=True)
    return folder


def block(exported, language):
    return re.search(rf"```{language}\n(.*?)\n```", (exported / "README.md").read_text(), re.DOTALL)[1]


def assert_card_gives_the_evaluations_replies(run, exported, monkeypatch):
    monkeypatch.chdir(exported)
    exec(block(exported, "python"), card := {})
    rows = runs.rows(run / "eval.jsonl")
    assert [card["ask"](row["question"]) for row in rows] == [row["completion"] for row in rows]
    assert [row["completion"] for row in rows] != [
        row["completion"] for row in runs.rows(run / "evaluations/000000.jsonl")
    ]


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    return train(tiny_model, tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(
    ("architecture", "options", "rank"),
    [
        ("llama", {"add_bos": True}, 4),
        ("llama", {"template": None, "add_bos": True}, 0),
        ("gpt2", {}, 4),
        ("qwen3", {"tie_word_embeddings": True}, 4),
        pytest.param("qwen3_5_text", {}, 4, marks=pytest.mark.slow),
        pytest.param("mamba2", {}, 4, marks=pytest.mark.slow),
    ],
)
def test_plain_transformers_gives_the_runs_answers(tmp_path, monkeypatch, architecture, options, rank):
    model = tiny.save(tmp_path / "base", architecture, **options)
    # Settings that a model ships and that training ignores must not change the exported model's answers.
    (tmp_path / "base/generation_config.json").write_text('{"repetition_penalty": 3.0, "eos_token_id": 2}')
    run = train(model, tmp_path / "run", model__lora_rank=rank)
    exported = solorl.export(run, tmp_path / "merged")
    shutil.rmtree(model)
    assert_card_gives_the_evaluations_replies(run, exported, monkeypatch)


def test_the_merged_model_has_the_adapters_logits_and_the_chat_template(finished, tiny_model, tmp_path):
    exported = solorl.export(finished / "final", tmp_path)
    ids = torch.arange(3, 40)[None]
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    untrained = base(ids).logits
    adapted = PeftModel.from_pretrained(base, finished / "final")(ids).logits
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(exported)(ids).logits, adapted, atol=1e-4, rtol=0)
    assert (adapted - untrained).abs().max() > 0.1
    assert AutoTokenizer.from_pretrained(exported).chat_template == tiny.TEMPLATE
    assert not list(exported.glob("adapter*"))


def test_the_card_gives_the_recipe_and_the_evaluation_and_no_folder(tiny_model, tmp_path):
    data = runs.write_problems(tmp_path / "sums.jsonl")
    run = train(tiny_model, tmp_path / "run", task__train=data, task__eval=data)
    exported = solorl.export(run, tmp_path / "merged")
    card, recipe = (exported / "README.md").read_text(), tomllib.loads(block(exported, "toml"))
    assert f"| mean score | {json.loads((run / 'summary.json').read_text())['accuracy']:.4g} |" in card
    assert "6 of 6 evaluation problems are also training problems" in card
    assert solorl.Recipe(**recipe).optimizer.lr == 0.01 and recipe["task"]["train"] == "sums.jsonl"
    assert not [path for path in exported.iterdir() if str(tmp_path.parent).encode() in path.read_bytes()]


def test_an_exported_model_can_be_evaluated_and_trained_on(finished, tmp_path):
    exported = str(solorl.export(finished, tmp_path / "merged"))
    again = train(exported, tmp_path / "again", steps=1)
    before, after = runs.rows(again / "evaluations/000000.jsonl"), runs.rows(finished / "eval.jsonl")
    assert [row["completion"] for row in before] == [row["completion"] for row in after]


@pytest.mark.slow
def test_a_bitmamba_answers_without_solorl(tmp_path):
    table = small.save_checkpoint(tmp_path, small.model())
    run = train(table["name"], tmp_path / "run", model__tokenizer=table["tokenizer"], model__lora_rank=0)
    exported, rows = solorl.export(run, tmp_path / "merged"), runs.rows(run / "eval.jsonl")
    script = f"""
import json, sys
sys.modules["solorl"] = None
{block(exported, "python")}
print(json.dumps([ask(question) for question in {[row["question"] for row in rows]!r}]))"""
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=exported, env=environment)
    assert json.loads(output) == [row["completion"] for row in rows]


def test_a_base_model_that_has_changed_or_gone_is_refused(tmp_path):
    run = train(tiny.save(tmp_path / "base"), tmp_path / "run", steps=1)
    tiny.save(tmp_path / "base", seed=1)
    with pytest.raises(solorl.InputError, match="has changed since"):
        solorl.export(run, tmp_path / "merged")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(solorl.InputError, match="no longer at"):
        solorl.export(run, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "is no folder"),
        (lambda run: (run / "manifest.json").unlink(), "holds no run"),
        (lambda run: [shutil.rmtree(run / name) for name in ("journal", "final")], "has not trained a step"),
        (lambda run: (run / "final/adapter_model.safetensors").unlink(), "holds no weights"),
        (lambda run: os.truncate(run / "final/adapter_model.safetensors", 100), "is damaged"),
        (lambda run: flip_a_bit(run / "final/adapter_model.safetensors"), "safetensors is damaged"),
        (lambda run: (run / "final/adapter_config.json").unlink(), "adapter_config.json is damaged"),
    ],
)
def test_a_run_without_sound_weights_is_refused(finished, tmp_path, spoil, message):
    spoil(run := shutil.copytree(finished, tmp_path / "run"))
    with pytest.raises(solorl.InputError, match=message):
        solorl.export(run, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize("with_checksums", [True, False])
def test_damaged_final_weights_are_not_evaluated_and_are_written_again(with_checksums, finished, tiny_model, tmp_path):
    run, recipe = shutil.copytree(finished, tmp_path / "run"), runs.recipe(tiny_model, **SHAPED)
    if with_checksums:
        flip_a_bit(run / "final/adapter_model.safetensors")
        with pytest.raises(solorl.InputError, match="safetensors is damaged"):
            solorl.evaluate(recipe, tmp_path / "eval", weights=run, quiet=True)
    else:
        (run / "final/checksums").unlink()
        os.truncate(run / "final/adapter_model.safetensors", 5000)
    solorl.train(recipe, run, quiet=True)
    assert files(run / "final") == files(finished / "final")


def test_an_exported_model_is_checked_when_it_is_used_and_its_card_may_be_edited(finished, tmp_path):
    exported = solorl.export(finished, tmp_path / "merged")
    (exported / "README.md").write_text("Mine.")
    assert pretrained.weights_digest(str(exported))
    flip_a_bit(exported / "model.safetensors")
    with pytest.raises(solorl.InputError, match=r"model\.safetensors is damaged.*remove .*checksums"):
        train(str(exported), tmp_path / "again")
    (exported / "checksums").write_text("0123  model.safetensors\n")
    assert pretrained.weights_digest(str(exported))


def test_where_only_a_whole_model_will_do_the_advice_on_an_adapter_fits_its_origin(finished, tmp_path):
    with pytest.raises(solorl.InputError, match="solorl export"):
        pretrained.load_config(ModelSettings(name=str(finished / "final")))
    with pytest.raises(solorl.InputError, match="merge_and_unload"):
        pretrained.load_config(ModelSettings(name=str(shutil.copytree(finished / "final", tmp_path / "sft"))))


@pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")
def test_an_adapter_acts_alike_on_a_multimodal_class_and_on_its_language_model(tmp_path):
    text = tiny.BATCHED["qwen3_5_text"] | {"vocab_size": len(tiny.VOCABULARY), "initializer_range": 0.1}
    vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=32)
    torch.manual_seed(1)
    whole = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text, vision_config=vision)).eval()
    for part in (whole, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    run, ids = train(str(tmp_path / "base"), tmp_path / "run", steps=1), torch.arange(3, 12)[None]
    untrained = whole(input_ids=ids).logits
    merged = AutoModelForCausalLM.from_pretrained(solorl.export(run, tmp_path / "merged"))(ids).logits
    assert (merged - untrained).abs().max() > 0.01
    for base in (whole, AutoModelForCausalLM.from_pretrained(tmp_path / "base")):
        adapted = PeftModel.from_pretrained(base, run / "final")(input_ids=ids).logits
        torch.testing.assert_close(adapted, merged, atol=1e-4, rtol=0)


def test_files_that_are_in_the_way_are_left_alone(finished, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for out in (tmp_path, tmp_path / "README.md", finished):
        with pytest.raises(solorl.InputError, match="--out"):
            solorl.export(finished, out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_full_disk_leaves_no_half_of_a_model(finished, tmp_path, monkeypatch):
    def half(blueprint, stop_ids, folder):
        (folder / "config.json").write_text("{}")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(merging, "save_merged", half)
    with pytest.raises(solorl.RunError, match="No space left"):
        solorl.export(finished, tmp_path)
    assert not list(tmp_path.iterdir())
