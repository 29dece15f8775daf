"""The expected gradient of a step equals the gradient of the expected reward, by enumerating a tiny policy.

The policy is a table of logits. It answers each of two prompts with a 0, which ends the reply, or with a 1 and then a
second token. A step holds two rollouts of each prompt, which makes 3 ** 4 outcomes.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from solorl.algorithms.datums import compute_advantages, make_datums
from solorl.algorithms.losses import BOUNDS, LossSettings
from solorl.backends.local.losses import datum_loss
from tests.rollouts import QUESTIONS, UNBIASED, baseline, rollout

REPLIES = [(0,), (1, 0), (1, 1)]
REWARDS = [[0.0, 1.0, 0.25], [0.9, -0.5, 0.5]]
STEP = [0, 0, 1, 1]
STATES = np.random.default_rng(0).normal(size=(2, 2, 6))
LOGITS = torch.tensor([[[0.2, -0.3], [1.0, 0.0]], [[-0.5, 0.4], [0.1, 0.6]]], dtype=torch.float64, requires_grad=True)
"""[prompt, position, token]"""


def logprobs(prompt, reply):
    return LOGITS[prompt].log_softmax(-1)[range(len(reply)), list(reply)]


def sampled(prompt, choice, step):
    reply = REPLIES[choice]
    states = STATES[prompt, : len(reply)]
    made = rollout(REWARDS[prompt][choice], prompt, step, 3 + prompt, len(reply), -prompt, states, QUESTIONS[prompt])
    return replace(made, sampled_ids=reply, sampler_logprobs=tuple(logprobs(prompt, reply).tolist()))


def expected_gradient(name, loss, earlier):
    random, settings = np.random.default_rng(1), LossSettings(type=loss)
    past = [[sampled(p, random.integers(3), step) for p in STEP * 8] for step in range(1, earlier + 1)]
    estimator, total = baseline(name, past), 0
    for step in itertools.product(*([sampled(p, choice, earlier + 1) for choice in range(3)] for p in STEP)):
        chance = math.exp(sum(sum(one.sampler_logprobs) for one in step))
        datums = make_datums(step, compute_advantages(estimator, step)[0], settings)
        for prompt, datum in zip(STEP, datums, strict=True):
            total += chance * datum_loss(settings.spec, datum, logprobs(prompt, datum.sampled_ids))
    return torch.autograd.grad(-total, LOGITS)[0]


def exact_gradient():
    total = sum(logprobs(p, reply).sum().exp() * REWARDS[p][c] for p in STEP for c, reply in enumerate(REPLIES))
    return torch.autograd.grad(total, LOGITS)[0]


@pytest.mark.parametrize("name", UNBIASED)
@pytest.mark.parametrize("earlier", [0, 3])
def test_with_each_baseline_the_expected_gradient_is_the_exact_one(name, earlier):
    found = expected_gradient(name, "importance_sampling", earlier)
    torch.testing.assert_close(found, exact_gradient(), atol=1e-9, rtol=0)


@pytest.mark.parametrize("loss", BOUNDS)
def test_with_each_loss_the_expected_gradient_is_the_exact_one_even_with_a_baseline_per_token(loss):
    torch.testing.assert_close(expected_gradient("probe-per-token", loss, 3), exact_gradient(), atol=1e-9, rtol=0)


def test_a_group_mean_that_includes_its_own_reward_shrinks_the_gradient_by_its_share():
    torch.testing.assert_close(expected_gradient("group", "importance_sampling", 0), exact_gradient() / 2)
