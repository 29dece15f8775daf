import argparse
import json
import os
import subprocess
import sys

import pytest
import torch

import solorl
from solorl.errors import InputError
from solorl.models import checksums, pretrained
from solorl.models.settings import ModelSettings
from tests import runs
from tests.models.bitmamba import small

IDS = torch.tensor([[5, 9, 200, 7, 31]])


def load(**table):
    settings = ModelSettings(**table)
    pretrained.load_config(settings)
    return pretrained.load_model(settings, torch.float32)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        small.HYBRID,
        dict(hidden_size=256, attention_layers=[0]),
        dict(hidden_size=128, attention_layers=[1], num_key_value_heads=1),
        dict(expand=1.5, conv_kernel=3, vocab_size=300),
    ],
)
def test_a_checkpoint_gives_the_model_that_was_saved(tmp_path, shape):
    model = small.model(**shape)
    assert torch.equal(load(**small.save_checkpoint(tmp_path, model))(IDS).logits, model(IDS).logits)


def test_a_bare_state_dict_of_a_compiled_model_in_the_old_format_loads(tmp_path):
    model = small.model()
    table = small.save_checkpoint(tmp_path, model)
    state = {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save(state, table["name"], _use_new_zipfile_serialization=False)
    assert torch.equal(load(**table)(IDS).logits, model(IDS).logits)


def without(name):
    return lambda state: {key: value for key, value in state.items() if key != name}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("layers.1.D"), "lacks layers.1.D"),
        (without("tok_embeddings.weight"), "lacks tok_embeddings.weight"),
        (lambda state: state | {"output.bias": torch.ones(3)}, "unknown tensor output.bias"),
        (lambda state: state | {"layers.1.D": torch.ones(3)}, r"layers.1.D has the shape \(3,\)"),
        (lambda state: state | {"layers.0.A_log": torch.ones(2, 2)}, "do not fit together"),
        (lambda state: [1, 2], "no model_state_dict"),
        (lambda state: state | {"arguments": argparse.Namespace()}, "unpickles nothing else"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused_with_the_reason(tmp_path, change, message):
    table = small.save_checkpoint(tmp_path, small.model())
    torch.save({"model_state_dict": change(small.model().state_dict())}, table["name"])
    with pytest.raises(InputError, match=f"model.pt.*{message}"):
        load(**table)


@pytest.mark.parametrize("length", [0, 5000])
def test_a_checkpoint_that_was_cut_short_is_refused(tmp_path, length):
    table = small.save_checkpoint(tmp_path, small.model())
    os.truncate(table["name"], length)
    with pytest.raises(InputError, match=r"model\.name: .*model\.pt"):
        load(**table)


def test_a_checkpoint_needs_a_tokenizer_that_fits(tmp_path):
    table = small.save_checkpoint(tmp_path, small.model(vocab_size=100))
    with pytest.raises(InputError, match=r"Set model\.tokenizer"):
        load(name=table["name"])
    with pytest.raises(InputError, match=r"has 264 tokens, and .* only 100"):
        load(**table)


def test_checkpoints_are_told_apart_whatever_their_suffix(tmp_path):
    for seed in (0, 1):
        torch.save(small.model(seed).state_dict(), tmp_path / f"{seed}.pth")
    assert len({pretrained.weights_digest(str(path)) for path in tmp_path.iterdir()}) == 2


@pytest.fixture
def final(tmp_path):
    table = small.save_checkpoint(tmp_path, small.model(**small.HYBRID)) | {"lora_rank": 0}
    solorl.train(runs.recipe("", steps=1) | {"model": table}, tmp_path / "run", quiet=True)
    return tmp_path / "run" / "final"


def test_a_trained_folder_trains_on_without_its_code_being_run(final, tmp_path):
    for file in final.glob("*.py"):
        file.write_text("raise SystemExit('the code in the folder was run')")
    (final / checksums.NAME).unlink()
    assert {name: w.numpy().tobytes() for name, w in load(name=str(final)).state_dict().items()} == runs.weights(
        final.parent
    )
    assert solorl.train(runs.recipe(str(final), steps=1), tmp_path / "next", quiet=True).summary["path"] == "batched"


def test_an_adapter_on_a_checkpoint_is_evaluated_as_it_was_trained_and_never_merged_wrongly(tmp_path):
    recipe = runs.recipe("", steps=2) | {"model": small.save_checkpoint(tmp_path, small.model())}
    trained = solorl.train(recipe, tmp_path / "run", quiet=True)
    evaluated = solorl.evaluate(recipe, tmp_path / "eval", weights=trained.folder, quiet=True)
    assert evaluated.accuracy == trained.accuracy
    with pytest.raises(solorl.RunError, match="quantised"):
        solorl.export(trained.folder, tmp_path / "merged")


@pytest.mark.slow
def test_transformers_loads_a_trained_folder_without_solorl(final, tmp_path):
    script = f"""
import sys
sys.modules["solorl"] = None
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
assert model.generation_config.eos_token_id == 2
print(model.generate(torch.tensor({IDS.tolist()}), max_new_tokens=8).tolist())
"""
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script, final], env=environment, text=True)
    assert json.loads(printed) == load(name=str(final)).generate(IDS, max_new_tokens=8).tolist()
