import functools

import numpy as np
import pytest
import torch

from solorl.backends.local.learner import LocalLearner
from solorl.backends.local.policy import add_lora
from solorl.backends.local.settings import LocalSettings
from solorl.backends.protocol import Decoding, Request, Update
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.models.bitmamba.bitlinear import BitLinear
from solorl.models.bitmamba.configuration_bitmamba import BitMambaConfig
from solorl.models.bitmamba.modeling_bitmamba import BitMambaForCausalLM
from solorl.models.bitmamba.scan import chunked_scan, recurrent_step
from solorl.models.settings import ModelSettings
from solorl.records import Datum, Loss
from tests import tiny
from tests.models.bitmamba import small

SHAPES = pytest.mark.parametrize("shape", [{}, small.HYBRID], ids=["pure", "hybrid"])


def open_learner(policy, **settings):
    blueprint = Blueprint(ModelSettings(name="small"), OptimizerSettings(), 0)
    return LocalLearner(blueprint, LocalSettings(device="cpu", **settings), policy)


def sampled_datums(learner, max_tokens=12):
    """Groups and single prompts of unequal length, whose replies end at different times."""
    prompts = [(5, 6, 7)] * 3 + [tuple(range(9, 30)), (4,), (8, 9)]
    decoding = Decoding(max_tokens, 0.8, tuple(range(20)))
    samples = learner.sample([Request(prompt, seed) for seed, prompt in enumerate(prompts)], decoding)
    return [
        Datum(prompt, s.sampled_ids, (1,) * len(s.logprobs), s.logprobs, (row - 2.5,) * len(s.logprobs))
        for row, (prompt, s) in enumerate(zip(prompts, samples, strict=True))
    ]


@pytest.mark.parametrize(
    ("attention", "layers", "parameters", "tensors"),
    [(False, [], 395_115_264, 363), (True, [6, 19, 32], 383_179_488, 351)],
)
def test_the_default_shape_has_the_published_size(attention, layers, parameters, tensors):
    with torch.device("meta"):
        model = BitMambaForCausalLM(BitMambaConfig(attention_layers=attention))
    assert sum(weight.numel() for weight in model.parameters()) == parameters
    assert len(model.state_dict()) == tensors
    assert model.config.attention_layers == layers


def test_weights_start_as_published():
    block = small.model(hidden_size=128).layers[0]
    steps = torch.nn.functional.softplus(block.dt_bias)
    assert block.A_log.exp().tolist() == pytest.approx(list(range(1, 17)))
    assert block.D.tolist() == [1] * 16
    assert 0.001 <= steps.min() < steps.max() <= 0.1
    assert block.out_proj.weight.var().item() == pytest.approx(1 / 256, rel=0.05)


def test_bitlinear_passes_gradients_straight_through_both_roundings():
    layer = BitLinear(4, 1)
    layer.weight.data = torch.tensor([[2.0, -0.5, 0.25, -1.25]])  # -0.5 is exactly at the threshold
    inputs = torch.tensor([[1.0, -2.0, 0.3, 4.0]], requires_grad=True)
    layer(inputs).sum().backward()
    normed = torch.nn.functional.layer_norm(inputs, (4,))
    scale = 127 / normed.abs().max()
    torch.testing.assert_close(layer.weight.grad, (normed * scale).round() / scale)
    torch.testing.assert_close(inputs.grad, torch.autograd.grad(normed @ torch.tensor([1.0, -1, 0, -1]), inputs)[0])


@SHAPES
@pytest.mark.parametrize("chunk_size", [1, 5, 256])
@torch.no_grad()
def test_the_scan_recurrent_decoding_and_a_plain_loop_agree(shape, chunk_size):
    model = small.model(chunk_size=chunk_size, **shape).double()
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)  # gains of 1 would hide a misplaced norm
    ids = torch.randint(200, (1, 23))
    plain = small.plain_logits(model, ids[0].numpy())
    np.testing.assert_allclose(model(ids).logits[0], plain, atol=1e-9)
    for pieces in (1, [7, 1, 1, 14]):
        cache, logits = None, []
        for piece in ids.split(pieces, 1):
            output = model(piece, cache=cache, use_cache=True)
            cache, logits = output.cache, [*logits, output.logits[0]]
        np.testing.assert_allclose(torch.cat(logits), plain, atol=1e-9)


