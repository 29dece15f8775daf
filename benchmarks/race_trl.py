"""TRL's GRPOTrainer on the prompts, grader, LoRA and rate of a solorl run. `race.py` times it."""

import os
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from solorl.training.setup import Setup


def trl_trainer(setup: Setup, steps: int, folder: Path) -> GRPOTrainer:
    """With TRL's own loss, and the settings that are fastest on a CPU."""
    task, recipe = setup.task, setup.recipe
    drawn = setup.new_curriculum().draw(steps * recipe.rollouts // recipe.group_size, lambda *_: [])
    prompts = [task.prompt(task.train[index]) for index in drawn]

    def reward(completion_ids: list[list[int]], number: list[int], **_: Any) -> list[float | None]:
        pairs = zip(number, completion_ids, strict=True)
        replies = [task.reply(prompts[each], tuple(ids), ids[-1] in task.stop_ids) for each, ids in pairs]
        return [score.reward for score in task.rewards.score(replies, 0, steps)]

    config = GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": torch.float32},
        per_device_train_batch_size=16,
        gradient_accumulation_steps=recipe.rollouts // 16,
        num_generations=recipe.group_size,
        max_completion_length=recipe.sampling.max_tokens,
        max_steps=steps,
        learning_rate=recipe.optimizer.lr,
        lr_scheduler_type="constant",
        seed=recipe.seed,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    texts = [task.chat.tokenizer.decode(prompt.ids) for prompt in prompts]
    return GRPOTrainer(
        model=recipe.model.name,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": texts, "number": range(len(texts))}),
        peft_config=LoraConfig(r=32, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
