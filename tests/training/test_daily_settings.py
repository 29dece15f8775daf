"""LoRA's targets, revisions, a model's own code, chat templates, callbacks and metrics, each in a real run."""

import json
import shutil
import statistics
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants

import solorl
from solorl.errors import InputError
from solorl.recipes.loading import load_recipe
from solorl.tasks import logged
from solorl.training.setup import Setup
from tests import runs, tiny
from tests.training import folders
from tests.training.test_origin import assert_sampled_by, replies


def test_only_the_targets_are_adapted_and_a_wrong_one_is_named(recipe, out, tmp_path):
    folders.train(recipe(model__lora_targets=["v_proj", "mlp.up_proj"]), out)
    assert {name.split(".")[-3] for name in runs.weights(out)} == {"v_proj", "up_proj"}
    assert folders.train(recipe(model__lora_targets=["mlp.up_proj", "v_proj"]), out)["steps"] == 3
    with pytest.raises(InputError, match="lora_targets was"):
        folders.train(recipe(model__lora_targets="all-linear"), out)
    for wrong in ("query", "lm_head", "mlp.q_proj"):
        with pytest.raises(InputError, match=f"no layer '{wrong}'.*q_proj"):
            folders.train(recipe(model__lora_targets=["q_proj", wrong]), tmp_path / "wrong")
    assert not (tmp_path / "wrong").exists()


def test_a_revision_is_trained_and_stays_the_base_when_its_branch_moves(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache/models--own--tiny"
    for seed, branch in enumerate(("main", "old")):
        folder = tiny.save(repository / "snapshots" / (str(seed) * 40), seed=seed)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(str(seed) * 40)
    result = solorl.train(runs.recipe("own/tiny", model__revision="old"), tmp_path / "run", quiet=True)
    assert_sampled_by(transformers.AutoModelForCausalLM.from_pretrained(folder), result.folder)
    (repository / "refs/old").write_text("0" * 40)
    rows = runs.rows(result.folder / "eval.jsonl")
    assert result.generate(row["question"] for row in rows) == [row["completion"] for row in rows]
    exported = transformers.AutoModelForCausalLM.from_pretrained(solorl.export(result.folder, tmp_path / "model"))
    assert torch.equal(exported.lm_head.weight, tiny.model(seed=1).lm_head.weight)


OWN_CODE = """
import os, pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path(os.environ["RAN"]).touch()
class OwnConfig(LlamaConfig):
    model_type = "own_llama"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_it_is_trusted(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("RAN", str(ran := tmp_path / "ran"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = shutil.copytree(tiny_model, tmp_path / "own")
    (model / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = folders.read(model / "config.json") | {"model_type": "own_llama", "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"set model\.trust_remote_code = true"):
        folders.train(runs.recipe(str(model)), tmp_path / "run")
    assert not ran.exists()
    folders.train(runs.recipe(str(model), steps=1, model__trust_remote_code=True), tmp_path / "run")
    exported = solorl.export(tmp_path / "run", tmp_path / "model")
    assert ran.exists() and (exported / "own.py").exists()
    assert "trust_remote_code=True" in (exported / "README.md").read_text()


TEMPLATE = "\n{{ tone }}!\n" + tiny.TEMPLATE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_is_read_as_it_was_saved(recipe, tmp_path, encoding):
    (file := tmp_path / "mine.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode(encoding))
    given, saved = (Setup(load_recipe(recipe(model__chat_template=each))) for each in (TEMPLATE, str(file)))
    assert given.identity == saved.identity != Setup(load_recipe(recipe())).identity


def test_a_template_and_its_options_reach_the_prompt_and_the_exported_model(recipe, out, tmp_path):
    tone = "it's \"%} {{ 1 + 1 }}\\n é"
    own = recipe(model__chat_template=TEMPLATE, model__chat_template_kwargs={"tone": tone}, steps=1)
    (rollout, *_) = (result := solorl.train(own, out, quiet=True)).rollouts(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(solorl.export(out, tmp_path / "model"))
    messages = [{"role": "user", "content": rollout.question}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert text.startswith(f"\n{tone}!\n") and text == tokenizer.decode(rollout.prompt_ids)
    assert result.generate(row["question"] for row in runs.rows(out / "eval.jsonl")) == replies(out / "eval.jsonl")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"chat_template": "nowhere.jinja"}, "cannot read"),
        ({"chat_template": "{% for %}"}, "line 1"),
        ({"chat_template": str(Path(runs.__file__))}, "no Jinja template"),
        ({"chat_template_kwargs": {"tone": 1}}, "has no 'tone'"),
        ({"chat_template_kwargs": {"a = 1 %}": 1}}, "no option"),
    ],
)
def test_a_template_that_cannot_work_is_refused(recipe, keys, message):
    with pytest.raises(InputError, match=message):
        Setup(load_recipe(recipe(), {"model": keys}))


def test_callbacks_see_every_step_and_may_stop_or_fail_without_harm(recipe, out, expected):
    seen = []

    def stop(event):
        if event.kind == "step" and event.data["step"] == 1:
            raise solorl.Stopped("Enough.")

    with pytest.raises(solorl.Stopped):
        solorl.train(recipe(callbacks=[seen.append, stop]), out, quiet=True)
    with pytest.raises(solorl.RunError, match="raised KeyError at the event 'start'"):
        solorl.train(recipe(callbacks=[lambda event: event.kind == "start" and event.data["no"]]), out, quiet=True)
    solorl.train(recipe(callbacks=[lambda event: event.data.clear(), seen.append]), out, quiet=True)
    assert [event.data for event in seen if event.kind == "step"] == runs.rows(out / "metrics.jsonl")
    assert folders.results(out) == expected
    with pytest.raises(InputError, match="is no function"):
        solorl.train(recipe(callbacks=["early"]), out, quiet=True)


def test_metrics_give_the_spread_the_lengths_and_the_divergence_from_the_start(recipe, tiny_model, out):
    result = solorl.train(recipe(loss__kl_penalty=0.01), out, quiet=True)
    row, rollouts, start = result.metrics[2], result.rollouts(3), tiny.model()
    assert row["reward_std"] == pytest.approx(statistics.pstdev(each.reward for each in rollouts))
    lengths = [len(each.sampled_ids) for each in rollouts]
    assert (row["reply_tokens_mean"], row["reply_tokens_max"]) == (statistics.fmean(lengths), max(lengths))
    gaps = torch.cat(
        [tiny.plain_logprobs(start, r.prompt_ids, r.sampled_ids) - torch.tensor(r.sampler_logprobs) for r in rollouts]
    )
    assert row["kl"] == pytest.approx((gaps.exp() - gaps - 1).mean().item(), rel=1e-3)
    assert result.metrics[0]["kl"] < 1e-8 < 1e-3 < row["kl"]


def test_logged_values_are_averaged_and_others_passed_over():
    with logged.collecting() as found:
        for value in (1, 2.0, torch.tensor(6.0), "many", None, float("nan"), 10**400):
            logged.recorder()("count", value)
    logged.recorder()("count", 100)
    assert found.means() == {"logged/count": pytest.approx(3)}
