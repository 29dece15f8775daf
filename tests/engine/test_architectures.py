"""Every path, on every architecture, against plain transformers."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from solorl.backends.local.learner import LocalLearner
from solorl.backends.local.policy import add_lora
from solorl.backends.local.settings import LocalSettings
from solorl.backends.protocol import Decoding, Request, Update
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.engine.tuned import ARCHITECTURES
from solorl.models.settings import ModelSettings
from solorl.records import Datum, Loss
from tests import tiny

STOPS = tuple(range(2, 40))
TEMPERATURE = 0.7
on_both_kernels = pytest.mark.parametrize("native", [True, False], ids=["native", "torch"])


def open_learner(
    architecture, rank=4, stored=torch.float32, held=torch.float32, device="cpu", targets=None, **settings
):
    """`stored` is the precision of the checkpoint that the weights might have come from."""
    policy = tiny.model(architecture)
    for weight in policy.parameters():
        weight.data = weight.data.to(stored).to(held)
    if architecture in tiny.TUNED:
        policy.set_attn_implementation("eager")  # the only one that applies Gemma's cap on attention scores
    if rank:
        policy = add_lora(policy, rank, 8, 0, targets)
    for name, weight in policy.named_parameters():
        if "lora_B" in name or name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.05)
        elif name.endswith("norm.weight"):
            weight.data += 0.2 * torch.randn(weight.shape)
    blueprint = Blueprint(ModelSettings(name="tiny", lora_rank=rank), OptimizerSettings(), 0)
    return LocalLearner(blueprint, LocalSettings(device=device, **settings), policy.to(device))


def requests(seed=0, shared=5, longest=9):
    """Groups and single prompts of unequal length behind a shared prefix, one a prefix of another."""
    random = np.random.default_rng(seed)
    prefix = tuple(random.integers(3, 200, shared).tolist())
    prompts = [prefix + tuple(random.integers(3, 6, random.integers(1, longest)).tolist()) for _ in range(5)]
    prompts += [prompts[0]] * 3 + [(*prompts[1], 7, 8)] * 2
    return [Request(prompt, index) for index, prompt in enumerate(prompts)]


@contextmanager
def unpacked():
    """Packed weights as ordinary tensors, so that the plain model shares no kernel with the engine."""
    with torch._C.DisableTorchFunctionSubclass():
        yield


def assert_matches_plain(learner, batch, max_tokens=8):
    decoding = Decoding(max_tokens, TEMPERATURE, STOPS, prompt_logprob=True, for_update=True)
    samples = learner.sample(batch, decoding)
    random = np.random.default_rng(1)
    datums = []
    for index, (request, sample) in enumerate(zip(batch, samples, strict=True)):
        advantages = random.normal(size=len(sample.logprobs)) * (index != 2)
        ones = (1,) * len(advantages)
        datums.append(Datum(request.prompt_ids, sample.sampled_ids, ones, sample.logprobs, tuple(advantages)))
    loss, logprobs, _ = learner.backward(Update(datums, Loss(), TEMPERATURE, 0.0))
    gradients = {name: weight.grad for name, weight in learner.weights.items()}
    assert logprobs[2] is None

    learner.policy.zero_grad()
    plain_loss = 0
    for datum, sample, values in zip(datums, samples, logprobs, strict=True):
        with unpacked():
            plain = tiny.plain_logprobs(learner.policy, datum.prompt_ids, datum.sampled_ids, TEMPERATURE)
        assert sample.logprobs == pytest.approx(plain.tolist(), abs=1e-4)
        assert values is None or values == pytest.approx(plain.tolist(), abs=1e-4)
        if len(datum.prompt_ids) > 1:
            prompt = tiny.plain_logprobs(learner.policy, datum.prompt_ids[:1], datum.prompt_ids[1:])
            assert sample.features.prompt_logprob == pytest.approx(prompt.mean().item(), abs=1e-4)
        plain_loss -= ((plain - torch.tensor(sample.logprobs)).exp() * torch.tensor(datum.advantages)).sum()
    plain_loss.backward()
    assert loss == pytest.approx(plain_loss.item(), abs=1e-3)
    largest = max(weight.grad.norm() for weight in learner.weights.values() if weight.grad is not None)
    assert largest > 0
    for name, weight in learner.weights.items():
        if weight.grad is not None:
            assert (gradients[name] - weight.grad).norm() <= 1e-3 * weight.grad.norm() + 1e-5 * largest, name


def test_every_tuned_architecture_is_tested():
    assert set(tiny.TUNED) == ARCHITECTURES


@pytest.mark.parametrize("architecture", tiny.TUNED)
@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize("reuse", [True, False])
@on_both_kernels
def test_the_tuned_path_gives_plain_logprobs_and_gradients(architecture, rank, reuse, native):
    learner = open_learner(architecture, rank, reuse_activations=reuse, native_kernels=native)
    assert learner.describe().items() >= {"path": "tuned", "kernels": "native" if native else "torch"}.items()
    assert_matches_plain(learner, requests())


@pytest.mark.parametrize("architecture", [*tiny.BATCHED, "llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("rank", [4, 0])
@on_both_kernels
def test_the_batched_path_gives_plain_logprobs_and_gradients_also_after_an_update(architecture, rank, native):
    learner = open_learner(architecture, rank, path="batched", token_budget=40, native_kernels=native)
    cached = architecture != "rwkv"
    assert learner.describe()["path"] == ("batched" if cached else "batched, without a cache")
    assert learner.describe()["kernels"] == ("native" if native and cached else "torch")
    assert_matches_plain(learner, requests())
    learner.step(0.0, 1e-2)
    assert_matches_plain(learner, requests(1))


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text", "opt"])
def test_gradient_checkpointing_changes_no_gradient(architecture):
    assert_matches_plain(open_learner(architecture, reuse_activations=False, gradient_checkpointing=True), requests())


@pytest.mark.parametrize("seed", range(8))
@on_both_kernels
def test_any_budget_and_any_shape_of_batch_give_the_plain_gradient(seed, native):
    random = np.random.default_rng(seed)
    budget = int(random.integers(3, 200))
    learner = open_learner("qwen3", token_budget=budget, reuse_activations=bool(seed % 4), native_kernels=native)
    learner.engine.budget.rows = int(random.integers(1, 9))
    assert_matches_plain(learner, requests(seed, int(random.choice([0, 1, 90])), int(random.choice([2, 80]))), 40)
