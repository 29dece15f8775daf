import subprocess
import sys
from types import SimpleNamespace

import pytest

from solorl.backends.ray.resources import Demand
from solorl.backends.ray.settings import RaySettings
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.errors import InputError
from solorl.models.settings import ModelSettings
from solorl.recipes.loading import load_recipe

CPU_NODE, GPU_NODE = {"CPU": 3.0}, {"CPU": 16.0, "GPU": 4.0}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"workers": 0}, "backend.workers"),
        ({"worker": 2}, "backend.workers"),
        ({"address": "ray://head:10001"}, "run solorl on a node"),
        ({"address": "head"}, "host:port"),
        ({"address": "head:70000"}, "host:port"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"gpus_per_worker": 2}, "raise workers"),
        ({"gpus_per_worker": 0.5}, "NCCL needs a GPU for each"),
        ({"gpus_per_worker": 1, "device": "cpu"}, "contradicts"),
        ({"gpus_per_worker": 0, "device": "cuda"}, "contradicts"),
        ({"shard": True, "cuda_graphs": True}, "Remove cuda_graphs"),
        ({"cpus_per_worker": 1.5}, "whole cores"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_a_way_out(keys, message):
    with pytest.raises(InputError, match=message):
        load_recipe("demo", {"backend.type": "ray"} | {f"backend.{key}": value for key, value in keys.items()})


@pytest.mark.parametrize("address", ["auto", "10.0.0.7:6379", "head.cluster-1:6379", "[::1]:6379"])
def test_the_address_of_a_head_is_taken(address):
    assert load_recipe("demo", ["backend.type=ray", f"backend.address={address}"]).backend.address == address


def test_what_can_only_be_loaded_whole_is_refused_before_ray_starts(tmp_path):
    (tmp_path / "model.pt").touch()
    whole = ModelSettings(name=str(tmp_path / "model.pt")), "read whole"
    merged = ModelSettings(name="base", adapter="adapter", lora_rank=0), "solorl export"
    for model, message in whole, merged:
        with pytest.raises(InputError, match=f"backend.shard: .*{message}"):
            RaySettings(shard=True).open(Blueprint(model, OptimizerSettings(), 0))


def test_reading_the_settings_loads_neither_ray_nor_torch():
    code = "import sys, solorl.backends.ray.settings; print(sorted({'ray', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"pip install '\.\[ray\]'"):
        RaySettings().side_by_side(2)


@pytest.mark.parametrize(
    ("keys", "nodes", "room"),
    [
        ({}, [CPU_NODE, CPU_NODE], 6),
        ({"cpus_per_worker": 2}, [CPU_NODE, CPU_NODE], 2),
        ({"cpus_per_worker": 0.4}, [CPU_NODE], 6),
        ({}, [CPU_NODE, GPU_NODE], 4),
        ({"cpus_per_worker": 8}, [GPU_NODE], 2),
        ({"device": "cpu"}, [CPU_NODE, GPU_NODE], 19),
        ({"gpus_per_worker": 0}, [GPU_NODE], 16),
        ({"device": "cuda"}, [CPU_NODE], 0),
        ({"gpus_per_worker": 0.5, "workers": 1}, [GPU_NODE], 8),
    ],
)
def test_a_worker_spans_neither_nodes_nor_devices(keys, nodes, room):
    assert Demand.of(RaySettings(**keys), nodes).room(nodes) == room


@pytest.mark.parametrize(
    ("kind", "torch", "gpus"),
    [
        ("M3-Max", "2.13.0", 0),
        ("Apple-Silicon", "2.13.0", 0),
        ("Intel-GPU-Max-1550", "2.13.0", 0),
        ("AMD-Instinct-MI210", "2.13.0", 0),
        ("AMD-Instinct-MI210", "2.13.0+rocm7.1", 1),
        ("M60", "2.13.0", 1),
        ("H100", "2.13.0", 1),
    ],
)
def test_only_a_gpu_that_torch_drives_as_cuda_is_asked_for(kind, torch, gpus, monkeypatch):
    monkeypatch.setattr("solorl.backends.ray.resources.metadata", SimpleNamespace(version=lambda name: torch))
    nodes = [GPU_NODE | {f"accelerator_type:{kind}": 1.0}]
    assert Demand.of(RaySettings(), nodes).gpus == gpus
    assert Demand.of(RaySettings(device="cuda"), nodes).room(nodes) == 4 * gpus


def test_asking_for_cuda_where_there_is_none_says_how_to_use_the_cpus():
    nodes = [GPU_NODE | {"accelerator_type:M1": 1.0}]
    with pytest.raises(InputError, match=r"None has a GPU for CUDA\. Remove backend\.device"):
        Demand.of(RaySettings(device="cuda"), nodes).require(nodes)


def test_too_few_resources_say_what_was_asked_for_and_what_there_is():
    asked, there = "8 workers with 1 CPU and 1 GPU each", "19 CPUs and 4 GPUs on 2 nodes"
    with pytest.raises(InputError, match=rf"{asked}, but Ray has {there}.*backend\.workers = 4"):
        Demand.of(RaySettings(workers=8), [GPU_NODE]).require([CPU_NODE, GPU_NODE])
