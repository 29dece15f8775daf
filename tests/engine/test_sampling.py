"""What is sampled, and with which log-probabilities."""

import numpy as np
import pytest
import torch
from scipy import stats

from solorl.backends.local.settings import LocalSettings
from solorl.backends.protocol import Decoding, Request, Update
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.engine.head import Head
from solorl.models import pretrained
from solorl.models.settings import ModelSettings
from solorl.records import Datum, Loss
from tests import tiny
from tests.engine.test_architectures import open_learner

PROMPT = (5, 6, 7)


def softmax_after(model, prompt, temperature):
    with torch.no_grad():
        return (model(input_ids=torch.tensor([prompt])).logits[0, -1].double() / temperature).softmax(-1).numpy()


def assert_follows(tokens, probabilities):
    """A chi-squared test, with the rare tokens in one cell. Its seeds are fixed, so it cannot fail by chance."""
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    rare = expected < max(5, np.sort(expected)[5])
    cells = [np.append(values[~rare], values[rare].sum()) for values in (counts, expected)]
    assert stats.chisquare(*cells).pvalue > 1e-3


@pytest.mark.parametrize("path, temperature", [("auto", 1.0), ("auto", 0.5), ("batched", 0.7)])
def test_sampled_frequencies_follow_the_softmax_at_each_token(path, temperature):
    learner = open_learner("llama", path=path)
    learner.engine.budget.rows = 4096
    samples = learner.sample([Request(PROMPT, seed) for seed in range(6000)], Decoding(2, temperature, ()))
    ids = np.array([sample.sampled_ids for sample in samples])
    first = softmax_after(learner.policy, PROMPT, temperature)
    assert_follows(ids[:, 0], first)
    second = sum(p * softmax_after(learner.policy, (*PROMPT, token), temperature) for token, p in enumerate(first))
    assert_follows(ids[:, 1], second)


@pytest.mark.parametrize("member", [0, 7])
def test_each_member_of_a_stratified_group_follows_the_softmax_too(member):
    learner = open_learner("llama")
    learner.engine.budget.rows = 4096
    requests = [Request(PROMPT, 8 * group + member) for group in range(6000)]
    ids = np.array([sample.sampled_ids for sample in learner.sample(requests, Decoding(2, 0.5, (), strata=8))])
    first = softmax_after(learner.policy, PROMPT, 0.5)
    assert_follows(ids[:, 0], first)
    second = sum(p * softmax_after(learner.policy, (*PROMPT, token), 0.5) for token, p in enumerate(first))
    assert_follows(ids[:, 1], second)


def test_a_stratified_rollout_is_the_same_alone_as_in_its_group():
    learner, decoding = open_learner("llama"), Decoding(6, 1.0, (), strata=4)
    requests = [Request(PROMPT, seed) for seed in range(40, 48)]
    together = [sample.sampled_ids for sample in learner.sample(requests, decoding)]
    assert together == [learner.sample([request], decoding)[0].sampled_ids for request in requests]


def open_folder(folder):
    return LocalSettings(device="cpu").open(Blueprint(ModelSettings(name=str(folder)), OptimizerSettings(), 0))


def test_a_models_own_top_k_and_repetition_penalty_are_not_applied(tmp_path):
    tiny.save(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "repetition_penalty": 5.0}')
    samples = open_folder(tmp_path).sample([Request(PROMPT, seed) for seed in range(4000)], Decoding(1, 1.0, ()))
    assert_follows([sample.sampled_ids[0] for sample in samples], softmax_after(tiny.model(), PROMPT, 1.0))


def test_the_temperature_reaches_the_sampler_and_the_learner_alike():
    layer = torch.nn.Linear(2, 2, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.eye(2))
    head, logits, row = Head(layer), torch.tensor([[1.0, 0.0]]), np.array([0])
    with torch.no_grad():
        assert head.draw(logits, row, np.array([[0.1, 0.1]]), 0.5) == ([0], [pytest.approx(-0.127, abs=1e-3)])
    assert head.logprobs(logits.requires_grad_(), row, [0], 0.5).item() == pytest.approx(-0.127, abs=1e-3)


def test_temperature_zero_gives_the_argmax_every_time():
    learner, greedy = open_learner("llama"), PROMPT
    for _ in range(4):
        greedy = (*greedy, int(softmax_after(learner.policy, greedy, 1.0).argmax()))
    samples = learner.sample([Request(PROMPT, seed) for seed in range(20)], Decoding(4, 0.0, ()))
    assert {sample.sampled_ids for sample in samples} == {greedy[3:]}


@pytest.mark.parametrize("path", ["auto", "batched"])
def test_any_of_a_models_stop_tokens_ends_a_rollout_and_is_trained_on(tmp_path, path):
    """The tiny model's pad id is its first stop id, so a mask made from padding would drop that token."""
    settings = ModelSettings(name=tiny.save(tmp_path, eos_token_id=[2, 7]))
    stops = pretrained.stop_ids(settings, pretrained.load_config(settings), pretrained.load_tokenizer(settings))
    assert set(stops) == {2, 7}
    learner = open_learner("llama", path=path)
    samples = learner.sample([Request((5,), seed) for seed in range(1500)], Decoding(2, 2.0, stops))
    for stop in stops:
        sample = next(each for each in samples if each.sampled_ids[1:] == (stop,))
        assert sample.stop_reason == "stop"
        on_the_stop = Datum((5,), sample.sampled_ids, (1, 1), sample.logprobs, (0.0, 1.0))
        before = learner.logprobs([on_the_stop], 2.0)[0][1]
        learner.update(Update([on_the_stop], Loss(), 2.0, 1e-3))
        assert learner.logprobs([on_the_stop], 2.0)[0][1] > before


def test_samples_of_one_prompt_differ_and_repeat_in_a_second_run():
    batch, decoding = [Request(PROMPT, seed) for seed in range(8)], Decoding(6, 1.0, ())
    first, second = (open_learner("llama").sample(batch, decoding) for _ in range(2))
    assert first == second
    assert len({sample.sampled_ids for sample in first}) == 8


def test_features_hold_the_state_before_each_token():
    learner = open_learner("llama")
    (sample,) = learner.sample([Request(PROMPT, 0)], Decoding(3, 1.0, (), state_positions=(0, 2, 5)))
    with torch.no_grad():
        plain = learner.policy(input_ids=torch.tensor([PROMPT + sample.sampled_ids]), output_hidden_states=True)
    states = np.array([sample.features.state(index) for index in range(len(sample.features.states))])
    assert states == pytest.approx(plain.hidden_states[-1][0, [2, 4]].numpy(), abs=5e-3)
