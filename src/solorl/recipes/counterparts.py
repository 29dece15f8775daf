"""What the settings of TRL, PEFT and transformers are called here."""

RENAMED = {
    "model.name": "model_name model_name_or_path model_id",
    "model.tokenizer": "processing_class tokenizer_name",
    "model.lora_rank": "r rank lora_r use_peft peft_config",
    "model.lora_targets": "target_modules lora_target_modules",
    "model.adapter": "adapter_path peft_model_id",
    "model.revision": "model_revision",
    "model.chat_template": "chat_template_path",
    "model.dtype": "bf16 torch_dtype",
    "task.train": "train_dataset train_file dataset dataset_name",
    "task.eval": "eval_dataset eval_file test_file",
    "task.rewards": "reward_funcs",
    "task.system": "system_prompt",
    "task.thinking": "enable_thinking",
    "steps": "max_steps",
    "epochs": "num_train_epochs num_epochs",
    "rollouts": "batch_size per_device_train_batch_size generation_batch_size gradient_accumulation_steps",
    "group_size": "num_generations",
    "checkpoint_every": "save_steps",
    "keep_checkpoints": "save_total_limit",
    "trackers": "report_to",
    "sampling.max_tokens": "max_completion_length max_new_tokens",
    "sampling.stop": "stop_strings",
    "baseline.std_scaling": "scale_rewards",
    "loss.type": "loss_type importance_sampling_level",
    "loss.clip_low": "epsilon",
    "loss.clip_high": "epsilon_high",
    "loss.updates_per_batch": "num_iterations",
    "loss.kl_penalty": "beta kl_coef",
    "loss.mask_truncated": "mask_truncated_completions",
    "optimizer.type": "optim",
    "optimizer.lr": "learning_rate",
    "optimizer.betas": "adam_beta1 adam_beta2 beta1 beta2 optimizer.beta",
    "optimizer.eps": "adam_epsilon optimizer.epsilon",
    "optimizer.max_gradient_norm": "max_grad_norm",
    "optimizer.decay": "lr_scheduler_type",
    "evaluation.every": "eval_steps eval_strategy evaluation_strategy",
    "evaluation.keep_best": "load_best_model_at_end",
    "evaluation.patience": "early_stopping_patience",
    "task.eval_reward": "metric_for_best_model",
    "evaluation.samples": "num_generations_eval",
}
"""Each key, with others' names for it."""
DIFFERENCES = {
    "use_peft": "It is the rank of LoRA, and 0 trains all weights.",
    "peft_config": "It is the rank of LoRA; see also model.lora_alpha and model.lora_targets.",
    "bf16": 'Give "bfloat16".',
    "per_device_train_batch_size": "It counts all rollouts of a step, on all devices.",
    "gradient_accumulation_steps": "It counts all rollouts of a step; solorl chooses its own micro-batches.",
    "num_generations": 'For GRPO, also set baseline.type = "group".',
    "scale_rewards": 'It is true or false, and needs baseline.type = "group".',
    "loss_type": 'For grpo, dapo and dr_grpo, give "ppo", and see loss.normalization.',
    "importance_sampling_level": 'For "sequence", give "gspo".',
    "epsilon": 'It bounds the ratio itself, as 0.8 for 0.2, and needs loss.type = "ppo".',
    "epsilon_high": 'It bounds the ratio itself, as 1.28 for 0.28, and needs loss.type = "ppo".',
    "eval_strategy": "It is a number of steps.",
    "evaluation_strategy": "It is a number of steps.",
    "load_best_model_at_end": "The best weights go into best/, beside final/.",
    "metric_for_best_model": "It names the reward term that evaluation and validation score by.",
}
"""For the names whose value cannot be carried over as it is."""
ABSENT = {
    "top_p top_k min_p repetition_penalty min_tokens min_new_tokens": (
        "Samples follow the full softmax at sampling.temperature, which the learner scores, and evaluation is greedy "
        "or sampled likewise. Remove it."
    ),
    "lora_dropout": "With dropout, the learner would not score what the sampler drew. Remove it.",
    "max_prompt_length": "No prompt is cut. Remove it; task.skip_invalid leaves out those that the model cannot take.",
    "push_to_hub hub_model_id hub_private_repo hub_strategy": (
        "Nothing is uploaded in training. Remove it, and run `solorl export RUN --out DIR --push-to-hub OWNER/NAME`."
    ),
    "hub_token": "A recipe holds no secret. Remove it, and set HF_TOKEN.",
    "greater_is_better": "The highest score is the best. Remove it, and negate a reward for which less is better.",
    "early_stopping_threshold": "Any higher score is a new best. Remove it.",
    "log_completions num_completions_to_print": (
        "Every rollout is kept, for report.html and result.rollouts(step). Remove it."
    ),
    "modules_to_save lora_modules_to_save use_dora use_rslora": (
        "A new adapter is plain LoRA. Remove it, or make the adapter with PEFT and give it as model.adapter."
    ),
    "assistant_only_loss completion_only_loss": "Only the assistant's tokens are ever trained on. Remove it.",
    "compute_metrics": "Each reward term's mean is reported. Remove it, and give the metric in task.rewards.",
    "log_unique_prompts log_completions_hub_repo": "The journal keeps every rollout and its terms. Remove it.",
    "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps": (
        "The KL reference stays the run's start. Remove it; a new run from this one (model.adapter) moves it."
    ),
    "shuffle_dataset": "Problems are shuffled in each epoch. Remove it; curriculum.type gives another order.",
    "disable_dropout remove_unused_columns": "Dropout is always off, and rewards get every column. Remove it.",
    "logging_steps": "Every step is logged. Remove it.",
    "output_dir resume_from_checkpoint": "The run goes into --out, and the same command resumes it. Remove it.",
}


def advice_on(name: str) -> str | None:
    for key, names in RENAMED.items():
        if name in names.split():
            return f"Did you mean '{key}'? {DIFFERENCES.get(name, '')}".rstrip()
    return next((advice for names, advice in ABSENT.items() if name in names.split()), None)
