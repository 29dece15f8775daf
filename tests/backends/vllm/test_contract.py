"""What holds for a real vLLM server and for the stand-in alike."""

import json
import threading
from contextlib import contextmanager
from dataclasses import replace

import httpx2
import numpy as np
import peft
import pytest
import torch
import transformers

from solorl.backends.stop_strings import StopStrings
from solorl.backends.vllm.connection import Connection
from solorl.backends.vllm.sampler import VllmSampler
from solorl.errors import InputError
from solorl.records import Decoding, Request
from solorl.store.journal import Journal
from tests import runs, tiny
from tests.backends.vllm.conftest import SHAPE
from tests.training import faulty
from tests.training.folders import ARMS, compare, read, train

PROMPTS = [tuple(range(10, 50)), tuple(range(10, 50)), (7,), tuple(range(90, 60, -1))]
REQUESTS = [Request(ids, 2**63 - 1 - n) for n, ids in enumerate(PROMPTS)]


def adapted(model, seed):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config).eval()


@contextmanager
def opened(server, model, folder, policy):
    sampler = VllmSampler(Connection(server.url, 3, 300), folder, folder, model, tiny.tokenizer())
    try:
        sampler.connect(0)
        sampler.load(0, policy.save_pretrained)
        yield sampler
    finally:
        sampler.close(30)


def adapters_of(server):
    return [card["id"] for card in httpx2.get(f"{server.url}/v1/models", trust_env=False).json()["data"][1:]]


@pytest.mark.parametrize("temperature", [0, 0.7, 1])
@torch.no_grad()
def test_samples_have_the_full_softmax_of_the_adapter_also_under_an_old_version_number(
    server, model, tmp_path, temperature
):
    for seed in (1, 2):
        policy = adapted(model, seed)
        with opened(server, model, tmp_path, policy) as sampler:
            samples = sampler.sample(REQUESTS, Decoding(6, temperature, ()))
        assert (samples[0].sampled_ids == samples[1].sampled_ids) == (temperature == 0)
        for prompt, sample in zip(PROMPTS, samples, strict=True):
            plain = tiny.plain_logprobs(policy, prompt, sample.sampled_ids, temperature or 1)
            np.testing.assert_allclose(sample.logprobs, plain, atol=1e-3)
            assert (len(sample.sampled_ids), sample.stop_reason) == (6, "length")
    assert not adapters_of(server)
    assert not any(tmp_path.iterdir())


def test_a_seed_repeats_its_reply_up_to_the_first_stop_that_is_asked_for(server, model, tmp_path):
    tokenizer, decoding = tiny.tokenizer(), Decoding(24, 1.0, ())
    with opened(server, model, tmp_path, adapted(model, 1)) as sampler:
        whole = [sample.sampled_ids for sample in sampler.sample(REQUESTS, decoding)]
        letters = sorted({text for ids in whole for text in tokenizer.decode(ids[3:]) if text.isascii()} - {"\0"})
        for stop_ids, texts in [((whole[0][5], whole[1][-1]), ()), ((), letters[:2]), ((), [*"ÀÁÂÃ", *letters[-3:]])]:
            samples = sampler.sample(REQUESTS, replace(decoding, stop_ids=stop_ids, stop_texts=tuple(texts)))
            for ids, sample in zip(whole, samples, strict=True):
                found = StopStrings(tokenizer, texts) if texts else lambda ids: False
                ends = [n for n in range(1, 25) if ids[n - 1] in stop_ids or found(ids[:n])]
                assert sample.sampled_ids == ids[: min(ends, default=24)]
                assert (sample.stop_reason, len(sample.logprobs)) == (
                    "stop" if ends else "length",
                    len(sample.sampled_ids),
                )
            assert any(sample.stop_reason == "stop" for sample in samples)


