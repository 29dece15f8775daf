"""The built-in `bitmamba` recipe, on a tiny checkpoint."""

import random
import statistics

import pytest
import torch

import solorl
from solorl.errors import InputError
from solorl.recipes.loading import load_recipe
from solorl.store.journal import Journal
from solorl.tasks.chat import Chat
from solorl.tasks.prompting import BOX_INSTRUCTION
from tests import runs, tiny
from tests.models.bitmamba import small

SYSTEM = load_recipe("bitmamba").task.system


def problems():
    """The model is taught to guess from 1 to 4, so it passes the first kind at times and the second never."""
    rows = [{"question": f"{n + 2}-{n}", "answer": "2", "pass_rate_72b_tir": "n/a"} for n in range(12)]
    rows += [{"question": f"{n}+50", "answer": str(n + 50), "pass_rate_72b_tir": "n/a"} for n in range(12)]
    return rows + [{"question": f"{2 * n}/{n}", "answer": "2", "pass_rate_72b_tir": "0.5"} for n in range(1, 7)]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """Overrides that name a checkpoint which knows the format, and guesses its answers."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([SYSTEM, BOX_INSTRUCTION, "<think>", "</think>", "\\boxed{", "system", "user", "assistant"])
    model, chat, rng = small.model(vocab_size=len(tokenizer)), Chat(tokenizer), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for step in range(120):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 120)
        question = f"{rng.choice(problems())['question']}\n\n{BOX_INSTRUCTION}"
        prompt, _ = chat.encode([dict(role="system", content=SYSTEM), dict(role="user", content=question)], "<think>")
        replies = [tokenizer.encode(f"hm</think>\\boxed{{{guess}}}<|im_end|>") for guess in range(1, 5)]
        ids = torch.tensor([[*prompt, *reply] for reply in replies])
        model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("taught")
    data = runs.write_problems(folder / "problems.jsonl", problems())
    table = small.save_checkpoint(folder, model, tokenizer)
    return {"model": table, "task.train": data, "sampling.max_tokens": 12, "optimizer.lr": 3e-3, "curriculum.pool": 16}


def test_a_model_that_knows_the_format_raises_its_reward_on_the_problems_that_the_filter_keeps(taught, tmp_path):
    result = solorl.train("bitmamba", tmp_path, taught | {"steps": 30}, quiet=True)
    rewards = [row["reward_mean"] for row in result.metrics]
    assert statistics.mean(rewards[-5:]) > statistics.mean(rewards[:5]) + 0.5
    assert max(row["logprob_gap"] or 0 for row in result.metrics) < 1e-4

    first = result.metrics[0]
    assert first["rollouts"] > first["trained_rollouts"] == 8
    steps = [Journal(tmp_path).prepared(row["step"]) for row in result.metrics]
    assert {rollout.reference for step in steps for rollout in step.rollouts} == {"2"}


def test_the_recipe_resumes_bit_for_bit(taught, tmp_path):
    solorl.train("bitmamba", tmp_path / "whole", taught | {"steps": 4}, quiet=True)
    for steps in (2, 4):
        solorl.train("bitmamba", tmp_path / "parts", taught | {"steps": steps}, quiet=True)
    assert runs.outcome(tmp_path / "parts") == runs.outcome(tmp_path / "whole")


@pytest.mark.parametrize("rank", [0, 4])
def test_the_recipe_passes_preflight(taught, rank):
    checked = solorl.check("bitmamba", taught | {"model.lora_rank": rank}, quiet=True)
    assert checked.passed, checked


@pytest.mark.parametrize(("key", "message"), [("model", r"Set model\.name"), ("task.train", "YOUR-PROBLEMS")])
def test_a_placeholder_that_is_left_in_is_named(taught, tmp_path, key, message):
    with pytest.raises(InputError, match=message):
        solorl.train("bitmamba", tmp_path, {name: value for name, value in taught.items() if name != key}, quiet=True)
