"""reasoning-gym's generators as tasks of one turn. Its scorers may `eval` a reply, so they run in the sandbox."""

import json
import os
import re
import secrets
import subprocess
import sys
from functools import lru_cache
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from solorl.errors import InputError, missing_extra
from solorl.records import Problem
from solorl.tasks.generators import EVAL_SIZE
from solorl.tasks.grading.box_lists import boxed_answer
from solorl.tasks.grading.thoughts import split_thought
from solorl.tasks.rewards import sandbox
from solorl.tasks.settings import TaskSettings
from solorl.tasks.task import Task

_TRAIN_SIZE = 2000
_LIMITS = sandbox.Limits(seconds=20, memory_gb=2.0)
_ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)

# A process of its own fixes the order of sets, and takes the seeding of global generators that some tasks do.
_GENERATE = """
import base64, difflib, json, pickle, random, sys
import numpy, reasoning_gym
from reasoning_gym.dataset import ProceduralDataset
from reasoning_gym.factory import DATASETS
name, size, options = json.load(sys.stdin)
if name not in DATASETS:
    sys.exit("there is no such task. The nearest are " + ", ".join(difflib.get_close_matches(name, DATASETS, 3, 0)))
random.seed(0), numpy.random.seed(0)
data = reasoning_gym.create_dataset(name, **{"seed": 0, **options, "size": size})
plain, kind, rows = type(data).score_answer is ProceduralDataset.score_answer, type(data), {}
for entry in map(data.__getitem__, range(size)):
    packed = None if plain else base64.b64encode(pickle.dumps((kind, data.config, entry))).decode()
    rows.setdefault(entry["question"], [entry["question"], entry["answer"], packed])
print("\\n" + json.dumps([*rows.values()], default=str))
"""
# The packages are registered without running them, since they would import all hundred tasks.
_SCORE = """
import base64, importlib.machinery, json, os, pickle, sys, types
root, packed, answer, mark = json.load(sys.stdin)
for name in ["", *(name for name in os.listdir(root) if os.path.isfile(f"{root}/{name}/__init__.py"))]:
    if name not in ("coaching", "data"):
        package = sys.modules[f"reasoning_gym.{name}".rstrip(".")] = types.ModuleType("package")
        package.__path__ = [os.path.join(root, name)]
kind, config, entry = pickle.loads(base64.b64decode(packed))
data = kind(config=config)
print("ready", flush=True)
print(mark if data.score_answer(answer, entry) == 1 else "")
"""


class ReasoningGym(Task):
    """Only a full score is right: a wrong answer earns a part for being long or close."""

    def __init__(self, settings: TaskSettings) -> None:
        assert settings.name
        if not (package := find_spec("reasoning_gym")):
            raise missing_extra(f"task.name = {settings.name!r:.100}", "reasoning-gym")
        held_out = settings.eval_size or EVAL_SIZE
        size = held_out + (settings.train_size or _TRAIN_SIZE) + (settings.validation_size or 0)
        rows = _generate(
            settings.name, json.dumps([settings.name.partition(":")[2], size, settings.environment_options])
        )
        self._problems = [Problem(str(n), question, answer) for n, (question, answer, _) in enumerate(rows)]
        self._entries = [packed for _, _, packed in rows]
        self._held_out, self._root = min(held_out, len(rows) // 2), os.path.dirname(package.origin or "")  # noqa: PTH120
        self.identity = f"{settings.name} {metadata.version('reasoning-gym')}"
        if any(self._entries):
            self.identity += f", {sandbox.identity(_LIMITS)}"
            self._scored(self._problems[0], "?")

    def problems(self) -> list[Problem]:
        return self._problems[self._held_out :]

    def eval_problems(self) -> list[Problem]:
        return self._problems[: self._held_out]

    def grade(self, problem: Problem, completion: str) -> float:
        said = split_thought(completion).said
        answer = [boxed_answer(said) or said, *_ANSWER.findall(said)][-1].strip()
        if answer == (problem.reference or "").strip():
            return float(bool(answer))
        return float(bool(answer and self._entries[int(problem.id)]) and self._scored(problem, answer))

    def _scored(self, problem: Problem, answer: str) -> bool:
        mark = secrets.token_hex()
        ran = sandbox.run(_SCORE, _LIMITS, stdin=json.dumps([self._root, self._entries[int(problem.id)], answer, mark]))
        if "ready\n" not in ran.output:
            raise sandbox.SandboxError(
                f"The scorer of {self.identity} {ran.failure} as it began: {ran.errors[-300:]} Choose another task."
            )
        return ran.output.endswith(f"{mark}\n")


@lru_cache(maxsize=4)
def _generate(name: str, job: str) -> list[Any]:
    environment = os.environ | {"PYTHONHASHSEED": "0"}
    done = subprocess.run(
        [sys.executable, "-P", "-c", _GENERATE], input=job, capture_output=True, text=True, env=environment
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"task.name = {name!r:.100}: {reason:.500}. Check the name, and task.environment_options.")
    return json.loads(done.stdout.splitlines()[-1])
