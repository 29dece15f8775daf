"""The sampling calls of the real SDK."""

import numpy as np
import pytest
import tinker
import torch
import transformers

from solorl.server import batching
from tests import tiny
from tests.server.client import SEQUENCES, outputs, train_once

PROMPT = (5, 6, 7)


@pytest.fixture
def sampler(sdk, tiny_model):
    return sdk.create_sampling_client(base_model=tiny_model).result()


def submit(sampler, samples=1, **params):
    return sampler.sample(tinker.ModelInput.from_ints(list(PROMPT)), samples, tinker.SamplingParams(**params))


def tokens(sampler, samples=1, **params):
    return [tuple(sequence.tokens) for sequence in submit(sampler, samples, **params).result().sequences]


def scores(sampler):
    rows = [sampler.compute_logprobs(tinker.ModelInput.from_ints(list(each))).result() for each in SEQUENCES]
    assert [row[0] for row in rows] == [None] * len(rows)
    return np.concatenate([row[1:] for row in rows])


def test_a_sampler_keeps_the_weights_that_it_was_made_from(sdk, sampler, tiny_model):
    trainer = sdk.create_lora_training_client(tiny_model, rank=2).result()
    untrained, then = outputs(trainer), outputs(train_once(trainer))
    unnamed = trainer.save_weights_and_get_sampling_client().result()
    named = sdk.create_sampling_client(trainer.save_weights_for_sampler("then").result().path).result()
    assert not np.allclose(outputs(train_once(trainer)), then, atol=1e-2)
    assert scores(unnamed) == pytest.approx(then, abs=1e-4)
    assert scores(named) == pytest.approx(then, abs=1e-4)
    assert scores(sampler) == pytest.approx(untrained, abs=1e-4)


def test_samples_that_arrive_together_are_one_batch(sampler, server, monkeypatch):
    sizes, sample = [], server.service.host.sample
    monkeypatch.setattr(server.service.host, "sample", lambda *given: sizes.append(len(given[1])) or sample(*given))
    # The batch closes when it is full, so that this holds however slow the machine is.
    for name, value in dict(_QUIET_SECONDS=60, _LONGEST_SECONDS=60, LARGEST_BATCH=12).items():
        monkeypatch.setattr(batching, name, value)
    calls = [submit(sampler, 2, max_tokens=4, seed=seed) for seed in range(12)]
    together = [[tuple(sequence.tokens) for sequence in call.result().sequences] for call in calls]
    assert sizes == [24]
    monkeypatch.setattr(batching, "LARGEST_BATCH", 1)
    assert together[:3] == [tokens(sampler, 2, max_tokens=4, seed=seed) for seed in range(3)]


def test_one_seed_gives_independent_samples_that_repeat(sampler):
    first = tokens(sampler, 8, max_tokens=6, seed=3)
    assert len(set(first)) == 8
    assert tokens(sampler, 8, max_tokens=6, seed=3) == first
    assert tokens(sampler, 8, max_tokens=6) != tokens(sampler, 8, max_tokens=6)


def test_stops_are_the_models_own_or_ids_or_text_or_none(sampler):
    endless = tokens(sampler, 64, max_tokens=30, seed=0, stop=[])
    assert {len(row) for row in endless} == {30}

    def cut_at(ends):
        cut = [next((row[:n] for n in range(1, 30) if ends(row[:n])), row) for row in endless]
        assert cut != endless
        return cut

    tokenizer = tiny.tokenizer()
    text = next(text for row in endless if (text := tokenizer.decode(row[3:5])).isascii() and text.isalpha())
    assert tokens(sampler, 64, max_tokens=30, seed=0) == cut_at(lambda row: row[-1] == 2)
    assert tokens(sampler, 64, max_tokens=30, seed=0, stop=[9, 11]) == cut_at(lambda row: row[-1] in (9, 11))
    by_text = cut_at(lambda row: row[-1] == 2 or text in tokenizer.decode(row))
    assert tokens(sampler, 64, max_tokens=30, seed=0, stop=[text]) == by_text


@torch.no_grad()
def test_top_k_and_top_p_keep_the_likeliest_tokens(sampler, tiny_model):
    logits = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([PROMPT])).logits[0, -1]
    probabilities, order = logits.softmax(-1).sort(descending=True)
    for params, kept in [(dict(top_k=3), 3), (dict(top_p=probabilities[:4].sum().item() - 1e-4), 4)]:
        assert {row[0] for row in tokens(sampler, 200, max_tokens=1, seed=0, **params)} == set(order[:kept].tolist())


def test_a_request_that_cannot_be_served_costs_its_neighbours_nothing(sampler):
    good, long = submit(sampler, max_tokens=2, stop=[]), submit(sampler, max_tokens=10**6)
    ranked = sampler.sample(tinker.ModelInput.from_ints([5]), 1, tinker.SamplingParams(), topk_prompt_logprobs=3)
    with pytest.raises(tinker.APIStatusError, match=r"413.*max_tokens included"):
        long.result()
    with pytest.raises(tinker.BadRequestError, match="topk_prompt_logprobs"):
        ranked.result()
    assert len(good.result().sequences[0].tokens) == 2
