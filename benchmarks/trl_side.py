"""One timed run of TRL's GRPOTrainer, on the prompts that solorl drew. `against_trl.py` starts it."""

import json
import os
import sys
import tempfile
import time
from statistics import fmean
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import LEARNING_RATE, MODEL, peak_memory, random_reward


def time_trl(
    prompts: list[str],
    rollouts: int,
    max_tokens: int,
    micro_batch: int,
    steps: int,
    model: str = MODEL,
    dtype: str = "float32",
) -> dict[str, Any]:
    """Means over the steps after the first, or of the only one."""
    rows: list[dict[str, Any]] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            rows.append({"start": time.perf_counter()})

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            rows[-1]["seconds"] = time.perf_counter() - rows[-1]["start"]

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            started = time.perf_counter()
            batch = super()._generate_and_score_completions(inputs)
            rows[-1]["sample"] = time.perf_counter() - started
            parts = [
                [
                    ids[mask.bool()].tolist()
                    for ids, mask in zip(batch[f"{side}_ids"], batch[f"{side}_mask"], strict=True)
                ]
                for side in ("prompt", "completion")
            ]
            rows[-1]["sequences"] = list(zip(*parts, strict=True))
            return batch

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": getattr(torch, dtype)},
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rollouts // micro_batch,
            num_generations=8,
            max_completion_length=max_tokens,
            max_steps=steps,
            learning_rate=LEARNING_RATE,
            shuffle_dataset=False,
            gradient_checkpointing=False,
            bf16=dtype == "bfloat16",
            use_cpu=not torch.cuda.is_available(),
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        Timed(
            model=model,
            reward_funcs=random_reward,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            peft_config=LoraConfig(r=32, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[Clock()],
        ).train()
    rows = rows[1:] or rows
    seconds, sample = (fmean(row[key] for row in rows) for key in ("seconds", "sample"))
    times = {"seconds": seconds, "sample": sample, "update": seconds - sample}
    return times | {"peak_memory": peak_memory(), "sequences": [row["sequences"] for row in rows]}


if __name__ == "__main__":
    print(json.dumps(time_trl(**json.load(sys.stdin))))
