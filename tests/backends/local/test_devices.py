"""What only a GPU would show, with a stand-in for that part of it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import solorl
from solorl.backends.local import policy
from solorl.backends.local.learner import LocalLearner
from solorl.backends.local.settings import LocalSettings
from solorl.backends.protocol import Decoding, Update
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.engine import tuned
from solorl.engine.batched import BatchedEngine
from solorl.models.settings import ModelSettings
from solorl.records import Datum, Loss
from solorl.server.hosting import Host
from solorl.server.jobs import Example, ForwardRequest
from tests import runs, tiny
from tests.engine.test_architectures import open_learner, requests

ON_TORCH = LocalSettings(device="cpu", native_kernels=False)
ROWS = torch.randint(3, 200, (12, 50), generator=torch.Generator().manual_seed(0)).tolist()
DATUMS = [Datum(tuple(row[:20]), tuple(row[20:]), (1,) * 30, (-5.0,) * 30, (1.0,) * 30) for row in ROWS]


@pytest.fixture
def small_device():
    """It holds 200 tokens a pass."""

    def refuse(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].numel() > 200:
            raise torch.OutOfMemoryError

    with torch.nn.modules.module.register_module_forward_pre_hook(refuse):
        yield


def all_weights(model, **settings):
    blueprint = Blueprint(ModelSettings(name=model, lora_rank=0, **settings), OptimizerSettings(), 0)
    return LocalLearner(blueprint, ON_TORCH)


def test_gradients_are_summed_in_a_fixed_order_and_cudnn_plans_no_attention():
    torch.backends.cuda.enable_cudnn_sdp(True)
    learner, seen = open_learner("llama", native_kernels=False), set()

    def look(gradient):
        seen.add((torch.get_deterministic_debug_mode(), torch.backends.cuda.cudnn_sdp_enabled()))

    next(iter(learner.weights.values())).register_hook(look)
    learner.update(Update(DATUMS, Loss(), 1.0, 1e-3))
    assert seen == {(2, False)}
    assert not torch.are_deterministic_algorithms_enabled()


def test_an_operation_without_a_fixed_order_warns_and_trains(caplog):
    learner = open_learner("llama", native_kernels=False)

    def unordered(*_):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    learner.policy.get_input_embeddings().register_forward_hook(unordered)
    assert learner.update(Update(DATUMS, Loss(), 1.0, 1e-3)).gradient_norm > 0
    assert "may differ by rounding" in caplog.text


def test_preflight_does_not_blame_the_saved_state_for_gradients_that_never_repeat(tiny_model, monkeypatch):
    step = LocalLearner.step

    def noisy(self, *arguments):
        for weight in self.weights.values():
            weight.grad *= 1 + torch.randn_like(weight)
        return step(self, *arguments)

    monkeypatch.setattr(LocalLearner, "step", noisy)
    (check,) = [c for c in solorl.check(runs.recipe(tiny_model), quiet=True).checks if "next update" in c["name"]]
    assert (check["status"], "from one try to the next" in check["advice"]) == ("warn", True)


def test_the_server_goes_on_in_smaller_passes(tiny_model, request):
    host = Host(ModelSettings(name=tiny_model), ON_TORCH)
    examples = [Example(tuple(row[:-1]), tuple(row[1:]), {"weights": (1.0,) * 49}) for row in ROWS]
    whole, parted = host.create(32, 0), host.create(32, 0)
    host.score(whole, ForwardRequest(examples, Loss("cross_entropy"), True))
    request.getfixturevalue("small_device")
    host.score(parted, ForwardRequest(examples, Loss("cross_entropy"), True))
    for name, weight in whole.weights.items():
        assert torch.allclose(parted.weights[name].grad, weight.grad, atol=1e-3)


def test_an_update_that_runs_out_of_memory_leaves_sampling_its_rows(small_device):
    learner = open_learner("llama", native_kernels=False)
    before = replace(learner.engine.budget)
    learner.update(Update(DATUMS, Loss(), 1.0, 1e-3))
    after = learner.engine.budget
    assert after.tokens < 200
    assert (after.rows, after.memory, after.prefill) == (before.rows, before.memory, before.prefill)


def test_the_reference_model_goes_on_in_smaller_passes(tiny_model, small_device):
    values = all_weights(tiny_model).logprobs(DATUMS, 1.0, initial=True)[-1]
    assert values == pytest.approx(tiny.plain_logprobs(tiny.model(), ROWS[-1][:20], ROWS[-1][20:]).tolist(), abs=1e-4)


def test_only_layers_that_have_keys_count_against_the_rows():
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    model = tiny.model("qwen3_5_text", num_hidden_layers=4, layer_types=kinds)
    keys = 2 * 2 * 8 * 4 * 1000
    engine = BatchedEngine(model, LocalSettings(memory_gb=50 * keys / 1e9), cached=True)
    with torch.no_grad(), engine.decoder([(1,) * 100], 64, 900, None) as decoder:
        assert 44 <= decoder.capacity < 50


def test_all_weights_in_bfloat16_move_as_in_float32_and_resume_to_the_same_bits(tmp_path):
    name, update = tiny.save(tmp_path / "model"), Update(DATUMS[:2], Loss(), 1.0, 1e-6)
    learner, resumed = (all_weights(name, dtype="bfloat16") for _ in range(2))
    start = {key: weight.detach().float() for key, weight in learner.weights.items()}
    learner.update(update)
    learner.save(tmp_path)
    resumed.load(tmp_path)
    for folder, each in ("a", learner), ("b", resumed):
        each.update(update)
        each.export(tmp_path / folder)
    first, second = (load_file(tmp_path / folder / "model.safetensors") for folder in "ab")
    assert all(torch.equal(first[key], second[key]) for key in first)
    assert torch.cat([(first[key] != start[key]).flatten() for key in start]).float().mean() > 0.7
    assert learner.engine.model.dtype == torch.bfloat16
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a").dtype == torch.float32


def test_a_checkpoint_without_float32_copies_goes_on(tiny_model, tmp_path):
    learner, update = all_weights(tiny_model, dtype="bfloat16"), Update(DATUMS[:2], Loss(), 1.0, 1e-3)
    learner.update(update)
    learner.save(tmp_path)
    for file in tmp_path.glob("*.safetensors"):
        save_file({key: each.bfloat16() if each.dim() else each.clone() for key, each in load_file(file).items()}, file)
    expected = learner.update(update)
    learner.load(tmp_path)
    assert learner.update(update) == expected


@pytest.mark.parametrize(("generation", "dtype"), [(7, torch.float32), (8, torch.bfloat16)])
def test_bfloat16_is_the_default_only_where_the_gpu_has_its_arithmetic(monkeypatch, generation, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=generation))
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)
    assert policy.base_dtype(ModelSettings(name="any"), torch.device("cuda")) == dtype


def test_the_check_at_load_sees_a_fault_in_bursts(monkeypatch):
    step = tuned.TreeDecoder.step
    monkeypatch.setattr(tuned.TreeDecoder, "step", lambda self, tokens: step(self, tokens * 0))
    monkeypatch.setattr(tuned.TunedEngine, "burst", 8)
    learner, request = open_learner("llama", native_kernels=False), requests()[0]
    (sample,) = learner.sample([request], Decoding(9, 1.0, ()))
    plain = tiny.plain_logprobs(learner.policy, request.prompt_ids, sample.sampled_ids)
    assert sample.logprobs == pytest.approx(plain.tolist(), abs=1e-4)
