import pytest

from solorl.errors import InputError
from solorl.recipes import identity
from solorl.recipes.identity import LATER_KEYS, UNHASHED_KEYS, recipe_identity
from solorl.recipes.loading import known_fields, load_recipe
from tests.training.folders import train

RELEASED = {
    "": "seed steps rollouts group_size checkpoint_every max_seconds strict trackers arms",
    "model": "name tokenizer lora_rank lora_alpha dtype",
    "task": (
        "rewards reward_weights reward_regex eval_reward prompt_column answer_column id_column skip_invalid "
        "encoding delimiter decimal sheet name type train eval train_size eval_size system examples "
        "instruction prefill thinking"
    ),
    "sampling": "max_tokens temperature",
    "baseline": "type bandwidth window correct_drift shrinkage leave_one_out std_scaling tau per_token",
    "curriculum": "type drop_uniform_groups max_refills column pool samples low high",
    "loss": "type clip_low clip_high normalization updates_per_batch kl_penalty mask_truncated",
    "optimizer": "type lr betas eps weight_decay max_gradient_norm warmup_steps decay decay_steps",
    "backend": (
        "type deadline_seconds busy_waits device path memory_gb token_budget reuse_activations native_kernels "
        "cuda_graphs gradient_checkpointing offload_optimizer workers cpus_per_worker gpus_per_worker address "
        "base_url api_key_env headers_env concurrent_runs"
    ),
    "evaluation": "every samples by",
    "budget": "unit amount",
    "experiment": "seeds control margin alpha metric method bounds contrasts preflight",
}
"""The keys of 0.1.0. Nothing is ever added here."""


def test_every_key_since_the_release_is_declared_part_of_the_identity_or_not():
    released = {f"{table}.{key}".lstrip(".") for table, keys in RELEASED.items() for key in keys.split()}
    assert sorted(known_fields().keys() - released) == sorted([*LATER_KEYS, *UNHASHED_KEYS]), (
        "Put each new key in LATER_KEYS if it changes results, or else in UNHASHED_KEYS (training/identity.py)."
    )


@pytest.mark.parametrize(
    ("key", "earlier", "other"),
    [("checkpoint_every", 2, 5), ("task.skip_invalid", False, True), ("backend.busy_waits", [60, 120, 240], [1])],
)
def test_a_later_key_of_any_table_is_hashed_only_where_it_leaves_its_earlier_value(
    key, earlier, other, recipe, finished, script, monkeypatch
):
    plain = recipe_identity(load_recipe(recipe()))
    monkeypatch.setitem(LATER_KEYS, key, earlier)
    assert recipe_identity(load_recipe(recipe())) == plain
    assert recipe_identity(load_recipe(recipe(), {key: other})) == plain | {key: other}
    assert train(recipe(), finished)["steps"] == 3
    with pytest.raises(InputError, match=f"{key} was"):
        train(load_recipe(recipe(), {key: other}), finished)


def test_a_run_that_set_a_later_key_does_not_resume_without_it(recipe, out, monkeypatch):
    monkeypatch.setitem(LATER_KEYS, "strict", False)
    train(recipe(steps=1, strict=True), out)
    with pytest.raises(InputError, match="strict was True and is now False"):
        train(recipe(steps=1), out)


def test_an_unhashed_key_is_left_out_of_a_table_that_is_hashed(recipe, monkeypatch):
    monkeypatch.setattr(identity, "UNHASHED_KEYS", frozenset({"optimizer.eps"}))
    assert recipe_identity(load_recipe(recipe(optimizer__eps=0.5))) == recipe_identity(load_recipe(recipe()))


def test_an_object_that_options_repeat_is_hashed_once(monkeypatch):
    hashed = []
    monkeypatch.setattr(identity.plugins, "identity", lambda code: hashed.append(code) or code.__name__)
    assert identity.as_json({"option": [min, max] * 1000}) == {"option": ["min", "max"] * 1000}
    assert hashed == [min, max]
