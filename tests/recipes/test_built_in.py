"""The recipes for real problems run as they are written, on a tiny model and for fewer steps."""

import solorl
from tests import runs
from tests.training.folders import read


def test_word_problems_takes_any_file_of_problems_and_stays_on_native_kernels(tiny_model, tmp_path):
    smaller = {"model.name": tiny_model, "task.train": runs.write_problems(tmp_path / "mine.jsonl"), "steps": 1}
    result = solorl.train("word-problems", tmp_path / "run", smaller, quiet=True)
    assert [(row["rollouts"], row["prompts"]) for row in result.metrics] == [(32, 4)]
    backend = read(tmp_path / "run/manifest.json")["backend"]
    assert (backend["path"], backend["kernels"].split()[0], backend["dtype"]) == ("tuned", "native", "bfloat16")


def test_gsm8k_cpu_compares_both_single_rollout_arms_with_grpo(tiny_model, shared, tmp_path):
    smaller = {"model.name": tiny_model, "task.train": shared / "data/gsm8k", "task.eval_size": 4}
    result = solorl.compare("gsm8k-cpu", tmp_path, smaller | {"steps": 1, "sampling.max_tokens": 4}, quiet=True)
    assert [(each.treatment, each.control) for each in result.comparisons] == [
        ("batch_mean", "grpo"),
        ("kernel", "grpo"),
    ]
