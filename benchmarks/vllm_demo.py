"""Trains the demo through a real vLLM server at each lag, and kills the server once in the last run.

Usage: SOLORL_VLLM=vllm python -m benchmarks.vllm_demo [--lags 0 1] [KEY=VALUE ...]
"""

import argparse
import functools
import tempfile
import threading
import time
from pathlib import Path

import solorl
from solorl.recipes.loading import load_recipe
from solorl.store.layout import record_path
from tests.backends.vllm.real import Real

FLAGS = "--enable-lora --logprobs-mode processed_logprobs --max-model-len 512"


def kill_in_step(step: int, run: Path, server: Real, start: functools.partial) -> None:
    while not record_path(run, step, "sampling").exists():
        time.sleep(0.05)
    server.kill()
    start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lags", type=int, nargs="+", default=[0, 1])
    parser.add_argument("overrides", nargs="*")
    arguments, server = parser.parse_args(), Real()
    keys = ["sampler.type=vllm", f"sampler.base_url={server.url}", "backend.busy_waits=900", *arguments.overrides]
    recipe = load_recipe("demo", keys)
    start = functools.partial(
        server.start, recipe.model.name, *FLAGS.split(), f"--max-lora-rank={recipe.model.lora_rank}"
    )
    try:
        start()
        print("| lag | accuracy before | after | largest `logprob_gap` | largest `clipped_share` | rollouts lost |")
        for lag in arguments.lags:
            with tempfile.TemporaryDirectory() as scratch:
                if lag == arguments.lags[-1]:
                    where = (recipe.steps // 2, Path(scratch), server, start)
                    threading.Thread(target=kill_in_step, args=where, daemon=True).start()
                result = solorl.train(load_recipe(recipe, {"sampler.lag": lag}), out=scratch)
                summary = result.summary
                gap, clipped = (
                    max(row[key] or 0 for row in result.metrics) for key in ("logprob_gap", "clipped_share")
                )
                scores = f"{summary['accuracy_before']:.1%} | {summary['accuracy']:.1%}"
                print(f"| {lag} | {scores} | {gap:.2g} | {clipped:.1%} | {summary['lost_rollouts']} |", flush=True)
    finally:
        server.kill()


if __name__ == "__main__":
    main()
