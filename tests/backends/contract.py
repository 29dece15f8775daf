"""What every backend promises. A backend's tests extend `BackendContract`, and give it a `backend` fixture."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from solorl.algorithms.losses import BOUNDS, reference_loss
from solorl.backends.protocol import Decoding, Request, Update
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.models.settings import ModelSettings
from solorl.records import Datum, Loss
from tests import tiny

PROMPTS = [(5, 6, 7), (5, 6, 7), (5, 6, 9, 10, 11, 12, 13, 14, 15), (20,), (5, 6, 8, 8)]
REQUESTS = [Request(prompt, seed) for seed, prompt in enumerate(PROMPTS)]
DECODING = Decoding(max_tokens=6, temperature=0.7, stop_ids=tuple(range(2, 30)))
ADVANTAGES = (1.0, -0.5, 0.0, 2.0, -1.5)


def datums_from(learner):
    return [
        Datum(prompt, s.sampled_ids, (1,) * len(s.logprobs), s.logprobs, (advantage,) * len(s.logprobs))
        for prompt, s, advantage in zip(PROMPTS, learner.sample(REQUESTS, DECODING), ADVANTAGES, strict=True)
    ]


def update_of(datums):
    return Update(datums, Loss(), DECODING.temperature, 1e-3)


def outputs(learner, datums, **options):
    return np.concatenate(learner.logprobs(datums, DECODING.temperature, **options))


class BackendContract:
    @pytest.fixture
    def open_learner(self, backend, tiny_model):
        opened = []

        def open_one():
            opened.append(backend.open(Blueprint(ModelSettings(name=tiny_model, lora_rank=4), OptimizerSettings(), 0)))
            return opened[-1]

        yield open_one
        for learner in opened:
            learner.close("success")

    @pytest.fixture
    def learner(self, open_learner):
        return open_learner()

    @torch.no_grad()
    def test_sampler_and_learner_give_plain_logprobs_at_the_temperature(self, learner, tiny_model):
        model, datums = transformers.AutoModelForCausalLM.from_pretrained(tiny_model), datums_from(learner)
        plain = torch.cat([tiny.plain_logprobs(model, d.prompt_ids, d.sampled_ids, 0.7) for d in datums]).numpy()
        assert np.concatenate([datum.sampler_logprobs for datum in datums]) == pytest.approx(plain, abs=1e-4)
        assert outputs(learner, datums) == pytest.approx(plain, abs=1e-4)

    def test_a_sample_depends_on_its_own_seed_alone(self, learner):
        together = [sample.sampled_ids for sample in learner.sample(REQUESTS, DECODING)]
        assert together == [learner.sample([request], DECODING)[0].sampled_ids for request in REQUESTS]
        assert together[0] != together[1]

    def test_a_sample_ends_with_its_stop_token_or_at_the_limit(self, learner):
        samples = learner.sample([Request((5, 6), seed) for seed in range(16)], DECODING)
        assert {sample.stop_reason for sample in samples} == {"stop", "length"}
        for sample in samples:
            assert not set(sample.sampled_ids[:-1]) & set(DECODING.stop_ids)
            assert (sample.sampled_ids[-1] in DECODING.stop_ids) == (sample.stop_reason == "stop")
            assert sample.stop_reason == "stop" or len(sample.sampled_ids) == DECODING.max_tokens

    def test_a_sample_ends_with_the_token_that_completes_a_stop_string(self, learner):
        tokenizer, decoding = tiny.tokenizer(), replace(DECODING, max_tokens=12, stop_ids=(2, 9, 10, 11))
        requests = [Request((5, 6), seed) for seed in range(24)]
        whole = learner.sample(requests, decoding)
        pairs = [tokenizer.decode(sample.sampled_ids[3:5]) for sample in whole]
        texts = (*[text for text in pairs if len(text) > 1 and text.isascii()][:2], tokenizer.decode([5, 6]))
        samples = learner.sample(requests, replace(decoding, stop_texts=texts))
        assert sum(len(a.sampled_ids) < len(b.sampled_ids) for a, b in zip(samples, whole, strict=True)) >= 2
        for sample, full in zip(samples, whole, strict=True):
            ids = full.sampled_ids
            ends = [n for n in range(1, len(ids) + 1) if any(text in tokenizer.decode(ids[:n]) for text in texts)]
            end = min(ends, default=len(ids))
            assert (sample.sampled_ids, sample.stop_reason) == (ids[:end], "stop" if ends else full.stop_reason)
            assert sample.logprobs == pytest.approx(full.logprobs[:end], abs=1e-4)

    @torch.no_grad()
    def test_prompt_logprobs_come_when_asked_for(self, learner, tiny_model):
        model, prompt = transformers.AutoModelForCausalLM.from_pretrained(tiny_model), PROMPTS[2]
        (sample,) = learner.sample([Request(prompt, 0)], replace(DECODING, prompt_logprob=True))
        plain = tiny.plain_logprobs(model, prompt[:1], prompt[1:]).mean().item()
        assert sample.features.prompt_logprob == pytest.approx(plain, abs=1e-4)

    @pytest.mark.parametrize("name", BOUNDS)
    def test_the_loss_is_the_float64_sum_over_tokens(self, learner, name):
        random, loss = np.random.default_rng(0), Loss(name, *BOUNDS[name])
        datums = [
            replace(d, sampler_logprobs=tuple((d.sampler_logprobs + random.normal(0, 0.4, len(d.advantages))).tolist()))
            for d in datums_from(learner)
        ]
        before = learner.logprobs(datums, DECODING.temperature)
        result = learner.update(replace(update_of(datums), loss=loss))
        expected = sum(reference_loss(loss, d, np.array(values))[0] for d, values in zip(datums, before, strict=True))
        assert result.loss == pytest.approx(expected, rel=1e-3)
        assert result.logprobs[2] is None
        assert list(result.logprobs[0]) == pytest.approx(before[0], abs=1e-4)

    @pytest.mark.parametrize("name", [*BOUNDS, "cross_entropy"])
    def test_masked_tokens_and_a_stop_id_in_the_middle_are_context_and_add_no_loss(self, learner, name):
        loss, mask = Loss(name, *BOUNDS.get(name, ())), (1, 1, 0, 0, 1, 1)
        bare = Datum(PROMPTS[0], (40, 2, 41, 42, 43, 2), mask, (), ())
        (before,) = learner.logprobs([bare], DECODING.temperature)
        sampled, advantages = tuple(np.add(before, 0.1) * mask), tuple(np.multiply(mask, 1.5))
        datum = replace(bare, sampler_logprobs=sampled, advantages=advantages)
        result = learner.update(replace(update_of([datum]), loss=loss))
        assert result.loss == pytest.approx(reference_loss(loss, datum, np.array(before))[0], rel=1e-3)
        assert list(result.logprobs[0]) == pytest.approx(before, abs=1e-4)
        assert (outputs(learner, [datum]) - before)[4:].sum() > 0

    def test_an_update_follows_the_advantages_and_reaches_the_sampler(self, learner):
        datums = datums_from(learner)
        before = outputs(learner, datums)
        learner.update(update_of(datums))
        assert (outputs(learner, datums) - before) @ np.concatenate([datum.advantages for datum in datums]) > 0.1
        assert outputs(learner, datums, initial=True) == pytest.approx(before, abs=1e-4)
        fresh = datums_from(learner)
        assert np.concatenate([d.sampler_logprobs for d in fresh]) == pytest.approx(outputs(learner, fresh), abs=1e-4)

    def test_zero_advantages_change_nothing_even_with_momentum(self, learner):
        datums = datums_from(learner)
        learner.update(update_of(datums))
        before = outputs(learner, datums)
        learner.update(update_of([replace(d, advantages=(0.0,) * len(d.advantages)) for d in datums]))
        assert (outputs(learner, datums) == before).all()

    def test_a_gradient_that_is_not_finite_never_reaches_the_weights(self, learner, open_learner):
        datums, twin = datums_from(learner), open_learner()
        poisoned = [replace(datums[0], sampler_logprobs=(-1e4,) * len(datums[0].advantages)), *datums[1:]]
        assert not learner.update(update_of(poisoned)).finite
        assert learner.update(update_of(datums)).finite
        twin.update(update_of(datums))
        assert outputs(learner, datums) == pytest.approx(outputs(twin, datums), abs=1e-5)

    def test_a_restored_learner_takes_the_same_next_step(self, learner, open_learner, tmp_path):
        datums, restored = datums_from(learner), open_learner()
        turned = [replace(d, advantages=tuple(-value for value in d.advantages)) for d in datums]
        learner.update(update_of(datums))
        learner.save(tmp_path)
        restored.load(tmp_path)
        assert outputs(restored, datums) == pytest.approx(outputs(learner, datums), abs=1e-6)
        learner.update(update_of(turned))
        restored.update(update_of(turned))
        assert outputs(restored, datums) == pytest.approx(outputs(learner, datums), abs=1e-6)
