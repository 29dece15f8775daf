"""What one of several sharded workers holds. torch's stand-in for a process group lets it be any of them."""

import json
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from solorl.backends.local.options import LocalOptions
from solorl.backends.local.policy import load_policy
from solorl.backends.ray.files import header
from solorl.backends.ray.fsdp import room
from solorl.backends.ray.fsdp.loading import load_sharded
from solorl.backends.ray.fsdp.transfer import Transfer, read_header
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.errors import InputError
from solorl.models.settings import ModelSettings
from tests import tiny

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:DTensor random operators")


@pytest.fixture
def as_worker():
    with ExitStack() as stack:

        def join(rank, workers):
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=workers)
            stack.callback(dist.destroy_process_group)
            return DeviceMesh.from_group(dist.group.WORLD, "cpu")

        yield join


def blueprint(name, **model):
    return Blueprint(ModelSettings(name=str(name), **model), OptimizerSettings(), 7)


def rows(whole, rank, workers):
    return [*whole.detach().chunk(workers), *[whole.detach()[:0]] * workers][rank]


@pytest.mark.parametrize(("rank", "workers", "lora_rank"), [(0, 3, 0), (2, 3, 4), (4, 5, 2)])
def test_a_worker_holds_its_own_rows_of_the_local_policy(as_worker, tmp_path, rank, workers, lora_rank):
    plan = blueprint(tiny.save(tmp_path, tie_word_embeddings=True), lora_rank=lora_rank)
    ours = dict(load_sharded(plan, as_worker(rank, workers)).policy.named_parameters())
    theirs = dict(load_policy(plan, CPU).named_parameters())
    assert ours.keys() == theirs.keys()
    for name, whole in theirs.items():
        assert torch.equal(ours[name].to_local(), rows(whole, rank, workers))
        assert ours[name].requires_grad == whole.requires_grad


@pytest.mark.parametrize(("rank", "workers"), [(1, 3), (4, 5), (63, 64)])
def test_any_worker_asks_for_its_own_rows_of_a_file_and_no_more(as_worker, tmp_path, rank, workers):
    tiny.save(tmp_path)
    weights, transfer = tiny.model().state_dict(), Transfer(as_worker(rank, workers))
    for name, stored in read_header("model.safetensors", header(tmp_path / "model.safetensors")).items():
        target, own = transfer.empty(stored.like), rows(weights[name], rank, workers)
        parts = [part for part in transfer.incoming(stored, target) if part.span.size]
        for part in parts:
            part.fill(part.span.read(tmp_path))
        assert torch.equal(target.to_local(), own)
        assert sum(part.span.size for part in parts) == own.nbytes


def test_a_share_that_does_not_fit_says_how_many_workers_would_do(as_worker, tmp_path, monkeypatch):
    tiny.model(hidden_size=32).config.save_pretrained(tmp_path)
    sizes = {"hidden_size": 1024, "intermediate_size": 32768, "num_hidden_layers": 10}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | sizes))
    monkeypatch.setattr(room, "free_memory", lambda device: 2 * 7e9)
    as_worker(0, 2)
    with pytest.raises(InputError, match=r"each of 2 workers needs at least 10\.2 GB.* 7\.0 GB free.* 4 backend\.wo"):
        room.require_shardable(blueprint(tmp_path, lora_rank=0), LocalOptions(), CPU)
    room.require_shardable(blueprint(tmp_path, lora_rank=8), LocalOptions(), CPU)


def test_a_quantised_model_is_refused(tmp_path):
    tiny.model(quantization_config={"quant_method": "gptq", "bits": 4}).config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"backend\.shard: .* is quantised"):
        room.require_shardable(blueprint(tmp_path), LocalOptions(), CPU)
