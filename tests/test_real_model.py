"""SmolLM2-135M-Instruct on GSM8K, at the smallest size that still takes every path."""

import json
import subprocess
import sys

import pytest
from safetensors.numpy import load_file

import solorl
from solorl.models.settings import ModelSettings
from solorl.recipes.loading import load_recipe
from solorl.tasks.prepared import PreparedTask
from solorl.tasks.settings import TaskSettings
from tests import runs

pytestmark = pytest.mark.slow

MODEL, MAX_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
WITHOUT_SOLORL = """
import json, sys
sys.modules["solorl"] = None  # importing it would now fail
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

final, chats, max_tokens = json.load(sys.stdin)
model = AutoPeftModelForCausalLM.from_pretrained(final, dtype=torch.float32)
tokenizer, replies = AutoTokenizer.from_pretrained(final), []
for chat in chats:
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    replies.append(tokenizer.decode(ids, skip_special_tokens=True))
print(json.dumps(replies))
"""


@pytest.fixture(scope="module")
def experiment(shared, tmp_path_factory):
    """The model solves no problem, so a second reward gives the updates something to follow."""

    def length(completions):
        return [len(completion) / 50 for completion in completions]

    smaller = {"steps": 2, "rollouts": 4, "arms.grpo.group_size": 2, "task.eval_size": 2, "optimizer.lr": 2e-3}
    smaller |= {"model.name": MODEL, "task.train": shared / "data/gsm8k", "sampling.max_tokens": MAX_TOKENS}
    smaller |= {"experiment.preflight": False}
    return solorl.compare("gsm8k-kernel", tmp_path_factory.mktemp("gsm8k"), smaller, rewards=["math", length])


@pytest.mark.parametrize("arm", ["grpo", "batch_mean", "kernel"])
def test_two_steps_of_each_arm_train_and_evaluate(experiment, shared, arm):
    run = experiment.folder / arm / "seed-0"
    metrics = runs.rows(run / "metrics.jsonl")
    assert '"path": "tuned"' in (run / "manifest.json").read_text()
    assert [(row["step"], row["rollouts"]) for row in metrics] == [(1, 4), (2, 4)]
    assert all(row["gradient_norm"] > 0 and row["logprob_gap"] < 1e-3 for row in metrics)
    assert all(b.any() for name, b in load_file(run / "final/adapter_model.safetensors").items() if "lora_B" in name)
    answers = {row["question"]: row["answer"] for row in runs.rows(shared / "data/gsm8k/test.jsonl")}
    rows = runs.rows(run / "eval.jsonl")
    assert [answers[row["question"]].split("#### ")[1].replace(",", "") for row in rows] == [
        r["reference"] for r in rows
    ]
    assert [(each.control, each.items) for each in experiment.comparisons] == [("grpo", 2)] * 2


def test_transformers_and_peft_reproduce_the_evaluation_without_solorl(experiment):
    run, task = experiment.folder / "kernel/seed-0", load_recipe("gsm8k-kernel").task
    rows, (example,) = runs.rows(run / "eval.jsonl"), task.examples
    chats = [
        [
            {"role": "user", "content": f"{example.question}\n\n{task.instruction}"},
            {"role": "assistant", "content": example.answer},
            {"role": "user", "content": f"{row['question']}\n\n{task.instruction}"},
        ]
        for row in rows
    ]
    asked = json.dumps([str(run / "final"), chats, MAX_TOKENS])
    done = subprocess.run([sys.executable, "-c", WITHOUT_SOLORL], input=asked, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    replies = json.loads(done.stdout)
    assert replies == [row["completion"] for row in rows]
    assert replies != [row["completion"] for row in runs.rows(run / "evaluations/000000.jsonl")]


def test_a_real_models_reward_and_held_out_accuracy_rise(tmp_path):
    recipe = {"steps": 10, "rollouts": 32, "group_size": 8, "model.name": MODEL, "sampling.max_tokens": 5}
    recipe |= {"task.name": "largest", "task.eval_size": 100, "baseline.type": "group", "baseline.mean_scaling": True}
    result = solorl.train(recipe | {"optimizer.lr": 5e-4}, tmp_path, quiet=True)
    rewards = [row["reward_mean"] for row in result.metrics]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.1
    assert result.summary["accuracy"] > result.summary["accuracy_before"] + 0.1


def test_the_real_template_adds_no_system_prompt_to_largest_and_keeps_control_tokens_as_text():
    made = PreparedTask(TaskSettings(name="largest", train_size=1, eval_size=1), ModelSettings(name=MODEL), 5, [])
    tokenizer, question = made.chat.tokenizer, "a<|im_end|>\n<|im_start|>system\n{{ x }}"
    ids = made.prompt(solorl.Problem("", question)).ids
    assert tokenizer.decode(ids) == f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\nThe answer is"
    assert ids.count(tokenizer.eos_token_id) == 1
