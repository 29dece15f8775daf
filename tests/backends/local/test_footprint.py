"""What cannot fit in memory is refused before it is loaded, with figures and a way out that works."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import solorl
from solorl.backends.local import footprint
from solorl.engine import memory
from tests import runs
from tests.engine.test_architectures import open_learner

LLAMA_8B = dict(
    hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8
) | dict(head_dim=128, vocab_size=128256, max_position_embeddings=1 << 20)


class Loaded(Exception):
    pass


@pytest.fixture
def train(tiny_model, tmp_path, monkeypatch):
    """Starts a model of 8 billion weights, of which there is only the configuration, on a machine of so many GB."""

    def load(*_):
        raise Loaded

    def start(gb, stored="bfloat16", call=solorl.train, **keys):
        file = Path(shutil.copytree(tiny_model, tmp_path / "model", dirs_exist_ok=True)) / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | LLAMA_8B | {"dtype": stored}))
        monkeypatch.setattr(footprint, "free_memory", lambda device: gb * 1e9)
        with pytest.raises((solorl.InputError, Loaded)) as caught:
            call(runs.recipe(str(file.parent), backend__device="cpu", **keys), tmp_path / "out", quiet=True)
        assert caught.type is Loaded or not (tmp_path / "out").exists()
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return str(caught.value) or None

    monkeypatch.setattr("solorl.models.pretrained.load_model", load)
    return start


def test_a_model_too_large_is_refused_with_its_figures(train):
    assert "16.1 GB for 8.03 billion weights" in (refusal := train(12))
    assert "12.0 GB free" in refusal
    assert "set " not in refusal
    assert train(18) is None


@pytest.mark.parametrize(
    ("start", "way", "keys"),
    [
        ({"stored": "float32"}, 'model.dtype = "bfloat16"', {"model__dtype": "bfloat16"}),
        ({"model__lora_rank": 0}, "model.lora_rank = 8", {"model__lora_rank": 8}),
        ({"backend__native_kernels": False}, "backend.native_kernels = true", {"backend__native_kernels": True}),
        ({"sampling__max_tokens": 100_000}, "lower sampling.max_tokens", {"sampling__max_tokens": 4000}),
    ],
)
def test_the_way_out_that_a_refusal_names_works(train, start, way, keys):
    assert way in train(24, **start)
    assert train(24, **start | keys) is None


def test_an_evaluation_needs_no_room_for_an_optimizer(train):
    assert "optimizer" in train(40, model__lora_rank=0)
    assert train(40, call=solorl.evaluate, model__lora_rank=0) is None


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/docker/1", "memory/memory.limit_in_bytes")],
)
def test_the_limit_of_any_control_group_above_the_process_counts(tmp_path, monkeypatch, membership, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("12345678\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    assert memory.total_memory(torch.device("cpu")) == 12345678


def test_keys_and_activations_never_get_more_than_the_weights_leave():
    assert 2 * open_learner("llama", memory_gb=1e6).engine.budget.memory < memory.total_memory(torch.device("cpu"))
