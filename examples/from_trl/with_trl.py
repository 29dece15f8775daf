"""GRPO with TRL. with_solorl.py is its translation."""

import argparse
import re

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--out", required=True)
arguments = parser.parse_args()

rows = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "total": a + b}
    for a in range(10, 30)
    for b in range(10)
]


def gives_the_total(completions, total, **kwargs):
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(wanted)]) for found, wanted in zip(numbers, total, strict=True)]


def is_short(completions, **kwargs):
    return [-len(completion[0]["content"]) / 100 for completion in completions]


trainer = GRPOTrainer(
    model=arguments.model,
    train_dataset=Dataset.from_list(rows),
    reward_funcs=[gives_the_total, is_short],
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=GRPOConfig(
        output_dir=arguments.out,
        max_steps=arguments.steps,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=4,
        num_generations=8,
        max_completion_length=16,
        learning_rate=1e-4,
        reward_weights=[1.0, 0.5],
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
    ),
)
trainer.train()
trainer.save_model(f"{arguments.out}/final")
