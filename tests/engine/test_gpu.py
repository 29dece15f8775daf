"""The GPU's way of computing. Tests marked `gpu` need one; the others take that way on a CPU."""

import json

import pytest
import torch

import solorl
from solorl.backends.protocol import Decoding
from solorl.engine import selection, tuned
from solorl.engine.kernels import attention, sets
from tests import runs, tiny
from tests.engine.test_architectures import assert_matches_plain, open_learner, requests
from tests.engine.test_bursts import DECODING, assert_same_samples
from tests.engine.test_memory import gradient_of, sampled_update
from tests.training.folders import ARMS

gpu = pytest.mark.gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(selection, "TORCH", sets.GPU)
        monkeypatch.setattr(tuned, "can_pack", lambda *_: False)
        monkeypatch.setattr(attention, "_STACKING", {"cpu"})
    return {"device": request.param, "native_kernels": False}


@pytest.mark.parametrize("architecture", [*tiny.TUNED, "qwen3_5_text", "mamba2"])
def test_it_gives_plain_logprobs_and_gradients_also_after_an_update(device, architecture):
    learner = open_learner(architecture, **device)
    assert learner.describe().items() >= {"path": "tuned" if architecture in tiny.TUNED else "batched"}.items()
    assert learner.describe()["kernels"] == "gpu"
    assert_matches_plain(learner, requests())
    learner.step(0.0, 1e-2)
    assert_matches_plain(learner, requests(1))


@pytest.mark.parametrize(("rank", "budget", "recompute"), [(4, 8192, False), (0, 150, False), (4, 200, True)])
def test_trees_of_many_blocks_give_the_plain_gradient(device, rank, budget, recompute):
    learner = open_learner("qwen3", rank, token_budget=budget, gradient_checkpointing=recompute, **device)
    assert_matches_plain(learner, requests(rank, 140, 120), 40)


def test_the_starting_model_is_scored_without_its_adapter(device):
    learner = open_learner("llama", **device)
    datums = sampled_update(learner, requests(), Decoding(5, 1.0, ())).datums
    with learner.policy.disable_adapter():
        plain = tiny.plain_logprobs(learner.policy, datums[0].prompt_ids, datums[0].sampled_ids).tolist()
    assert learner.logprobs(datums, 1.0, initial=True)[0] == pytest.approx(plain, abs=1e-4)
    assert learner.logprobs(datums, 1.0)[0] == pytest.approx(datums[0].sampler_logprobs, abs=1e-4)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
def test_bfloat16_gives_nearly_the_float32_gradient_and_the_same_bits_each_time(device, architecture):
    narrow = open_learner(architecture, stored=torch.bfloat16, held=torch.bfloat16, **device)
    update = sampled_update(narrow, requests(0, 140, 120), Decoding(20, 1.0, ()))
    gradient = gradient_of(narrow, update)
    exact = gradient_of(open_learner(architecture, stored=torch.bfloat16), update)
    assert gradient.dtype == torch.float32
    assert torch.cosine_similarity(gradient.cpu(), exact, 0) > 0.98
    assert all(torch.equal(gradient, gradient_of(narrow, update)) for _ in range(3))
    assert narrow.engine.ordered


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=gpu)])
def test_keys_with_a_large_common_part_keep_their_scores_in_bfloat16(monkeypatch, place):
    monkeypatch.setattr(attention, "_FUSED", None)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 4, 1, 64), torch.randn(3, 2, 90, 64), torch.randn(3, 2, 90, 64)
    query[..., :4], key[..., :4] = 30, 150
    narrow = [each.bfloat16().to(place) for each in (query, key, value, torch.zeros(3, 1, 1, 90))]
    exact = attention.scaled_dot_product_attention(*(each.double() for each in narrow), scale=0.125, enable_gqa=True)
    assert torch.dist(attention.attend_in_part(*narrow, 0.125, None)[0].double(), exact) < 0.02 * exact.norm()


@gpu
@pytest.mark.parametrize("architecture", [*tiny.TUNED, "qwen3_5_text", "mamba2"])
@pytest.mark.parametrize("graphs", [False, True])
def test_a_gpu_samples_what_a_cpu_does(architecture, graphs):
    learner = open_learner(architecture, device="cuda", cuda_graphs=graphs)
    assert learner.engine.graphs == (graphs and architecture in tiny.TUNED)
    assert_same_samples(learner.sample(requests(), DECODING), open_learner(architecture).sample(requests(), DECODING))


@gpu
def test_a_gpu_that_runs_out_of_memory_goes_on_with_less():
    learner = open_learner("llama", device="cuda", token_budget=1 << 16)
    batch = [request for seed in range(40) for request in requests(seed, 100, 300)]
    update = sampled_update(learner, batch, Decoding(4, 1.0, ()))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held, expected = torch.cuda.memory_reserved(), gradient_of(learner, update)
    limit = held + (torch.cuda.max_memory_reserved() - held) / 2
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties().total_memory)
    try:
        assert torch.dist(gradient_of(learner, update), expected) < 1e-3 * expected.norm()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert learner.engine.budget.tokens < 1 << 16


@gpu
@pytest.mark.parametrize("rank", [4, 0])
def test_an_experiment_passes_preflight_and_learns_in_bfloat16(tiny_model, tmp_path, rank):
    settings = dict(model__lora_rank=rank, model__dtype="bfloat16", backend__device="cuda", sampling__max_tokens=12)
    solorl.compare(runs.recipe(tiny_model, steps=12, rollouts=32, arms=ARMS, **settings), tmp_path, quiet=True)
    checks = json.loads((tmp_path / "preflight.json").read_text())["checks"]
    assert {check["status"] for check in checks if check["name"].startswith("restored")} == {"pass"}
    rewards = [row["reward_mean"] for row in runs.rows(tmp_path / "groups/seed-0/metrics.jsonl")]
    assert max(rewards[-3:]) > rewards[0] + 0.1
