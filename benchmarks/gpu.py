"""The GPU tests, a kill and resume, and seconds a step against TRL, on random weights and with no network.

    python -m benchmarks.gpu          # --toy runs anywhere, at a size that shows only that it works

Random weights never stop, so every reply has the full length, and TRL pads nothing.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"

import torch

from benchmarks.workloads import LEARNING_RATE, in_own_process
from tests import runs, tiny

HERE = Path(__file__).resolve().parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMMON = dict(tie_word_embeddings=True, initializer_range=0.02)
SHAPES = {
    "Qwen3-0.6B": dict(
        architecture="qwen3",
        vocab_size=151936,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        use_sliding_window=False,
        layer_types=["full_attention"] * 28,
    ),
    "Qwen3.5-2B": dict(
        architecture="qwen3_5_text",
        vocab_size=248320,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 6,
    ),
}


def save_model(folder: Path, shape: dict[str, Any]) -> str:
    with torch.device(DEVICE):
        tiny.model(**COMMON | shape).bfloat16().save_pretrained(folder)
    torch.cuda.empty_cache()
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def recipe(model: str, rollouts: int, tokens: int, group_size: int = 8, **backend: Any) -> dict[str, Any]:
    """As GSM8K's: 150 tokens that all prompts share, and 50 to 130 of each one's own."""
    chance = random.Random(0)
    texts = ["".join(chance.choices("abcdefgh ", k=n)) for n in [120, *(chance.randint(50, 130) for _ in range(300))]]
    task = {"train": [{"question": text, "answer": "1"} for text in texts[1:]], "system": texts[0], "instruction": ""}
    return {
        "steps": 3,
        "rollouts": rollouts,
        "group_size": group_size,
        "model": {"name": model, "dtype": "bfloat16"},
        "task": task | {"eval_size": 1, "rewards": [f"{HERE}/workloads.py:random_reward"]},
        "sampling": {"max_tokens": tokens},
        "baseline": {"type": "group" if group_size > 1 else "kernel"},
        "optimizer": {"lr": LEARNING_RATE, "max_gradient_norm": 1.0},
        "backend": backend,
    }


def run_tests() -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "tests/engine/test_gpu.py"]
    done = subprocess.run([*command, "-n", "6" if DEVICE == "cuda" else "0"], capture_output=True, text=True)
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
    return ("FAILED: " if done.returncode else "") + done.stdout.splitlines()[-1]


def kill_and_resume(model: str, toy: bool) -> str:
    """The kill comes after two steps and before any checkpoint, so both updates are replayed."""
    table = recipe(model, 16, 12 if toy else 24) | {"steps": 4, "optimizer": {"lr": 1e-4}}
    whole, killed = Path(f"{model}-whole"), Path(f"{model}-killed")

    def start(folder: Path) -> subprocess.Popen:
        script = "import json, logging, sys, solorl; logging.disable()\n"
        script += "solorl.train(json.loads(sys.argv[1]), sys.argv[2], quiet=True)"
        return subprocess.Popen([sys.executable, "-c", script, json.dumps(table), folder])

    twin, victim = start(whole), start(killed)
    while victim.poll() is None and not (killed / "journal/000002.commit").exists():
        time.sleep(0.005)
    victim.kill()
    if (victim.wait(), start(killed).wait(), twin.wait()) != (-9, 0, 0):
        return "FAILED: a process ended otherwise than planned"
    gap = max(row["logprob_gap"] for row in runs.rows(whole / "metrics.jsonl"))
    same = "the same bits" if runs.outcome(killed) == runs.outcome(whole) else "FAILED: other bits"
    return f"{same}; sampler and learner differ by {gap:.3f} a token"


def time_steps(name: str, model: str, toy: bool) -> list[str]:
    rollouts, tokens, rows = (8, 6, []) if toy else (64, 128, [])
    variants = {"solorl": recipe(model, rollouts, tokens, cuda_graphs=False)}
    if SHAPES[name]["architecture"] in tiny.TUNED and not toy:
        variants["solorl, CUDA graphs"] = recipe(model, rollouts, tokens, cuda_graphs=True)
    results = {label: in_own_process(str(HERE / "workloads.py"), table) for label, table in variants.items()}
    job = {"prompts": results["solorl"]["prompts"], "rollouts": rollouts, "max_tokens": tokens, "steps": 3}
    job |= {"micro_batch": min(rollouts, 16), "model": model, "dtype": "bfloat16"}
    results["TRL"] = peer = in_own_process(str(HERE / "trl_side.py"), job)
    for label, result in results.items():
        cells = [name, label, *(f"{result[key]:.2f}" for key in ("seconds", "sample", "update"))]
        cells += [f"{result['peak_memory'] / 1e9:.1f}", f"{peer['seconds'] / result['seconds']:.1f}x"]
        rows.append("| " + " | ".join(cells) + " |")
    print(*rows, sep="\n", file=sys.stderr, flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--model", choices=list(SHAPES), action="append", help="by default, both")
    parser.add_argument("--only", choices=["checks", "speed"])
    arguments, started = parser.parse_args(), time.monotonic()
    toy, checks, rows = arguments.toy, {}, []
    if DEVICE == "cpu" and not toy:
        sys.exit("torch sees no GPU. Install a CUDA build of torch, or pass --toy.")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(3) as pool:
        if arguments.only != "speed":
            checks["tests"] = pool.submit(run_tests)
        shapes = {name: SHAPES[name] for name in arguments.model or SHAPES}
        shapes = {name: {"architecture": shape["architecture"]} if toy else shape for name, shape in shapes.items()}
        models = {name: save_model(Path(scratch, name), shape) for name, shape in shapes.items()}
        for name, model in models.items() if arguments.only != "speed" else ():
            checks[f"{name}, killed and resumed"] = pool.submit(kill_and_resume, model, toy)
        lines = [f"- {name}: {check.result()}" for name, check in checks.items()]
        print(*lines, sep="\n", file=sys.stderr, flush=True)
        for name, model in models.items() if arguments.only != "checks" else ():
            rows += time_steps(name, model, toy)

    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "peft", "trl"))
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "a CPU"
    print(f"\n{device}; {versions}; {time.monotonic() - started:.0f} s in all\n", *lines, "", sep="\n")
    print("| shape | trainer | s a step | sample | update | peak GB | against TRL |", "|---" * 7 + "|", *rows, sep="\n")
    sys.exit(any("FAILED" in line for line in lines))


if __name__ == "__main__":
    main()
