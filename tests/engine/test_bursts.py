"""Decoding as a GPU does it, several tokens between looks from the host."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from solorl.backends.protocol import Decoding
from solorl.engine import bursts
from solorl.engine.kernels import attention
from solorl.engine.scheduler import generate
from solorl.errors import BackendError
from tests import tiny
from tests.engine.test_architectures import STOPS, open_learner, requests

DECODING = Decoding(30, 0.7, STOPS[:12], state_positions=(0, 3, 9))
CROSSINGS = ("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "unique", "lift_fresh")
"""Operations that wait for a value from the device, or send one to it."""


class Recording(TorchDispatchMode):
    """As a CUDA graph: it replays operations on the tensors that they first had, and runs no Python of the step."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert operation.overloadpacket.__name__ not in CROSSINGS
        result = operation(*arguments, **(keywords or {}))
        self.operations.append((operation, arguments, keywords or {}, result))
        return result

    def replay(self):
        latest = {}

        def current(value):
            return latest.get(id(value), value)

        for operation, *given, first in self.operations:
            arguments, keywords = tree_map(current, given)
            results = zip(tree_leaves(first), tree_leaves(operation(*arguments, **keywords)), strict=True)
            latest |= {id(old): new for old, new in results if isinstance(old, torch.Tensor)}


def open_in_bursts(architecture, burst=8, **settings):
    learner = open_learner(architecture, native_kernels=False, **settings)
    learner.engine.burst = burst
    return learner


def assert_same_samples(actual, expected):
    assert [(s.sampled_ids, s.stop_reason) for s in actual] == [(s.sampled_ids, s.stop_reason) for s in expected]
    for ours, plain in zip(actual, expected, strict=True):
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
        assert len(ours.features.states) == len(plain.features.states)
        for index in range(len(plain.features.states)):
            assert ours.features.state(index) == pytest.approx(plain.features.state(index), abs=1e-2)


@pytest.mark.parametrize("architecture", tiny.TUNED)
def test_a_recorded_step_needs_no_host_and_replays_to_the_same_samples(monkeypatch, architecture):
    replays = []

    def repeat(step, count, device):
        step()
        with Recording() as recording:
            step()
        for _ in range(count - 2):
            replays.append(recording.replay())

    monkeypatch.setattr(bursts, "repeat_as_graph", repeat)
    learner = open_in_bursts(architecture)
    monkeypatch.setattr(attention, "_FUSED", None)
    learner.engine.graphs, learner.engine.projections, learner.engine.head._product = True, [], None  # as on a GPU
    assert_same_samples(learner.sample(requests(), DECODING), open_learner(architecture).sample(requests(), DECODING))
    assert len(replays) > 6


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "mamba2", "cohere", "opt"])
def test_bursts_give_the_same_samples_on_the_batched_path(architecture):
    expected = open_learner(architecture).sample(requests(), DECODING)
    assert_same_samples(open_in_bursts(architecture).sample(requests(), DECODING), expected)


@pytest.mark.parametrize("seed", range(10))
def test_any_burst_and_any_room_give_the_same_samples(seed):
    random = np.random.default_rng(seed)
    learner = open_in_bursts("qwen3", int(random.choice([1, 3, 64])))
    learner.engine.budget.rows, learner.engine.head.chunk_rows = map(int, random.integers(1, 9, 2))
    decoding = Decoding(int(random.choice([1, 2, 50])), float(random.choice([0, 1])), STOPS[: random.choice([0, 9])])
    batch, should_stop = requests(seed, int(random.choice([0, 20]))), lambda tokens: sum(tokens) % 37 == 0
    engines = learner.engine, open_learner("qwen3").engine
    assert_same_samples(*(generate(engine, batch, decoding, should_stop=should_stop) for engine in engines))


def test_logits_that_break_within_a_burst_are_reported():
    learner = open_in_bursts("gpt2")
    prompt = requests()[0]
    learner.engine.model.transformer.wpe.weight[len(prompt.prompt_ids) + 2] = torch.nan
    with pytest.raises(BackendError, match="not finite"):
        learner.sample([prompt], Decoding(8, 1.0, ()))
