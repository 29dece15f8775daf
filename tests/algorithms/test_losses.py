import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from solorl.algorithms.datums import make_datums
from solorl.algorithms.losses import BOUNDS, LossSettings, reference_loss
from solorl.algorithms.schedules import rate_factor
from solorl.backends.local.losses import datum_loss
from solorl.errors import RunError
from solorl.records import Datum, Loss
from tests.rollouts import rollout


@pytest.mark.parametrize("name", BOUNDS)
@pytest.mark.parametrize("seed", range(10))
def test_each_loss_and_its_gradient_match_the_float64_reference(name, seed):
    random, loss = np.random.default_rng(seed), LossSettings(type=name).spec
    mask, sampler = (1, 1, 0, 1, 1, 1), -random.random(6) * 3
    datum = Datum((1,), (2,) * 6, mask, tuple(sampler), tuple(random.normal(size=6) * mask))
    logprobs = torch.tensor(sampler + random.normal(0, [1e-4, 1.0][seed % 2], 6), requires_grad=True)
    value = datum_loss(loss, datum, logprobs)
    expected, gradient = reference_loss(loss, datum, logprobs.detach().numpy())
    assert value.item() == pytest.approx(expected, abs=1e-12)
    assert torch.autograd.grad(value, logprobs)[0].numpy() == pytest.approx(gradient, abs=1e-12)


@pytest.mark.parametrize(
    ("settings", "ratio", "advantage", "value", "slope"),
    [
        ({"type": "importance_sampling"}, 1.5, 2, -3, -3),
        ({"type": "ppo"}, 1.5, 2, -2.4, 0),
        ({"type": "ppo", "clip_high": 1.28}, 1.5, 2, -2.56, 0),
        ({"type": "ppo"}, 1.5, -2, 3, 3),
        ({"type": "ppo"}, 0.5, -2, 1.6, 0),
        ({"type": "cispo"}, 5, 2, 8, -8),
        ({"type": "gspo"}, 1.5, 2, -2.0008, 0),
    ],
)
def test_the_reference_gives_values_worked_by_hand(settings, ratio, advantage, value, slope):
    datum = Datum((1,), (2,), (1,), (-1 - math.log(ratio),), (advantage,))
    found, gradient = reference_loss(LossSettings(**settings).spec, datum, np.array([-1.0]))
    assert (found, gradient[0]) == pytest.approx((value, slope))


@pytest.mark.parametrize("shift", [0.0, 0.2, -0.2])
@pytest.mark.parametrize("advantage", [1.5, -1.5])
def test_gspo_is_ppo_on_one_ratio_per_rollout(shift, advantage):
    sampler, loss = torch.tensor([-1.0, -2.0, -0.5], dtype=torch.float64), LossSettings(type="gspo").spec
    logprobs = (sampler + torch.tensor([0.3, -0.1, shift - 0.2])).requires_grad_()
    ratio = (logprobs - sampler).mean().exp()
    expected = -3 * torch.minimum(ratio * advantage, ratio.clamp(1 - 3e-4, 1 + 4e-4) * advantage)
    found = datum_loss(loss, Datum((1,), (2,) * 3, (1,) * 3, tuple(sampler.tolist()), (advantage,) * 3), logprobs)
    torch.testing.assert_close(*((value, torch.autograd.grad(value, logprobs)) for value in (found, expected)))


def reinforce(logprobs, sampler_logprobs, advantages):
    return -advantages * logprobs


def summed(*arguments):
    return reinforce(*arguments).sum()


def detached(*arguments):
    return reinforce(*arguments).detach()


def test_a_loss_of_ones_own_is_summed_over_unmasked_tokens_and_must_give_a_value_for_each():
    datum, logprobs = Datum((1,), (2, 2), (1, 0), (-1, -1), (2, 5)), torch.tensor([-3.0, -1.0], requires_grad=True)
    assert datum_loss(Loss(f"{__file__}:reinforce"), datum, logprobs) == 6
    for name in ("summed", "detached"):
        with pytest.raises(RunError, match=f"{name} must return a tensor with one value for each token"):
            datum_loss(Loss(f"{__file__}:{name}"), datum, logprobs)


@pytest.mark.parametrize(("normalization", "expected"), [("token_sum", 14), ("token_mean", 1.4), ("rollout_mean", 2)])
def test_two_tokens_at_loss_3_and_eight_at_loss_1_are_normalised_over_the_whole_step(normalization, expected):
    settings = LossSettings(normalization=normalization)
    datums = make_datums([rollout(0, sampled=2), rollout(0, sampled=8)], [np.full(2, -3), np.full(8, -1)], settings)
    assert sum(reference_loss(settings.spec, d, np.array(d.sampler_logprobs))[0] for d in datums) == pytest.approx(
        expected
    )


def test_a_masked_truncated_rollout_neither_trains_nor_counts():
    settings = LossSettings(normalization="token_mean", mask_truncated=True)
    datums = make_datums([rollout(1), rollout(1, stop="length")], [np.ones(2)] * 2, settings)
    assert [datum.advantages for datum in datums] == [(0.5, 0.5), (0, 0)]


def test_the_kl_penalty_has_the_gradient_of_the_kl_divergence():
    logits = torch.tensor([0.3, -1.0, 2.0], dtype=torch.float64, requires_grad=True)
    logprobs, initial = logits.log_softmax(0), torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64).log()
    settings, expected_loss = LossSettings(kl_penalty=0.1), 0
    for token in range(3):
        one = replace(rollout(0, sampled=1), sampler_logprobs=(logprobs[token].item(),))
        (datum,) = make_datums([one], [np.zeros(1)], settings, [[initial[token].item()]])
        expected_loss += logprobs[token].exp().item() * datum_loss(settings.spec, datum, logprobs[token : token + 1])
    exact = torch.autograd.grad(0.1 * (logprobs.exp() * (logprobs - initial)).sum(), logits, retain_graph=True)[0]
    assert torch.allclose(torch.autograd.grad(expected_loss, logits)[0], exact)


def test_an_ungraded_rollout_gets_no_kl_penalty():
    (datum,) = make_datums([rollout(None)], [np.zeros(2)], LossSettings(kl_penalty=0.1), [[-3.0, -3.0]])
    assert datum.advantages == (0, 0)


def test_the_rate_warms_up_then_decays_and_never_wastes_a_step():
    assert [rate_factor(step, 2, "linear", 6) for step in range(1, 9)] == [0.5, 1, 1, 0.75, 0.5, 0.25, 0.25, 0.25]
    assert [rate_factor(step, 0, "cosine", 2) for step in (1, 2)] == pytest.approx([1, 0.5])
    assert rate_factor(99, 0, "none", 2) == 1
