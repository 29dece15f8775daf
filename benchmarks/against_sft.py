"""Seconds of an epoch of a warm start and of TRL's SFTTrainer, in turn: the same model, rows, LoRA and cores.

Both train on the assistant's tokens, in batches of 8. An epoch runs from the start of its first step to the end of its
last, with solorl's journal and checkpoints, and without loading the model or encoding the rows.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from workloads import MODEL, peak_memory, recipe

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

EXAMPLE = Path(__file__).parents[1] / "examples/text_to_json"
BATCH, RATE = 8, 1e-4
ROWS = {"json": 96, "gsm8k": 24}


def demonstrations(data: str, count: int) -> list[dict[str, Any]]:
    if data == "gsm8k":
        pairs = [(row["question"], row["answer"]) for row in recipe("gsm8k", 1, 1, 1)["task"]["train"]]
    else:
        with (EXAMPLE / "bookings.csv").open(newline="") as file:
            pairs = [(row.pop("prompt"), json.dumps(row)) for row in csv.DictReader(file)]
    return [
        {"prompt": [{"role": "user", "content": asked}], "completion": [{"role": "assistant", "content": answer}]}
        for asked, answer in pairs[:count]
    ]


def time_solorl(model: str, rows: list[dict[str, Any]], folder: Path) -> dict[str, Any]:
    from solorl.recipes.loading import load_recipe
    from solorl.training.loop import Loop
    from solorl.training.setup import Setup
    from solorl.training.stopping import Stop
    from solorl.training.warming import Warming

    moments, step = [], Loop.step

    def timed(loop: Loop, number: int) -> dict[str, Any]:
        moments.append(time.perf_counter())
        record = step(loop, number)
        moments.append(time.perf_counter())
        return record

    Loop.step = timed
    table = {
        "model": {"name": model, "dtype": "float32"},
        "task": {"name": "largest", "system": None, "prefill": ""},
        "warm_start": {"data": rows, "batch_size": BATCH, "lr": RATE},
        "optimizer": {"max_gradient_norm": 1.0},
    }
    warming = Warming(Setup(load_recipe(table)), folder / "warm-start", Stop())
    warming.complete()
    return {"seconds": moments[-1] - moments[0], "tokens": warming.summary()["trained_tokens"]}


def time_trl(model: str, rows: list[dict[str, Any]], folder: Path, **options: Any) -> dict[str, Any]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    moments = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            moments.append(time.perf_counter())

        on_step_end = on_step_begin

    config = SFTConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": torch.float32},
        num_train_epochs=1,
        learning_rate=RATE,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    lora = LoraConfig(r=32, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), peft_config=lora, callbacks=[Clock()])
    trainer.train()
    tokens = sum(int((batch["labels"] >= 0).sum()) for batch in trainer.get_train_dataloader())
    return {"seconds": moments[-1] - moments[0], "tokens": tokens}


def work(job: dict[str, Any]) -> dict[str, Any]:
    Path("runs").mkdir(exist_ok=True)  # Not /tmp, which may be memory: the journal's writes are to count.
    with tempfile.TemporaryDirectory(dir="runs", prefix="benchmark-") as folder:
        contender = time_trl if "per_device_train_batch_size" in job else time_solorl
        return contender(folder=Path(folder), **job) | {"peak_memory": peak_memory()}


def in_own_process(job: dict[str, Any]) -> dict[str, Any]:
    done = subprocess.run([sys.executable, __file__, "--work"], input=json.dumps(job), capture_output=True, text=True)
    return sys.exit(done.stderr) if done.returncode else json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=list(ROWS), default="json")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--micro-batch", type=int, action="append", help="TRL's; by default the whole batch")
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        print(json.dumps(work(json.load(sys.stdin))))
        return
    job = {"model": arguments.model, "rows": demonstrations(arguments.data, arguments.rows or ROWS[arguments.data])}
    results = {"solorl": in_own_process(job)}
    for size in arguments.micro_batch or [BATCH]:
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": BATCH // size}
        results[f"TRL, micro-batch {size}"] = in_own_process(job | options)
    peer = min(result["seconds"] for name, result in results.items() if name != "solorl")
    print(", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "peft", "trl")))
    print("\n| rows | trainer | s an epoch | trained tokens | peak GB | against TRL |\n" + "|---" * 6 + "|")
    for name, result in results.items():
        figures = f"{result['seconds']:.1f} | {result['tokens']:,} | {result['peak_memory'] / 1e9:.2f}"
        print(f"| {arguments.data}, {len(job['rows'])} | {name} | {figures} | {peer / result['seconds']:.1f}x |")


if __name__ == "__main__":
    main()
