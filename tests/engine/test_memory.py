"""The engine does no more work, and holds no more, than it must. Sizes are counted, never timed."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from solorl.backends.local.learner import LocalLearner
from solorl.backends.local.policy import add_lora
from solorl.backends.local.settings import LocalSettings
from solorl.backends.protocol import Decoding, Update
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.engine.head import Head
from solorl.engine.kernels.sets import NATIVE, TORCH
from solorl.engine.tree import TokenTree, count_nodes
from solorl.errors import BackendError
from solorl.models.settings import ModelSettings
from solorl.records import Datum, Loss
from tests import tiny
from tests.engine.test_architectures import open_learner, requests


class Largest(TorchDispatchMode):
    """The most elements in any tensor that an operation gives."""

    elements = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def sampled_update(learner, batch, decoding, advantages=None):
    samples = learner.sample(batch, decoding)
    datums = [
        Datum(request.prompt_ids, s.sampled_ids, (1,) * len(s.logprobs), s.logprobs, (advantage,) * len(s.logprobs))
        for request, s, advantage in zip(batch, samples, advantages or np.cos(range(len(batch))), strict=True)
    ]
    return Update(datums, Loss(), decoding.temperature, 1e-2)


def gradient_of(learner, update):
    learner.backward(update)
    return torch.cat([weight.grad.flatten() for weight in learner.weights.values()])


@pytest.mark.parametrize("frozen", [True, False])
def test_logits_exist_a_chunk_at_a_time(frozen):
    layer, rows = torch.nn.Linear(4, 150_000, bias=False).requires_grad_(not frozen), 300
    hidden, saved = torch.randn(rows, 4, requires_grad=True), []
    keep = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t)
    with Largest() as largest:
        with keep:
            logprobs = Head(layer).logprobs(hidden, np.arange(rows), list(range(rows)), 1.0)
        logprobs.sum().backward()
    assert largest.elements < 60 * 150_000
    assert sum(saved) < 150_000
    assert logprobs.tolist() == pytest.approx(layer(hidden).log_softmax(-1).diagonal().tolist(), abs=1e-4)


PEAK_OF_LOGITS = """
import resource, sys
from solorl import process
process.tune()
import numpy as np, torch
from solorl.engine.head import Head

rows, dtype = 1500, getattr(torch, sys.argv[1])
head = Head(torch.nn.Linear(4, 150_000, bias=False, dtype=dtype).requires_grad_(False))
hidden, before = torch.randn(rows, 4, dtype=dtype, requires_grad=True), resource.getrusage(0).ru_maxrss
head.logprobs(hidden, np.arange(rows), list(range(rows)), 1.0).sum().backward()
print((resource.getrusage(0).ru_maxrss - before) * 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it is about glibc's heap")
@pytest.mark.parametrize("dtype, limit", [("float32", 2e8), ("bfloat16", 5.5e8)])
def test_chunks_of_logits_do_not_pile_up_in_the_heap(dtype, limit):
    assert int(subprocess.check_output([sys.executable, "-c", PEAK_OF_LOGITS, dtype])) < limit


@pytest.mark.parametrize("kernels, size", [(NATIVE, 8), (TORCH, 2)], ids=["native", "torch"])
def test_no_mask_is_quadratic_in_the_batch(kernels, size):
    def largest_tensor(count):
        tree = TokenTree([(1, 2, first, *range(30)) for first in range(count)])
        states = torch.zeros(1, 1, len(tree), size)
        with Largest() as largest:
            kernels.attention(tree)(0, states, states, states, 1.0, None, None)
        return largest.elements

    assert largest_tensor(200) <= 10 * largest_tensor(20)


def test_each_prefix_is_computed_once_and_zero_advantages_not_at_all():
    learner, batch, tokens = open_learner("llama"), requests(), []
    embedding, decoding = learner.policy.get_input_embeddings(), Decoding(8, 1.0, tuple(range(60)), for_update=True)
    embedding.register_forward_hook(lambda _, inputs, output: tokens.append(inputs[0].numel()))
    update = sampled_update(learner, batch, decoding, [0.0] * 4 + [1.0] * 6)
    sequences = [datum.prompt_ids + datum.sampled_ids[:-1] for datum in update.datums]
    assert sum(tokens) == count_nodes(sequences)
    tokens.clear()
    learner.update(update)
    assert sum(tokens) == count_nodes(sequences[4:])


def open_with(model):
    blueprint = Blueprint(ModelSettings(name="tiny"), OptimizerSettings(), 0)
    return LocalLearner(blueprint, LocalSettings(device="cpu"), add_lora(model, 4, 8, 0))


def test_a_bfloat16_model_trains_float32_adapters():
    learner = open_with(tiny.model().bfloat16())
    update = sampled_update(learner, requests(), Decoding(6, 1.0, ()))
    exact = gradient_of(open_with(tiny.model().bfloat16().float()), update)
    gradient = gradient_of(learner, update)
    assert learner.describe()["path"] == "tuned"
    assert gradient.dtype == torch.float32
    assert torch.cosine_similarity(gradient, exact, 0) > 0.99


def test_running_out_of_memory_halves_the_budget_keeps_the_objective_and_is_replayed_alike():
    learner, limit = open_learner("llama", reuse_activations=False, token_budget=96), [24]
    decoding = Decoding(6, 1.0, ())
    update = sampled_update(learner, requests(), decoding)
    expected = gradient_of(learner, update)

    def refuse(_, inputs):
        if inputs[0].numel() > limit[0]:
            raise torch.OutOfMemoryError

    learner.policy.get_input_embeddings().register_forward_pre_hook(refuse)
    assert torch.allclose(gradient_of(learner, update), expected, atol=1e-5)
    assert learner.engine.budget.tokens < 24
    assert [s.sampled_ids for s in learner.sample(requests(), decoding)] == [d.sampled_ids for d in update.datums]
    replaying, result = open_learner("llama", token_budget=96), learner.update(update)
    assert result.token_budgets == (learner.engine.budget.tokens,)
    assert replaying.update(replace(update, token_budgets=result.token_budgets)) == result
    assert all(map(torch.equal, replaying.weights.values(), learner.weights.values()))
    assert replaying.engine.budget.tokens == 96
    limit[0], learner.engine.budget.tokens = 0, 2
    with pytest.raises(BackendError, match="Out of memory on a single sequence"):
        learner.backward(update)
