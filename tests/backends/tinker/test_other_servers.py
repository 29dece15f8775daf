"""Servers that are not ours. The proxy stands in for them: it hides our name, and adds their quirks."""

import json
import string
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file
from tinker.proto import tinker_public_pb2 as pb

import solorl
from solorl.backends.protocol import Decoding, Request
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.backends.tinker.settings import TinkerSettings
from solorl.errors import InputError, RunError
from solorl.models.settings import ModelSettings
from tests import runs
from tests.backends.tinker.proxy import refuse
from tests.backends.tinker.served import on_tinker, served_weights


@pytest.fixture
def other(proxy):
    def renamed(call):
        status, info = call.forward()
        return status, info | {"model_data": info["model_data"] | {"arch": "llama"}}

    proxy.always["get_info"] = renamed
    return proxy


def altered(message_type, change):
    def fault(call):
        status, body = call.forward()
        if status != 200:
            return status, body
        change(message := message_type.FromString(body))
        return status, message.SerializeToString()

    return fault


def failed_checks(model, proxy):
    return {
        check["name"] for check in solorl.check(on_tinker(model, proxy), quiet=True).checks if check["status"] == "fail"
    }


def test_the_plain_api_alone_gives_the_local_backends_weights(other, server, tiny_model, tmp_path):
    overrides = dict(loss__type="ppo", baseline__type="kernel")
    solorl.train(runs.recipe(tiny_model, **overrides), tmp_path / "local", quiet=True)
    solorl.train(on_tinker(tiny_model, other, **overrides), tmp_path / "served", quiet=True)
    local = load_file(tmp_path / "local/final/adapter_model.safetensors")
    served = served_weights(tmp_path / "served", server.state)
    assert max(np.abs(served[name] - local[name]).max() for name in local) <= 1e-5

    assert not other.sent("create_sampling_session")
    for call in other.sent("forward_backward"):
        request = pb.ForwardBackwardRequest.FromString(call.body)
        assert {*request.loss_fn_config, *request.loss_fn_config_v2} == {"clip_low_threshold", "clip_high_threshold"}
        assert {key for datum in request.data for key in datum.loss_fn_inputs} == {
            "target_tokens",
            "logprobs",
            "advantages",
        }


def test_a_server_that_rejects_seeds_is_asked_without_one(other, tiny_model, tmp_path):
    other.spoil("create_model", 1, refuse(400, "bad_request", "seed is not supported"))
    assert solorl.train(on_tinker(tiny_model, other, steps=1), tmp_path, quiet=True).summary["steps"] == 1
    assert [call.json["lora_config"].get("seed") for call in other.sent("create_model")] == [0, None]


@pytest.mark.parametrize("key", ["sampling__temperature", "sampling__target_entropy"])
def test_a_temperature_that_the_server_cannot_score_at_is_refused(other, tiny_model, tmp_path, key):
    with pytest.raises(InputError, match=r"sampling\.temperature = 1"):
        solorl.train(on_tinker(tiny_model, other, **{key: 0.7}), tmp_path, quiet=True)
    assert not other.sent("forward_backward")


def test_preflight_notices_an_averaged_loss(other, tiny_model):
    def average(output):
        output.metrics["loss:sum"] /= output.loss_fn_outputs[0].num_datums

    other.always["forward_backward result"] = altered(pb.ForwardBackwardOutput, average)
    assert failed_checks(tiny_model, other) == {"loss"}


def test_preflight_notices_other_sampler_logprobs(other, tiny_model):
    def sharpen(response):
        for sequence in response.sequences:
            sequence.logprobs = (np.frombuffer(sequence.logprobs, "<f4") * np.float32(0.9)).tobytes()

    other.always["asample result"] = altered(pb.SampleResponse, sharpen)
    assert failed_checks(tiny_model, other) == {"sampler and learner agree"}


def test_a_missing_loss_is_named(other, tiny_model):
    other.always["forward_backward result"] = altered(pb.ForwardBackwardOutput, lambda output: output.metrics.clear())
    with pytest.raises(RunError, match="no loss:sum"):
        failed_checks(tiny_model, other)


def test_prompt_logprobs_without_their_leading_none_are_named(other, tiny_model, tmp_path):
    def shorten(response):
        response.prompt_logprobs = response.prompt_logprobs[4:]

    other.always["asample result"] = altered(pb.SampleResponse, shorten)
    with pytest.raises(RunError, match="None and then one for each later token"):
        solorl.train(on_tinker(tiny_model, other, baseline__type="kernel"), tmp_path, quiet=True)


def test_a_server_that_passes_a_stop_string_is_cut_short_and_one_that_drops_it_is_named(other, tiny_model, caplog):
    def with_stop(stop):
        def send(call):
            body = call.json | {"sampling_params": call.json["sampling_params"] | {"stop": stop}}
            headers = {name: value for name, value in call.headers.items() if name != "content-length"}
            return replace(call, headers=headers, body=json.dumps(body).encode()).forward()

        return send

    blueprint = Blueprint(ModelSettings(name=tiny_model, lora_rank=4), OptimizerSettings(), 0)
    learner, requests = TinkerSettings(base_url=other.url).open(blueprint), [Request((5, 6), n) for n in range(8)]
    decoding = Decoding(12, 1.0, (2,), stop_texts=tuple(string.ascii_letters))
    wanted = [(sample.sampled_ids, sample.stop_reason) for sample in learner.sample(requests, decoding)]
    assert min(len(ids) for ids, _ in wanted) < 12
    other.always["asample"] = with_stop([])
    assert [(sample.sampled_ids, sample.stop_reason) for sample in learner.sample(requests, decoding)] == wanted
    assert "stop string" not in caplog.text
    other.always["asample"] = with_stop(list(range(130, 260)))
    learner.sample(requests, decoding)
    assert caplog.text.count("without returning its stop string") == 1
    learner.close("success")
