"""What other people's scripts and recipes rely on. Add to these lists freely; a change or a removal breaks them."""

import inspect
from dataclasses import fields
from importlib import resources

import pytest
import typer

import solorl
from solorl import results
from solorl.cli.main import app
from solorl.recipes.loading import known_fields

_OWN = "rewards=None, task=None, baseline=None, quiet=False"
SIGNATURES = {
    "train": f"(recipe, out, overrides=(), *, {_OWN})",
    "compare": f"(recipe, out, overrides=(), *, {_OWN})",
    "sweep": f"(recipe, out, overrides=(), *, {_OWN})",
    "check": f"(recipe, overrides=(), *, {_OWN})",
    "evaluate": "(recipe, out, overrides=(), *, weights=None, rewards=None, task=None, quiet=False)",
    "export": "(run, out, *, push_to_hub=None)",
    "report": "(folder)",
    "grade": "(completion, reference)",
    "kernel_baseline": "(features, rewards, current, bandwidth=1.0)",
}
MEMBERS = {
    solorl.Baseline: "memory needs_prompt_logprob state_positions predict observe",
    solorl.Environment: "tools reset step close",
    solorl.Step: "messages reward done correct",
    solorl.Task: "problems eval_problems prompt grade",
    solorl.Problem: "id prompt reference columns messages",
    solorl.Rollout: (
        "problem_id step group prompt_ids sampled_ids action_mask sampler_logprobs stop_reason score features "
        "question text reference reward weight policy_step messages ended turns tool_calls tool_errors"
    ),
    results.RunResult: "folder summary accuracy accuracy_before metrics rollouts generate",
    results.ExperimentResult: "folder verdict comparisons",
    results.SweepResult: "folder summary best trials",
    results.CheckResult: "passed checks estimated_seconds",
}
EXIT_STATUS = {"SolorlError": 1, "RunError": 1, "InputError": 2, "Stopped": 75}
OPTIONS = {
    "train": "--out --model --data --json --quiet",
    "compare": "--out --json --quiet",
    "sweep": "--out --json --quiet",
    "check": "--json --quiet",
    "eval": "--out --weights --json --quiet",
    "verdict": "--control --treatment --json --margin --alpha --method --comparisons --bounds",
    "data": "--json --show --prompt-column --answer-column --id-column --skip-invalid --no-answers",
    "report": "",
    "export": "--out --push-to-hub",
    "chat": "--max-tokens --temperature",
    "recipe": "",
    "serve": "--model --port --state --host",
}
KEYS = {
    "": (
        "seed steps rollouts group_size checkpoint_every max_seconds strict trackers arms sweep "
        "epochs keep_checkpoints callbacks defaults"
    ),
    "model": (
        "name adapter tokenizer lora_rank lora_alpha dtype "
        "lora_targets revision trust_remote_code chat_template chat_template_kwargs"
    ),
    "task": (
        "tools environment environment_options max_turns max_episode_tokens max_result_chars no_answer_reward "
        "tool_seconds tool_workers "
        "rewards reward_weights reward_regex eval_reward prompt_column answer_column id_column skip_invalid "
        "eval_sets "
        "encoding delimiter decimal sheet name type train eval train_size eval_size system examples "
        "code_seconds code_memory_gb "
        "instruction prefill thinking template adapt_prompts reward_seconds reward_retries validation validation_size"
    ),
    "sampling": "max_tokens temperature stop target_entropy min_temperature stratified",
    "baseline": "type bandwidth window correct_drift shrinkage leave_one_out std_scaling mean_scaling tau per_token",
    "curriculum": "type drop_uniform_groups max_refills column pool samples low high",
    "loss": "type clip_low clip_high normalization updates_per_batch kl_penalty mask_truncated",
    "optimizer": (
        "type lr betas eps weight_decay max_gradient_norm warmup_steps warmup_ratio decay decay_steps evidence "
        "target_kl"
    ),
    "backend": (
        "type deadline_seconds busy_waits device path memory_gb token_budget reuse_activations "
        "native_kernels cuda_graphs "
        "gradient_checkpointing offload_optimizer workers cpus_per_worker gpus_per_worker address base_url "
        "shard "
        "api_key_env headers_env concurrent_runs"
    ),
    "sampler": "type base_url lag folder concurrency tolerance",
    "evaluation": "every samples by keep_best patience",
    "budget": "unit amount",
    "warm_start": "data completion_column epochs batch_size lr decay",
    "teacher": "name revision trust_remote_code weight device",
    "experiment": "seeds max_seeds control margin alpha metric method bounds contrasts preflight",
}


def test_the_public_names():
    classes = ["Baseline", "Environment", "Problem", "Recipe", "Rollout", "Step", "Task"]
    assert solorl.__all__ == sorted([*SIGNATURES, *EXIT_STATUS, *classes])
    assert [getattr(solorl, name).__name__ for name in solorl.__all__] == solorl.__all__
    assert resources.files("solorl").joinpath("py.typed").is_file()


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures(name):
    parameters = inspect.signature(getattr(solorl, name)).parameters.values()
    assert str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters])) == SIGNATURES[name]


@pytest.mark.parametrize("public", MEMBERS)
def test_the_members_of_classes(public):
    names = {*dir(public), *inspect.get_annotations(public)} - {"to_json", "from_json"}
    assert {name for name in names if not name.startswith("_")} == set(MEMBERS[public].split())


def test_the_order_of_a_problems_fields():
    assert [field.name for field in fields(solorl.Problem)] == ["id", "prompt", "reference", "columns"]


def test_the_exit_statuses():
    assert {name: getattr(solorl, name).exit_status for name in EXIT_STATUS} == EXIT_STATUS


def test_the_commands_and_their_options():
    found = {
        name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}
        for name, command in typer.main.get_command(app).commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in OPTIONS.items()}


def test_the_recipe_keys():
    pinned = {f"{table}.{key}".lstrip(".") for table, keys in KEYS.items() for key in keys.split()}
    assert set(known_fields()) == pinned
