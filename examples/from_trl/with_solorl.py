"""with_trl.py in solorl. The rows and the reward functions are the same."""

import argparse
import re

import solorl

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


recipe = {
    "model": {"name": arguments.model, "lora_rank": 16, "lora_alpha": 32},
    "task": {"train": rows, "reward_weights": {"is_short": 0.5}, "eval_reward": "gives_the_total"},
    "steps": arguments.steps,
    "rollouts": 32,
    "group_size": 8,
    "sampling": {"max_tokens": 16},
    # What TRL does by default. Leave out group_size and baseline to train on one rollout per prompt.
    "baseline": {"type": "group", "std_scaling": True},
    "loss": {"type": "ppo", "normalization": "token_mean"},
    "optimizer": {"lr": 1e-4, "betas": [0.9, 0.999], "decay": "linear", "max_gradient_norm": 1.0},
}
print(solorl.train(recipe, arguments.out, rewards=[gives_the_total, is_short]))
