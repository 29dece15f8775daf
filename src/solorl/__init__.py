"""Reinforcement learning of language models on verifiable rewards, from one rollout per prompt."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from solorl.algorithms.baselines import Baseline
    from solorl.algorithms.baselines.kernel import kernel_baseline
    from solorl.api import check, compare, evaluate, export, sweep, train
    from solorl.errors import InputError, RunError, SolorlError, Stopped
    from solorl.recipes.recipe import Recipe
    from solorl.records import Problem, Rollout
    from solorl.reporting.report import report
    from solorl.tasks.agents.environment import Environment, Step
    from solorl.tasks.grading import grade
    from solorl.tasks.task import Task

__all__ = [
    "Baseline",
    "Environment",
    "InputError",
    "Problem",
    "Recipe",
    "Rollout",
    "RunError",
    "SolorlError",
    "Step",
    "Stopped",
    "Task",
    "check",
    "compare",
    "evaluate",
    "export",
    "grade",
    "kernel_baseline",
    "report",
    "sweep",
    "train",
]

# Names load on first use, so that the command line starts at once.
_MODULES = {
    "algorithms.baselines": ["Baseline"],
    "algorithms.baselines.kernel": ["kernel_baseline"],
    "api": ["check", "compare", "evaluate", "export", "sweep", "train"],
    "errors": ["InputError", "RunError", "SolorlError", "Stopped"],
    "records": ["Problem", "Rollout"],
    "reporting.report": ["report"],
    "tasks.agents.environment": ["Environment", "Step"],
    "tasks.grading": ["grade"],
    "tasks.task": ["Task"],
    "recipes.recipe": ["Recipe"],
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("solorl")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"solorl.{module}"), name)
    raise AttributeError(f"module 'solorl' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
