"""Keys that are kept between turns save work, and change nothing."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from solorl.backends.protocol import Update
from solorl.engine import turns
from solorl.engine.kernels import branches
from solorl.engine.tree import continued, count_nodes
from solorl.records import Datum, Decoding, Loss, Request
from tests import tiny
from tests.engine.test_architectures import STOPS, on_both_kernels, open_learner, requests, unpacked
from tests.engine.test_memory import gradient_of, open_with

DECODING = Decoding(6, 0.7, STOPS, for_update=True, goes_on=True)


def play(learner, count=4, decoding=DECODING, ending=0.15, before=lambda turn: None, batch=None):
    """Episodes of up to `count` turns, whose environment answers with a few ids or none, as datums."""
    live = dict(enumerate(batch or requests()))
    datums = [Datum(request.prompt_ids, (), (), (), ()) for request in live.values()]
    for turn in range(count):
        before(turn)
        asked = tuple(live.values())
        samples, decoding = learner.sample(asked, decoding), replace(decoding, earlier=(*decoding.earlier, asked))
        for (number, request), sample in zip([*live.items()], samples, strict=True):
            random, so_far = np.random.default_rng([number, turn]), datums[number]
            bridge = len(request.prompt_ids) - len(so_far.prompt_ids + so_far.sampled_ids)
            mask = so_far.action_mask + (0,) * bridge + (1,) * len(sample.logprobs)
            ids, logprobs = request.prompt_ids + sample.sampled_ids, so_far.sampler_logprobs + (0.0,) * bridge
            datums[number] = Datum(so_far.prompt_ids, ids[-len(mask) :], mask, logprobs + sample.logprobs, mask)
            live[number] = Request(ids + tuple(random.integers(3, 6, random.integers(9)).tolist()), 100 * turn + number)
            if random.random() < ending:
                del live[number]
    return datums


def count_tokens(learner):
    counts = []
    learner.policy.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    return counts


def assert_plain(learner, datums):
    for datum in datums:
        with unpacked(), torch.no_grad():
            plain = tiny.plain_logprobs(learner.policy, datum.prompt_ids, datum.sampled_ids, DECODING.temperature)
        assert datum.sampler_logprobs == pytest.approx((plain * torch.tensor(datum.action_mask)).tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt2"])
def test_on_native_kernels_samples_and_gradients_have_the_bits_of_computing_afresh(architecture):
    learner = open_learner(architecture, token_budget=20)
    update = Update(play(learner, decoding=replace(DECODING, goes_on=False)), Loss(), DECODING.temperature, 0.0)
    expected, whole = gradient_of(learner, update), learner.engine.budget
    for budget in {}, {"rows": 3}, {"memory": 120 * learner.engine.cache_bytes}, {"memory": 1}:
        learner.engine.budget = replace(whole, **budget)
        assert play(learner) == update.datums, budget
        assert torch.equal(gradient_of(learner, update), expected), budget


@pytest.mark.parametrize(
    ("architecture", "way"), [("gpt2", "plain"), ("gemma2", "plain"), ("qwen3", "cramped"), ("llama", "bursts")]
)
def test_on_torchs_kernels_every_turn_matches_a_plain_pass(architecture, way, monkeypatch):
    learner = open_learner(architecture, native_kernels=False, token_budget=7 if way == "cramped" else None)
    learner.engine.burst = 3 * (way == "bursts")
    if way == "cramped":
        learner.engine.budget.memory = 200 * learner.engine.cache_bytes
        monkeypatch.setattr(branches, "_LONGEST_BLOCK", 3)
    assert_plain(learner, play(learner, 3))


@on_both_kernels
def test_eight_turns_compute_each_token_once(native):
    learner = open_learner("llama", native_kernels=native)
    learner.engine.budget.rows, counts = 8, count_tokens(learner)
    datums = play(learner, 8, ending=0)
    held, computed = count_nodes([each.prompt_ids + each.sampled_ids[:-1] for each in datums]), sum(counts)
    assert held <= computed <= 1.05 * held


def test_the_update_reuses_the_activations_of_all_turns():
    learner, passes = open_learner("llama"), []
    datums = play(learner)
    learner.policy.get_input_embeddings().register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    learner.backward(Update(datums, Loss(), DECODING.temperature, 0.0))
    assert passes == [True] and learner.engine.kept is None


@on_both_kernels
def test_losing_the_keys_between_turns_changes_no_bit(native):
    learner = open_learner("llama", native_kernels=native)
    other = replace(DECODING, earlier=(tuple(requests(seed=1)), tuple(requests())))
    expected, counts = play(learner), count_tokens(learner)
    assert play(learner, decoding=other) == expected
    once = sum(counts)
    assert play(learner, decoding=other, before=lambda now: now == 2 and learner.engine.weights_changed()) == expected
    assert 2 * once < sum(counts) < 3 * once


@on_both_kernels
def test_keys_of_other_weights_are_not_used(native, tmp_path):
    learner, other = open_learner("llama", native_kernels=native), open_learner("llama")
    other.update(Update(play(other, 1), Loss(), DECODING.temperature, 0.1))
    other.save(tmp_path)
    first = play(learner, 1)
    learner.load(tmp_path)
    assert_plain(learner, play(learner, 1, batch=[Request(each.prompt_ids + each.sampled_ids, 0) for each in first]))


@on_both_kernels
def test_kept_and_running_keys_stay_within_the_memory(native):
    learner, rooms = open_learner("llama", native_kernels=native), []
    engine = learner.engine
    engine.budget.memory = 400 * engine.cache_bytes
    engine.kernels = replace(
        engine.kernels, cache=lambda room, real=engine.kernels.cache: rooms.append(room) or real(room)
    )

    def check(turn):
        if turn:
            running = rooms[-1].shared + rooms[-1].rows * (rooms[-1].rest + rooms[-1].sampled)
            kept = sum(pool.nbytes for pool in engine.kept._pools)
            assert 0 < kept <= engine.budget.memory - (running - rooms[-1].shared) * engine.cache_bytes

    assert_plain(learner, play(learner, 5, before=check))


def test_a_call_that_runs_out_of_memory_halfway_leaves_no_keys_behind(monkeypatch):
    learner = open_learner("llama")
    expected, failures = play(learner), [0] * 12 + [1]

    def fill(kept, layers, real=turns.KeptKeys.fill):
        if failures and failures.pop(0):
            raise torch.OutOfMemoryError
        real(kept, layers)

    monkeypatch.setattr(turns.KeptKeys, "fill", fill)
    assert play(learner) == expected and not failures


def test_nothing_is_kept_for_one_turn_or_where_positions_rescale_the_keys():
    learner = open_learner("llama")
    play(learner, 1)
    learner.sample(requests(), replace(DECODING, goes_on=False))
    assert learner.engine.kept is None
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for other in open_with(tiny.model(rope_parameters=rope)), open_learner("mamba2"):
        assert_plain(other, play(other, 2))
        assert other.engine.kept is None


@settings(derandomize=True, deadline=None)
@given(*[st.lists(st.lists(st.integers(0, 1), max_size=4).map(tuple), max_size=6, unique=True)] * 2)
def test_a_sequence_continues_the_longest_that_it_begins_with(earlier, sequences):
    starts = [[start for start in earlier if each[: len(start)] == start] for each in sequences]
    assert continued(earlier, sequences) == [earlier.index(max(each, key=len)) if each else -1 for each in starts]
