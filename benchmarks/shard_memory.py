"""The peak memory of sharded workers, against that of a worker with the whole model and as many rollouts.

Usage: python benchmarks/shard_memory.py [--model HuggingFaceTB/SmolLM2-360M-Instruct] [--workers 2] [--lora-rank 0]
Each side loads, samples, updates twice, saves and exports. The figures are the most resident memory that a
worker has had by the end of each phase, mapped files included. With the defaults, it needs 10 GB of memory, and 6 GB
of disk. It runs on Linux.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from solorl.backends.protocol import Decoding, Request, Update
from solorl.backends.ray.settings import RaySettings
from solorl.backends.settings import Blueprint, OptimizerSettings
from solorl.models.settings import ModelSettings
from solorl.records import Datum, Loss


def peak_gb() -> float:
    workers = [child for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::Worker")]
    statuses = [Path(f"/proc/{worker.pid}/status").read_text() for worker in workers]
    return max(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses) * 1024 / 1e9


def phases(backend: RaySettings, options: argparse.Namespace) -> Iterator[str]:
    model = ModelSettings(name=options.model, lora_rank=options.lora_rank)
    prompts = [tuple(range(n + 3, n + 3 + options.prompt)) for n in range(options.rollouts * backend.workers)]
    learner = backend.open(Blueprint(model, OptimizerSettings(), 0))
    try:
        yield "loading"
        samples = learner.sample([Request(p, seed) for seed, p in enumerate(prompts)], Decoding(options.reply, 1.0, ()))
        yield "sampling"
        datums = [
            Datum(prompt, sample.sampled_ids, (1,) * options.reply, sample.logprobs, (1.0,) * options.reply)
            for prompt, sample in zip(prompts, samples, strict=True)
        ]
        for _ in range(2):  # the first has no optimizer state beside its activations
            assert learner.update(Update(datums, Loss(), 1.0, 1e-6)).finite
        yield "two updates"
        with tempfile.TemporaryDirectory() as folder:
            learner.save(Path(folder))
            yield "saving"
            if backend.shard:  # a whole worker maps its checkpoint, which would flatter the ratio
                learner.load(Path(folder))
                yield "restoring"
        with tempfile.TemporaryDirectory() as folder:
            learner.export(Path(folder))
            yield "exporting"
    finally:
        learner.close("success")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rollouts", type=int, default=4, help="of each worker")
    parser.add_argument("--prompt", type=int, default=56, help="tokens")
    parser.add_argument("--reply", type=int, default=8, help="tokens")
    options = parser.parse_args()

    peaks = []
    for workers in 1, options.workers:
        keys = {"device": "cpu", "cpus_per_worker": 0.5, "deadline_seconds": 3600}
        for phase in phases(RaySettings(workers=workers, shard=workers > 1, **keys), options):
            peak = peak_gb()
            print(
                f"{f'one of {workers} sharded' if workers > 1 else 'unsharded':18} {phase:12} {peak:.2f} GB", flush=True
            )
        peaks.append(peak)
    print(f"ratio: {peaks[1] / peaks[0]:.2f}")


if __name__ == "__main__":
    main()
