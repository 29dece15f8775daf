"""A tape is a cache: with all of it, some of it or none, a gradient has the same bits."""

import numpy as np
import pytest
import torch

from solorl.backends.protocol import Decoding, Request
from solorl.engine.base import Scored
from tests import tiny
from tests.engine.test_architectures import assert_matches_plain, on_both_kernels, open_learner, requests
from tests.engine.test_memory import gradient_of, open_with, sampled_update

DECODING = Decoding(8, 0.7, (2, 3), prompt_logprob=True, for_update=True)
OTHER_SETTINGS = [
    {"reuse_activations": False},
    {"gradient_checkpointing": True},
    {"memory_gb": 1e-5},
    {"memory_gb": 4e-4},
    {"memory_gb": 1.0},
]


def many_requests(copies=12):
    return [Request(request.prompt_ids, seed) for seed, request in enumerate(requests(shared=0) * copies)]


def kept_share(learner):
    tape = learner._tape
    return tape and min(map(tape.kept, learner.engine._activations.widths)) / tape.rows


@pytest.mark.parametrize("architecture", tiny.TUNED)
@pytest.mark.parametrize("rank", [4, 0])
def test_neither_memory_nor_a_tape_changes_a_bit_of_samples_or_gradients(architecture, rank):
    advantages, shares = np.cos(range(40)).clip(0).tolist(), set()
    live = open_learner(architecture, rank, token_budget=20)
    update = sampled_update(live, many_requests(4), DECODING, advantages)
    expected = gradient_of(live, update)
    assert torch.equal(gradient_of(live, update), expected), "a replay, which has no tape"
    for settings in OTHER_SETTINGS:
        other = open_learner(architecture, rank, token_budget=20, **settings)
        assert sampled_update(other, many_requests(4), DECODING, advantages) == update, settings
        shares.add(kept_share(other))
        assert torch.equal(gradient_of(other, update), expected), settings
    assert {None, 0, 1} <= shares


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "phi3"])
@pytest.mark.parametrize("budget", [20, 1024])
def test_a_tape_of_only_some_rows_gives_the_same_bits_and_the_plain_gradient(architecture, budget):
    learner, batch = open_learner(architecture, token_budget=budget), many_requests(3)
    learner.engine._allowance = lambda length: 90
    update = sampled_update(learner, batch, DECODING)
    assert 0 < kept_share(learner) < 1
    assert torch.equal(gradient_of(learner, update), gradient_of(learner, update))
    assert_matches_plain(learner, batch)


@on_both_kernels
@pytest.mark.parametrize("layer", [0, 1])
def test_layers_without_an_adapter_leave_the_plain_gradient(native, layer):
    targets = [f"layers.{layer}.self_attn.q_proj", f"layers.{layer}.mlp.down_proj"]
    assert_matches_plain(open_learner("llama", targets=targets, native_kernels=native), requests())


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_torchs_kernels_keep_no_tape_of_sampling_and_memory_changes_no_gradient(architecture):
    live = open_learner(architecture, token_budget=40, native_kernels=False)
    update = sampled_update(live, many_requests(3), DECODING)
    assert live._tape is None
    for settings in OTHER_SETTINGS:
        other = open_learner(architecture, token_budget=40, native_kernels=False, **settings)
        assert torch.equal(gradient_of(other, update), gradient_of(live, update)), settings


@pytest.mark.parametrize(
    "config", [{"hidden_act": "gelu"}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}]
)
def test_a_model_whose_rows_depend_on_their_batch_keeps_no_tape_of_sampling(config):
    learner = open_with(tiny.model(**config))
    learner.sample(requests(), DECODING)
    assert learner.describe().items() >= {"path": "tuned", "kernels": "native"}.items()
    assert learner._tape is None


def test_a_taped_update_runs_each_part_once_and_a_replay_decodes_nothing():
    learner, passes = open_learner("llama", token_budget=30), []
    update = sampled_update(learner, many_requests(), DECODING)
    learner.policy.get_input_embeddings().register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    learner.backward(update)
    parts = len(passes)
    learner.backward(update)
    assert parts > 1
    assert passes == [True] * parts + [False, True] * parts


def test_a_tape_serves_no_update_after_the_weights_have_changed():
    learner, twin = open_learner("llama"), open_learner("llama", reuse_activations=False)
    for each in learner, twin:
        update = sampled_update(each, requests(), DECODING)
        each.update(update)
    assert torch.equal(gradient_of(learner, update), gradient_of(twin, update))


@pytest.mark.parametrize("memory_gb", [None, 1e-4])
def test_every_step_and_pass_is_lent_the_same_memory(memory_gb):
    def step():
        learner.backward(sampled_update(learner, many_requests(), Decoding(8, 1.0, (), for_update=True)))
        return learner.engine._activations._blocks

    learner = open_learner("llama", token_budget=30, memory_gb=memory_gb)
    assert step() is step()


def test_what_a_tape_has_no_room_for_is_computed_again():
    learner, batch = open_learner("llama", token_budget=3), [Request((5,), seed) for seed in range(25)]
    pool = learner.engine._activations
    learner.engine.new_tape = lambda *_: pool.tape(160, dict.fromkeys(pool.widths, 160))
    update = sampled_update(learner, batch, Decoding(8, 1.0, (), for_update=True))
    assert learner._tape.overflowed
    assert torch.equal(gradient_of(learner, update), gradient_of(learner, update))


@on_both_kernels
def test_without_a_tape_autograd_holds_one_layers_graph_at_a_time(native):
    def kept_by_autograd(learner):
        sizes, sequences = [], [Scored.of(datum).inputs for datum in update.datums]
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            list(learner.engine.forwards(sequences, None))
        return sum(sizes)

    tuned, plain = (open_learner("llama", path=path, native_kernels=native) for path in ("auto", "batched"))
    update = sampled_update(tuned, requests(), Decoding(8, 1.0, ()))
    assert kept_by_autograd(tuned) < kept_by_autograd(plain) / 4