def test_the_scan_has_the_gradient_of_the_recurrence_even_where_decay_is_total():
    torch.manual_seed(0)
    shapes = [(2, 9, 3, 4), (2, 9, 3), (2, 9, 5), (2, 9, 5), (2, 3, 4, 5)]
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    inputs, rates, writes, reads, start = leaves

    def gradients(scan):
        outputs, state = scan(inputs, -rates.exp() * torch.tensor([0.1, 1, 1e4]), writes, reads)
        return torch.autograd.grad(outputs.sin().sum() + state.sin().sum(), leaves)

    def stepwise(*terms):
        state, outputs = start, []
        for token in zip(*(term.split(1, 1) for term in terms), strict=True):
            output, state = recurrent_step(*token, state)
            outputs.append(output)
        return torch.cat(outputs), state

    torch.testing.assert_close(gradients(lambda *terms: chunked_scan(*terms, start, 4)), gradients(stepwise))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_deep_model_samples_with_the_log_probabilities_that_it_learns_from(dtype, caplog):
    """In float32 throughout, a model this deep and wide is off by whole units."""
    model = small.model(hidden_size=256, num_hidden_layers=12, head_dim=64, attention_layers=True, chunk_size=8)
    learner = open_learner(model.to(dtype))
    assert learner.describe()["path"] == "batched" and learner.describe()["quantized"] and not caplog.records
    datums = sampled_datums(learner)
    for datum, learned in zip(datums, learner.logprobs(datums, 0.8), strict=True):
        assert learned == pytest.approx(datum.sampler_logprobs, abs=1e-4)


@SHAPES
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_learner_has_the_gradient_of_plain_forward_passes(shape, checkpointing):
    learner = open_learner(small.model(chunk_size=4, **shape), gradient_checkpointing=checkpointing, token_budget=64)
    datums = sampled_datums(learner)
    learner.backward(Update(datums, Loss(), 0.8, 0.0))
    plain = [tiny.plain_logprobs(learner.policy, d.prompt_ids, d.sampled_ids, 0.8).sum() for d in datums]
    loss = -sum(logprob * datum.advantages[0] for logprob, datum in zip(plain, datums, strict=True))
    weights = list(learner.weights.values())
    for weight, expected in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        assert (weight.grad - expected).norm() < 1e-3 * expected.norm()


@SHAPES
def test_the_checkpointing_switch_of_transformers_computes_blocks_again_for_the_same_gradient(shape):
    model, ids, calls = small.model(**shape).train(), torch.arange(5, 14)[None], []
    model.layers[0].norm.register_forward_hook(lambda *_: calls.append(1))
    plain = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    torch.testing.assert_close(torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters())), plain)
    assert len(calls) == 3


@pytest.mark.parametrize("make", [small.model, functools.partial(tiny.model, "mamba2")], ids=["bitmamba", "mamba2"])
def test_recurrent_states_count_against_the_memory_budget_however_short_the_rollouts(make):
    engine = open_learner(make(state_size=256), memory_gb=1e-3).engine
    with torch.no_grad(), engine.decoder([(5,)], 64, 1, None) as decoder:
        assert 1 < decoder.capacity <= 1e6 / (2 * 64 * 256 * 4)


@pytest.mark.parametrize("rank", [0, 4])
def test_sampling_follows_an_update(rank):
    learner = open_learner(add_lora(small.model(), rank, 8, 0) if rank else small.model())
    before = sampled_datums(learner)
    learner.update(Update(before, Loss(), 0.8, 0.03))
    after = sampled_datums(learner)
    assert after != before
    gaps = np.concatenate(learner.logprobs(after, 0.8)) - np.concatenate([d.sampler_logprobs for d in after])
    assert np.median(abs(gaps)) < 1e-4


@SHAPES
@pytest.mark.parametrize("beams", [1, 2])
def test_generate_gives_the_same_tokens_with_a_cache_and_padding_as_without(shape, beams):
    model, options = small.model(**shape), dict(max_new_tokens=6, num_beams=beams, pad_token_id=0)
    ids = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    batched = model.generate(ids, attention_mask=(ids > 0).long(), use_cache=True, **options)
    assert batched[0, 2:].tolist() == model.generate(ids[:1, 2:], use_cache=False, **options)[0].tolist()
