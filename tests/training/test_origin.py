"""Runs that start from an adapter or from an earlier run."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import solorl
from solorl.errors import InputError
from solorl.recipes.loading import load_recipe
from solorl.records import Datum
from solorl.store.formats import read_rollouts
from solorl.training.setup import Setup
from tests import runs, tiny
from tests.training import folders


def adapter_of(model, folder, **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 4, "init_lora_weights": False} | settings)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
    return str(folder)


def with_peft(model, adapter):
    return peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(model), adapter).eval()


@torch.no_grad()
def assert_sampled_by(model, run):
    for rollout in read_rollouts(run, 1):
        plain = tiny.plain_logprobs(model, rollout["prompt_ids"], rollout["sampled_ids"])
        assert rollout["sampler_logprobs"] == pytest.approx(plain.tolist(), abs=1e-4)


def replies(path):
    return [row["completion"] for row in runs.rows(path)]


@pytest.mark.parametrize(
    ("settings", "rank"),
    [
        ({"target_modules": "all-linear", "lora_dropout": 0.5}, 4),
        ({"target_modules": ["q_proj", "v_proj"], "use_rslora": True}, 4),
        ({"target_modules": ["up_proj"], "use_dora": True}, 4),
        ({"target_modules": "all-linear", "rank_pattern": {"k_proj": 6}}, 4),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, 4),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "norm"]}, 4),
        ({"target_modules": ["q_proj", "down_proj"]}, 0),
    ],
)
def test_a_run_starts_at_a_peft_adapter_and_ends_as_peft_reads_it(settings, rank, tiny_model, tmp_path):
    adapter, run = adapter_of(tiny_model, tmp_path / "sft", **settings), tmp_path / "run"
    folders.train(runs.recipe(tiny_model, model__adapter=adapter, model__lora_rank=rank, loss__kl_penalty=0.1), run)
    assert_sampled_by(with_peft(tiny_model, adapter), run)
    folders.train(runs.recipe(str(run), steps=1), tmp_path / "next")
    exported = transformers.AutoModelForCausalLM.from_pretrained(solorl.export(run, tmp_path / "model"))
    assert_sampled_by(with_peft(tiny_model, run / "final") if rank else exported, tmp_path / "next")
    assert_sampled_by(exported, tmp_path / "next")
    assert replies(tmp_path / "next/evaluations/000000.jsonl") == replies(run / "eval.jsonl")
    assert replies(run / "evaluations/000000.jsonl") != replies(run / "eval.jsonl")


@pytest.mark.parametrize("rank", [4, 0])
@torch.no_grad()
def test_the_kl_reference_is_the_adapter_as_it_was_given(rank, tiny_model, tmp_path):
    adapter = adapter_of(tiny_model, tmp_path, target_modules="all-linear")
    setup = Setup(load_recipe(runs.recipe(adapter, model__lora_rank=rank)))
    with torch.enable_grad():
        learner = setup.recipe.backend.open(setup.blueprint)
    for weight in learner.weights.values():
        weight.mul_(1.5)
    learner.engine.weights_changed()
    datum = Datum((5, 6, 7), (8, 9), (1, 1), (0.0, 0.0), (1.0, 1.0))
    moved = learner.logprobs([datum], 1.0)
    with torch.enable_grad():
        (initial,) = learner.logprobs([datum], 1.0, initial=True)
    assert initial == pytest.approx(
        tiny.plain_logprobs(with_peft(tiny_model, adapter), (5, 6, 7), (8, 9)).tolist(), abs=1e-4
    )
    assert learner.logprobs([datum], 1.0) == moved != [initial]


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_of_the_embeddings_is_evaluated_or_merged_but_does_not_go_on(tiny_model, tmp_path):
    adapter = adapter_of(tiny_model, tmp_path / "sft", target_modules=["q_proj", "lm_head", "embed_tokens"])
    with pytest.raises(InputError, match="also holds embeddings"):
        folders.train(runs.recipe(adapter), tmp_path / "run")
    folders.train(runs.recipe(adapter, model__lora_rank=0, steps=1), tmp_path / "run")
    assert_sampled_by(with_peft(tiny_model, adapter), tmp_path / "run")
    solorl.evaluate(runs.recipe(tiny_model), tmp_path / "scores", weights=adapter, quiet=True)
    assert replies(tmp_path / "scores/eval.jsonl") == replies(tmp_path / "run/evaluations/000000.jsonl")


def test_it_resumes_to_the_same_bits_and_not_from_another_adapter(recipe, finished, script, out, tmp_path):
    table = recipe(model__adapter=str(finished), loss__kl_penalty=0.1)
    folders.train(table, tmp_path / "whole")
    script.reset()
    folders.killed(script, ("update", 2), table, out)
    with pytest.raises(InputError, match=r"model\.adapter was"):
        folders.train(table | {"model.adapter": str(tmp_path / "whole")}, out)
    folders.train(table | {"model.adapter": str(shutil.move(finished, tmp_path / "moved"))}, out)
    assert folders.results(out) == folders.results(tmp_path / "whole")


def test_arms_with_other_starts_share_no_evaluation(finished, tiny_model, tmp_path):
    arms = {"fresh": {}, "tuned": {"model.adapter": str(finished)}}
    folders.compare(runs.recipe(tiny_model, steps=1, arms=arms), tmp_path / "out")
    assert replies(tmp_path / "out/tuned/seed-0/evaluations/000000.jsonl") == replies(finished / "eval.jsonl")
    assert replies(tmp_path / "out/fresh/seed-0/evaluations/000000.jsonl") != replies(finished / "eval.jsonl")


def test_what_does_not_fit_is_refused_by_name_and_leaves_nothing(finished, tiny_model, tmp_path):
    twin = tiny.save(tmp_path / "twin", seed=1)
    sft = adapter_of(tiny_model, tmp_path / "sft", target_modules=["q_proj"])

    def unnamed(name, **shape):
        folder = tmp_path / f"{name}-adapter"
        adapter_of(tiny.save(tmp_path / name, **shape), folder, target_modules=["q_proj"])
        shutil.rmtree(tmp_path / name)
        return str(folder)

    wider, deeper = unnamed("wider", hidden_size=64), unnamed("deeper", num_hidden_layers=3)
    prompt = shutil.copytree(sft, tmp_path / "prompt")
    (prompt / "adapter_config.json").write_text(json.dumps({"peft_type": "PROMPT_TUNING"}))
    for name, adapter, message in [
        (twin, str(finished), "has other weights"),
        (twin, sft, "was made for"),
        (tiny_model, wider, "is not an adapter for"),
        (tiny_model, deeper, "is not an adapter for"),
        (wider, None, "Give the base as model.name"),
        (sft, str(finished), "and so is model.adapter"),
        (tiny_model, str(prompt), "no LoRA adapter"),
        (tiny_model, twin, "there is no .*adapter_config.json"),
    ]:
        with pytest.raises(InputError, match=message):
            folders.train(runs.recipe(name, model__adapter=adapter), tmp_path / "out")
        assert not (tmp_path / "out").exists()
