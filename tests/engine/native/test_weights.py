"""Frozen weights are held once, in their stored 16 bits, and the model computes what its float32 twin does."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from solorl.backends.local.settings import LocalSettings
from solorl.backends.protocol import Decoding
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.engine.base import Scored
from solorl.engine.fused import FusedEngine
from solorl.engine.kernels.native import library
from solorl.engine.kernels.native.panels import Panels
from solorl.engine.kernels.native.weights import PackedWeight, held_bytes, packed_weight
from solorl.engine.kernels.sets import NATIVE
from solorl.engine.tuned import TunedEngine
from solorl.models.settings import ModelSettings
from solorl.records import Datum
from tests import tiny
from tests.engine.test_architectures import assert_matches_plain, open_learner, requests
from tests.engine.test_memory import gradient_of, sampled_update

DATUM = Datum((5, 6, 200), (7, 8, 9), (1, 1, 1), (0, 0, 0), ())
FUSED = ["llama", "mistral", "qwen2", "qwen3", "smollm3"]


def stored(folder, architecture="llama", dtype=torch.bfloat16, shard="1GB", **settings):
    tiny.model(architecture, **settings).to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


def opened(folder, dtype="auto"):
    blueprint = Blueprint(ModelSettings(name=str(folder), lora_rank=4, dtype=dtype), OptimizerSettings(), 0)
    return LocalSettings(device="cpu").open(blueprint)


def float32_logprobs(folder):
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return tiny.plain_logprobs(plain, DATUM.prompt_ids, DATUM.sampled_ids).tolist()


def bytes_a_weight(learner):
    frozen = [weight for weight in learner.policy.parameters() if not weight.requires_grad and weight.dim() == 2]
    return sum(map(held_bytes, frozen)) / sum(weight.numel() for weight in frozen)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_packed_weight_gives_back_every_bit(seed, dtype):
    torch.manual_seed(seed)
    rows, columns = torch.randint(1, 100, (2,)).tolist()
    weight, indices = torch.randn(rows, columns).to(dtype), torch.randint(rows, (2, 5))
    packed = packed_weight(weight, False)
    assert torch.equal(packed.clone(), weight.float())
    assert torch.equal(torch.nn.functional.embedding(indices, packed), weight.float()[indices])
    with pytest.raises(IndexError):
        torch.nn.functional.embedding(torch.tensor([rows]), packed)
    with pytest.raises(TypeError, match="cannot change"):
        packed.zero_()


@pytest.mark.parametrize("architecture", ["llama", "gemma", "phi", "gpt2", "qwen3_5_text", "mamba2", "opt"])
def test_a_bfloat16_checkpoint_computes_what_it_does_in_float32(tmp_path, architecture, caplog):
    learner = opened(stored(tmp_path, architecture))
    assert learner.describe()["kernels"] == "native"
    assert "cannot take" not in caplog.text
    assert learner.logprobs([DATUM], 1.0)[0] == pytest.approx(float32_logprobs(tmp_path), abs=2e-5)
    assert architecture == "gpt2" or bytes_a_weight(learner) < 2.5


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("dtype", ["auto", "float32", "bfloat16"])
def test_no_weight_is_ever_widened_or_held_twice(tmp_path, monkeypatch, tied, dtype):
    monkeypatch.setattr(Panels, "dense", None)
    learner = opened(stored(tmp_path, shard="10KB", tie_word_embeddings=tied), dtype)
    update = sampled_update(learner, requests(), Decoding(6, 1.0, (), prompt_logprob=True, for_update=True))
    assert learner._tape.written
    assert learner.update(update).gradient_norm > 0
    model = learner.engine.model
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == tied
    held = {id(weight.panels) for weight in model.parameters() if isinstance(weight, PackedWeight)}
    linears = [learner.engine.head._product, *(each.linear for each in learner.engine.projections)]
    assert {id(panels) for linear in linears for panels in linear._weights} <= held
    assert isinstance(learner.engine, FusedEngine)


def test_float32_tensors_in_a_bfloat16_checkpoint_are_not_rounded(tmp_path):
    file = stored(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    for name in ("model.norm.weight", "model.layers.0.mlp.up_proj.weight"):
        tensors[name] = tensors[name].float() * 1.003
    save_file(tensors, tmp_path / "mixed", {"format": "pt"})
    (tmp_path / "mixed").replace(file)
    assert opened(tmp_path).logprobs([DATUM], 1.0)[0] == pytest.approx(float32_logprobs(tmp_path), abs=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_checkpoints_are_rounded_only_when_asked(tmp_path, dtype):
    exact, rounded = opened(stored(tmp_path, dtype=dtype)), opened(tmp_path, "bfloat16")
    assert exact.logprobs([DATUM], 1.0)[0] == pytest.approx(float32_logprobs(tmp_path), abs=2e-5)
    assert rounded.logprobs([DATUM], 1.0)[0] == pytest.approx(float32_logprobs(tmp_path), abs=0.05)
    assert bytes_a_weight(exact) == 2 * bytes_a_weight(rounded)
    kernels = "native bfloat16" if library.multiplies_bfloat16() else "native"
    assert rounded.describe().items() >= {"path": "tuned", "kernels": kernels, "dtype": "bfloat16"}.items()


def test_bfloat16_is_float32_arithmetic_on_a_processor_without_its_instructions(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "multiplies_bfloat16", lambda: False)
    assert_matches_plain(opened(stored(tmp_path), "bfloat16"), requests())


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_bfloat16_keeps_the_tape_and_the_direction_of_the_gradient(tmp_path, architecture):
    exact, rounded = opened(stored(tmp_path, architecture)), opened(tmp_path, "bfloat16")
    update = sampled_update(rounded, requests(), Decoding(20, 0.7, (2, 3), for_update=True))
    assert rounded._tape.written
    ours, plain = gradient_of(rounded, update), gradient_of(exact, update)
    assert torch.dist(ours, plain) < 0.05 * plain.norm()


def test_a_checkpoint_without_safetensors_is_packed_after_loading(tmp_path):
    file = stored(tmp_path) / "model.safetensors"
    torch.save(load_file(file), tmp_path / "pytorch_model.bin")
    file.unlink()
    learner = opened(tmp_path)
    assert learner.logprobs([DATUM], 1.0)[0] == pytest.approx(float32_logprobs(tmp_path), abs=2e-5)
    assert bytes_a_weight(learner) < 2.5


@pytest.mark.parametrize("architecture", FUSED)
@pytest.mark.parametrize("budget", [30, 1024])
def test_fused_layers_give_the_bits_of_the_same_kernels_called_one_by_one(architecture, budget):
    fused, apart = (open_learner(architecture, stored=torch.bfloat16, token_budget=budget) for _ in range(2))
    assert isinstance(fused.engine, FusedEngine)
    apart.engine = TunedEngine(apart.engine.model, apart.settings, NATIVE)
    decoding = Decoding(40, 0.7, (2, 3), for_update=True)
    updates = [sampled_update(learner, requests(shared=40), decoding) for learner in (fused, apart)]
    assert updates[0] == updates[1]
    assert torch.equal(gradient_of(fused, updates[0]), gradient_of(apart, updates[1]))
    scored = [Scored.of(datum) for datum in updates[0].datums]
    assert fused.engine.logprobs(scored, 1.0) == apart.engine.logprobs(scored, 1.0)


def test_a_llama_with_another_activation_stays_tuned_without_a_warning(tmp_path, caplog):
    learner = opened(stored(tmp_path, hidden_act="gelu"))
    assert type(learner.engine) is TunedEngine
    assert not caplog.records
