from dataclasses import replace

import numpy as np
import pytest

from solorl.algorithms.temperature import Thermostat, entropy
from tests.rollouts import rollout


def surprised(*logprobs, mask=None):
    return replace(rollout(0), sampler_logprobs=logprobs, action_mask=mask or (1,) * len(logprobs))


def test_entropy_is_over_the_policys_own_tokens():
    assert entropy([surprised(-1, -9, -2, mask=(1, 0, 1)), surprised(-3)]) == 2
    assert entropy([]) is None


@pytest.mark.parametrize("seed", range(5))
def test_it_finds_the_temperature_that_gives_the_target(seed):
    random = np.random.default_rng(seed)
    logits, wanted = random.normal(0, 3, 50), random.uniform(0.45, 0.95)

    def exact(temperature):
        logprobs = logits / temperature - np.logaddexp.reduce(logits / temperature)
        return -np.exp(logprobs) @ logprobs

    thermostat = Thermostat(1.0, exact(wanted))
    temperature = thermostat.first
    for _ in range(30):
        temperature = thermostat.following(temperature, [surprised(-exact(temperature))])
    assert temperature == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize(("logprob", "share"), [(0.0, 1), (1e-7, 1), (-1e-9, 1), (-1e4, 0.4), (-np.inf, 0.4)])
@pytest.mark.parametrize("highest", [0, 0.5, 2])
def test_it_stays_within_its_bounds(logprob, share, highest):
    thermostat = Thermostat(highest, 0.3)
    temperature = thermostat.first
    for _ in range(5):
        temperature = thermostat.following(temperature, [surprised(logprob)])
    assert temperature == pytest.approx(share * highest)


def test_without_a_target_or_a_rollout_it_stays():
    assert Thermostat(0.8, None).first == Thermostat(0.8, None).following(0.8, [surprised(-5)]) == 0.8
    assert Thermostat(1, 0.3).following(0.7, []) == 0.7
