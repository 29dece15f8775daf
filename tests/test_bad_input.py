"""Users' mistakes: exit status 2, a message that names the cause, no traceback, and nothing left behind."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from solorl.cli.main import app
from tests import runs, tiny

RECIPE = """\
steps = 1
rollouts = 8
[model]
name = "model"
[task]
train = "data.jsonl"
[sampling]
max_tokens = 4
[arms.groups]
group_size = 4
baseline.type = "group"
[arms.kernel]
"""
CODE = """\
import solorl
number = 3
class Empty(solorl.Task): ...
class Needy(solorl.Task):
    def __init__(self, size): ...
class Raising(solorl.Task):
    def problems(self): yield 1 / 0
class Rows(solorl.Task):
    def problems(self): return [{"question": "1+1?"}]
class Mute(solorl.Task):
    def prompt(self, problem): return None
"""
FILES = {
    "recipe.toml": RECIPE,
    "mine.py": CODE,
    "broken.py": "def reward(:",
    "yaml.toml": "model:\n  name: model\n",
    "unquoted.toml": RECIPE.replace('"data.jsonl"', "data.jsonl"),
    "curly.toml": RECIPE.replace('"model"', "\u201cmodel\u201d"),
    "pasted.toml": RECIPE.replace("= ", "=\xa0"),
    "twice.toml": RECIPE + "[model]\n",
    "windows.toml": RECIPE.replace("data.jsonl", r"C:\Users\me\data.jsonl"),
    "boxed.toml": RECIPE.replace("[task]", '[task]\ninstruction = "Answer in \\boxed{}."'),
    "late.toml": RECIPE.replace("[task]", "seed = 1\n[task]"),
    "one-arm.toml": RECIPE.removesuffix("[arms.kernel]\n"),
    "empty.toml": "",
    "empty.jsonl": "",
    "columns.csv": "left,right\n1,2\n",
}

RECIPES = {
    "nothing.toml": "nothing.toml is neither a file nor a built-in recipe",
    "dmeo": "Did you mean 'demo'?",
    "model": "model is neither a file",
    "~nobody-at-all/recipe.toml": "neither a file",
    "x" * 300: "cannot be opened",
    "data.jsonl": "data.jsonl is not TOML",
    "model/model.safetensors": "Save the recipe as UTF-8",
    "yaml.toml": "Write key = value",
    "unquoted.toml": "line 6",
    "curly.toml": "curly quotes",
    "pasted.toml": "no-break spaces",
    "twice.toml": "each [table] once",
    "windows.toml": "'single quotes'",
    "boxed.toml": 'task.instruction: the backslash of "\\boxed"',
    "late.toml": "above the first [table]",
    "empty.toml": "Set model.name",
}
OVERRIDES = {
    "steps 3": "'steps' is not an override",
    "=3": "not an override",
    "optimizer.lrr=1": "Did you mean 'optimizer.lr'?",
    "optimizer.lr.value=1": "optimizer.lr is",
    "optimizer.lr=0,001": "optimizer.lr is '0,001'",
    "optimizer.lr=nan": "optimizer.lr",
    "optimizer.lr=-1": "optimizer.lr",
    "optimizer.betas=0.9": "optimizer.betas",
    "optimizer.type=Adam": "adamw",
    "steps=0": "steps is 0",
    "steps=2.5": "steps is 2.5",
    "steps=true": "steps: give a number",
    "steps=": "steps is ''",
    f"seed={2**64}": "seed is",
    "baseline.type=group": "group_size = 1",
    "baseline.type=grpo": "Did you mean 'group'?",
    "baseline.type=": "there is no type ''",
    "baseline.bandwidth=0": "baseline.bandwidth",
    "group_size=3": "no multiple of group_size",
    "loss.clip_high=1.2": "does not clip",
    "budget.unit=seconds": "budget.amount",
    "budget.amount=8.5": "whole number",
    "backend.device=gpu": "backend.device",
    "trackers=mlflow": "trackers",
    "model=model": "Set model.name",
    "model.name=./nothing": "there is no folder",
    "model.name=data.jsonl": "data.jsonl",
    "model.name=empty": "empty",
    "model.name=no-tokenizer": "no-tokenizer",
    "model.name=no-weights": "no-weights",
    "model.name=cut-weights": "cut-weights",
    "model.name=small-vocabulary": "Give the tokenizer that the model was trained with",
    "model.tokenizer=./nothing": "model.tokenizer",
    "sampling.max_tokens=2048": "do not fit the model's context of 2,048",
    "sampling.max_tokens=2048 task.skip_invalid=true": "do not fit",
    "task.name=gsm": "gsm8k",
    "task.train=nothing.jsonl": "nothing.jsonl",
    "task.train=*.parquet": "*.parquet",
    "task.train=empty": "empty",
    "task.train=empty.jsonl": "empty.jsonl",
    "task.train=columns.csv": "columns.csv",
    "task.train=": "task.train",
    "task.train=5": "task.train",
    "task.train=none": "there are no problems",
    "task.eval=nothing.jsonl": "nothing.jsonl",
    "task.eval=true": "task.eval",
    "task.eval_size=24": "task.eval_size",
    "task.answer_column=gold": "gold",
    "task.system=\udce9": "task.system",
    "task.rewards=": "task.rewards",
    "task.rewards=maths": "Did you mean 'math'?",
    "task.rewards=mine.py": "file.py:function",
    "task.rewards=nothing.py:reward": "there is no file",
    "task.rewards=mine.py:reward": "defines no 'reward'",
    "task.rewards=mine.py:number": "not a Python function",
    "task.rewards=broken.py:reward": "SyntaxError",
    "task.type=largest": "set task.name",
    "task.type=mine.py:Empty task.train=none": "Override `problems`",
    "task.type=mine.py:Needy": "Needy() raised TypeError",
    "task.type=mine.py:Raising": "Raising.problems raised ZeroDivisionError",
    "task.type=mine.py:Rows": "solorl.Problem",
    "task.type=mine.py:Mute": "Mute.prompt: the prompt is None",
    "baseline.type=mine.py:Empty": "must extend",
    "curriculum.type=mine.py:Empty": "curriculum.type",
    "backend.type=mine.py:Empty": "must extend",
    "loss.type=mine.py:loss": "defines no 'loss'",
    "optimizer.type=mine.py:Lion": "defines no 'Lion'",
    "backend.device=cuda:99": "backend.device",
    "evaluation.by=level": "no column 'level'",
}
EXPERIMENTS = {
    "experiment.control=grpo": "The arms are: groups, kernel",
    "experiment.seeds=1,1": "experiment.seeds",
    "experiment.seeds=-1": "experiment.seeds",
    "experiment.seeds=0-4": "experiment.seeds",
    "experiment.margin=5": "one point is 0.01",
    "experiment.alpha=0.95": "experiment.alpha",
    "experiment.bounds=1,0": "the lower first",
    "experiment.method=seeds": "two or more seeds",
    "experiment.method=tango experiment.seeds=0,1": "Use the method 'seeds'",
    "experiment.metric=area": "Set evaluation.every",
    "experiment.metric=area evaluation.every=1 experiment.method=tango": "betting",
    "experiment.contrasts.a.kernel=1": "sum to 0",
    "experiment.contrasts.a.kernel=1 experiment.contrasts.a.grpo=-1": "'grpo', which is not an arm",
    "arms.kernel.lr=1": "The arm kernel: there is no key 'lr'",
    "arms.kernel.seed=1": "all arms share this key",
    "arms.kernel.steps=2": "cannot spend the 8 rollouts",
    "arms.kernel.rollouts=3": "cannot spend the 8 rollouts",
    "arms.kernel.task.eval_size=3": "cannot be paired",
    "arms.kernel.task.rewards=exact": "cannot be paired",
    "arms.groups.group_size=1": "The arm groups",
    "arms.kernel=1": "arms.kernel",
    "arms.a/b.steps=1": "cannot name an arm's folder",
    "arms.Kernel.steps=1": "letter case",
    "task.train=nothing.jsonl": "nothing.jsonl",
    "model.name=no-weights": "no-weights",
    "backend.device=cuda:99 experiment.preflight=false": "backend.device",
}
COMMANDS = {
    **{f"train {recipe} --out out": cause for recipe, cause in RECIPES.items()},
    **{f"train recipe.toml --out out {override}": cause for override, cause in OVERRIDES.items()},
    **{f"compare recipe.toml --out out {override}": cause for override, cause in EXPERIMENTS.items()},
    "compare one-arm.toml --out out": "two or more [arms.NAME]",
    "check recipe.toml experiment.control=grpo": "which is no arm",
    "check recipe.toml model.name=no-weights": "no-weights",
    "eval recipe.toml --out out --weights nothing": "--weights",
    "eval recipe.toml --out out model.name=no-weights": "no-weights",
    "train recipe.toml": "--out",
    "train recipe.toml --out out --steps 3": "--steps",
    "train recipe.toml --out data.jsonl": "is a file",
    "train recipe.toml --out data.jsonl/out": "is a file",
    "train recipe.toml --out model": "holds other files",
    "recipe nothing": "Choose one of",
}


@pytest.fixture(scope="module")
def project(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, text in FILES.items():
        (folder / name).write_text(text, "utf-8")
    runs.write_problems(folder / "data.jsonl")
    (folder / "empty").mkdir()
    for name, missing in {
        "model": "",
        "no-tokenizer": "token*",
        "no-weights": "*.safetensors",
        "cut-weights": "",
    }.items():
        shutil.copytree(tiny_model, folder / name, ignore=shutil.ignore_patterns(missing))
    weights = folder / "cut-weights/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    tiny.save(folder / "small-vocabulary", vocab_size=100)
    return folder


@pytest.mark.parametrize(
    "command", COMMANDS, ids=lambda command: ascii(command.replace(" recipe.toml --out out", "")[:70])
)
def test_a_mistake_is_named_before_any_work(project, tmp_path, monkeypatch, command):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    before = sorted(Path().rglob("*"))
    done = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert done.exit_code == 2, done.output
    assert COMMANDS[command] in done.stderr.replace(str(Path.cwd()), "")
    assert sorted(Path().rglob("*")) == before


def test_the_program_prints_one_line_and_has_not_loaded_torch(project):
    program = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import solorl.__main__"
    command = [sys.executable, "-c", program, "train", "recipe.toml", "--out", "out", "stpes=1"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "False\n")
    assert done.stderr == "Error: recipe.toml: there is no key 'stpes'. Did you mean 'steps'?\n"
