import os
import re

import pytest

from solorl.errors import InputError
from solorl.recipes import limits
from solorl.recipes.loading import arm_recipe, known_fields, load_recipe
from solorl.recipes.recipe import TYPED


def with_its_type(key, value):
    table, _, name = key.partition(".")
    kinds = [kind for kind, settings in TYPED.get(table, {}).items() if name in settings.model_fields]
    needed = {"sampler.type": "vllm", "sampler.base_url": "http://127.0.0.1:9"} if table == "sampler" else {}
    return {f"{table}.type": kind for kind in kinds[:1]} | needed | {key: value}


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        load_recipe(*arguments)
    assert len(str(caught.value)) < 2000
    return str(caught.value)


@pytest.mark.parametrize(("key", "highest"), limits.HIGHEST.items())
def test_a_number_may_reach_its_limit_and_not_pass_it(key, highest):
    assert key in known_fields()
    load_recipe("demo", with_its_type(key, highest))
    assert re.search(f"{key} is .* at most {highest:,}", refusal("demo", with_its_type(key, highest + 1)))


@pytest.mark.parametrize(
    "override",
    [
        f"steps={10**19}",
        f"optimizer.warmup_steps={10**400}",
        "optimizer.lr=1e39",
        "optimizer.eps=1e-60",
        "baseline.bandwidth=1e-200",
        "sampling.temperature=1e-40",
        "experiment.bounds=-1e308,1",
        "task.reward_weights.math=1e300",
        "evaluation.every=0x" + "f" * 5000,
    ],
    ids=lambda override: override[:40],
)
def test_any_number_must_fit_a_models_arithmetic(override):
    assert override.partition("=")[0] in refusal("demo", [override])


def test_an_arm_has_the_same_limits():
    with pytest.raises(InputError, match=r"The arm kernel: model\.lora_rank is 100000"):
        arm_recipe(load_recipe("demo", ["arms.kernel.model.lora_rank=100000"]), "kernel", 0)


def test_an_experiment_has_a_bounded_number_of_runs():
    assert len(load_recipe("demo", {"experiment.seeds": [*range(333)]}).arms) == 3
    assert "experiment.seeds is 1,002 runs" in refusal("demo", {"experiment.seeds": [*range(334)]})


@pytest.mark.parametrize(
    "text",
    [
        "[" + "a." * 100 + "a]",
        "[[" + '"a" . ' * 500_000 + "a]]",
        "x = {y = 1, " + "a." * 500_000 + "a = 1}",
        "'" + "a." * 5000 + "' = 1",
        "x = " + "[" * 100 + "]" * 100,
    ],
    ids=lambda text: text[:16],
)
def test_a_file_that_nests_deeply_is_refused(text, tmp_path):
    (tmp_path / "deep.toml").write_text(text)
    assert re.search(r"deep\.toml.* nested more than 64 deep", refusal(tmp_path / "deep.toml"))


def test_so_is_an_override_or_a_dict():
    circle = {}
    circle["task"] = circle
    assert "nested more than" in refusal(circle)
    assert "nested more than" in refusal("demo", ["task" + ".x" * 2000 + "=1"])


def test_a_huge_file_is_refused_unread(tmp_path):
    (tmp_path / "data.bin").touch()
    os.truncate(tmp_path / "data.bin", 1 << 36)
    assert "over 8 MiB" in refusal(tmp_path / "data.bin")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["x" * 20_000], "cannot be opened"),
        (["a\0" * 20_000], "Correct the path"),
        (["demo", ["task.encoding=\udce9"]], "not valid UTF-8"),
        (["demo", ["x" * 20_000]], "is not an override"),
        (["demo", ["backend.type=" + "x" * 20_000 + ".py:f"]], "backend"),
        (["demo", ["backend.type=" + "x" * 20_000 + ":f"]], "backend"),
        (["demo", {"loss.type": "a\0.py:f"}], "Correct the path"),
        (["demo", ["task.rewards=~nobody-at-all/x.py:f"]], "Correct the path"),
        (["demo", {"arms.\ud800.steps": 1}], "arms"),
        (["demo", {"baseline.type": "\udce9"}], "baseline"),
        (["demo", ["baseline.type=mine.py:Own", "baseline.cap=inf"]], "'cap' is stored as JSON"),
    ],
    ids=range(11),
)
def test_odd_text_and_values_get_a_short_message(arguments, words):
    assert words in refusal(*arguments)
