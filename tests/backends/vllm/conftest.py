import functools

import pytest
import transformers

from tests import runs, tiny
from tests.backends.vllm import real
from tests.backends.vllm.standin import StandIn
from tests.training.conftest import _quick_collections, script  # noqa: F401

SHAPE = dict(hidden_size=64, intermediate_size=64, num_attention_heads=2, num_key_value_heads=2, head_dim=32)
"""Heads of a size that vLLM has kernels for."""
FLAGS = ("--enable-lora", "--logprobs-mode", "processed_logprobs", "--max-model-len", "128")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its generation_config.json has defaults that must reach no sample."""
    folder = tiny.save(tmp_path_factory.mktemp("served"), **SHAPE)
    defaults = dict(do_sample=True, temperature=0.3, top_k=2, top_p=0.5, min_p=0.3, repetition_penalty=1.5)
    transformers.GenerationConfig(eos_token_id=2, **defaults).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def recipe(model):
    def make(server, **overrides):
        sampler = {"sampler__type": "vllm", "sampler__base_url": server.url, "backend__busy_waits": [400]}
        return runs.recipe(overrides.pop("model", model), **sampler | overrides)

    return make


def _served(kind, model):
    server = kind()
    server.restart = functools.partial(server.start, model, *FLAGS)
    try:
        yield server.restart()
    finally:
        server.kill()


@pytest.fixture(scope="module", params=[StandIn, real.Real] if real.COMMAND else [StandIn])
def server(request, model):
    """The stand-in, and a real server where SOLORL_VLLM is set."""
    yield from _served(request.param, model)


@pytest.fixture
def standin(model):
    yield from _served(StandIn, model)