def test_the_models_own_end_token_stops_no_reply_unless_it_is_asked_for(server, model, tmp_path):
    policy = adapted(model, 1)
    starts = torch.cartesian_prod(torch.arange(3, 60), torch.arange(3, 60))
    with torch.no_grad():
        ending = starts[policy(starts).logits[:, -1].argmax(-1) == 2][0]
    with opened(server, model, tmp_path, policy) as sampler:
        requests = [Request(tuple(ending.tolist()), 0)]
        going_on, stopped = (sampler.sample(requests, Decoding(3, 0.0, stop))[0] for stop in ((), (2,)))
    assert (going_on.sampled_ids[0], len(going_on.sampled_ids), stopped.sampled_ids) == (2, 3, (2,))


def test_a_reply_is_never_shortened_to_fit_the_context(server, model, tmp_path):
    with opened(server, model, tmp_path, adapted(model, 1)) as sampler:
        assert len(sampler.sample([Request((9,) * 124, 0)], Decoding(4, 1.0, ()))[0].sampled_ids) == 4
        with pytest.raises(InputError, match="--max-model-len 129"):
            sampler.sample([Request((9,) * 125, 0)], Decoding(4, 1.0, ()))


def test_a_run_agrees_with_its_learner_and_leaves_nothing_behind(server, recipe, tmp_path):
    train(recipe(server, sampling__temperature=0.7, evaluation__samples=2), tmp_path)
    assert all(row["logprob_gap"] < 1e-3 for row in runs.rows(tmp_path / "metrics.jsonl"))
    assert read(tmp_path / "manifest.json")["backend"]["sampler"]["max_model_len"] == 128
    assert not adapters_of(server)
    assert not {".adapters", "versions"} & {path.name for path in tmp_path.iterdir()}


@pytest.mark.slow
def test_runs_side_by_side_share_a_server_and_pass_preflight(server, recipe, tmp_path, script):
    arms = ARMS | {"lagging": {"sampler.lag": 1}}
    compare(recipe(server, arms=arms, backend__type=faulty.SideBySide), tmp_path)
    for arm in ARMS:
        assert all(row["logprob_gap"] < 1e-3 for row in runs.rows(tmp_path / arm / "seed-0/metrics.jsonl"))
    assert sorted(path.name for path in (tmp_path / "lagging/seed-0/journal").glob("000003*")) == [
        "000003.commit",
        "000003.prepare",
    ]
    assert not script.calls["evaluate"]
    assert not adapters_of(server)


@pytest.mark.parametrize(
    ("other", "overrides", "flag"),
    [
        (dict(seed=1), {}, "vllm serve"),
        (dict(hidden_size=96), {}, "vllm serve"),
        (dict(vocab_size=300), {}, "vllm serve"),
        (None, dict(model__lora_rank=20), "--max-lora-rank 32"),
        (None, dict(sampling__max_tokens=100), "--max-model-len 1"),
    ],
)
def test_a_server_that_does_not_fit_is_refused_before_any_work(server, recipe, tmp_path, other, overrides, flag):
    if other:
        overrides = {"model": tiny.save(tmp_path / "other", **SHAPE | other)}
    with pytest.raises(InputError, match=flag):
        train(recipe(server, **overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert not adapters_of(server)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_run_goes_on_when_its_server_is_killed_and_started_again(server, recipe, tmp_path, script, lag, caplog):
    restart = threading.Timer(0.3, server.restart)
    script.before["update", 2] = lambda: (server.kill(), restart.start())
    train(recipe(server, steps=4, sampler__lag=lag, backend__type=faulty.Faulty), tmp_path)
    restart.join()
    assert "The vLLM server was lost" in caplog.text
    assert script.calls["open"] == 1
    journal = Journal(tmp_path)
    assert [journal.batch(step).rollouts[0].policy_step for step in (3, 4)] == [2 - lag, 3 - lag]
    assert not adapters_of(server)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [(["--enable-lora"], "--logprobs-mode processed_logprobs.$"), ([], "--enable-lora")],
)
def test_a_server_without_a_flag_that_the_run_needs_is_refused(server, model, recipe, tmp_path, flags, advice):
    server.kill()  # for good, so these come last
    server.start(model, "--max-model-len", "128", *flags)
    with pytest.raises(InputError, match=advice):
        train(recipe(server, sampling__temperature=0.9), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    if flags:
        train(recipe(server, steps=1), tmp_path / "run")
        assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["logprob_gap"] < 1e-3
