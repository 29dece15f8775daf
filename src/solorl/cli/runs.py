"""The commands that run a model: train, compare, sweep, check and eval."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import solorl
from solorl.cli import completion, output
from solorl.errors import InputError
from solorl.terminal import printable

_RECIPE_HELP = "A TOML file, or the name of a built-in recipe."
RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help=_RECIPE_HELP, autocompletion=completion.recipes)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Overrides of a recipe's dotted keys.", autocompletion=completion.keys),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder, or one to resume.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show warnings and the result, and no progress.")]


def _show(result: Any, data: Any, as_json: bool) -> None:
    print(json.dumps(data) if as_json else printable(str(result)))


def train(
    out: Out,
    recipe: Annotated[
        str | None, typer.Argument(metavar="RECIPE", help=_RECIPE_HELP, autocompletion=completion.recipes)
    ] = None,
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="A hub name or a folder: model.name.")] = None,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Questions and answers: task.train.")] = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Train one run, or resume it.

    Give a RECIPE, or just --model and --data. The same command again resumes an interrupted run.

    Example: solorl train demo --out runs/first optimizer.lr=1e-4

    Example: solorl train --model HuggingFaceTB/SmolLM2-135M-Instruct --data problems.csv --out runs/mine
    """
    changes = list(overrides or [])
    if recipe and "=" in recipe and not Path(recipe).exists():
        changes, recipe = [recipe, *changes], None
    if recipe is None and not (model and data) and not changes:
        raise InputError("Give a RECIPE, such as demo, or both --model and --data.")
    flags = {"model.name": model, "task.train": data}
    changes = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in flags.items() if value] + changes
    with output.diverted():
        result = solorl.train(recipe or {}, out, changes, quiet=quiet)
    _show(result, result.summary, as_json)


def compare(
    recipe: RecipeName, out: Out, overrides: Overrides = None, as_json: Json = False, quiet: Quiet = False
) -> None:
    """Train every arm and seed, and decide between them.

    The arms get equal budgets. The same command again resumes an interrupted experiment.

    Example: solorl compare demo --out runs/demo experiment.seeds=0,1,2
    """
    with output.diverted():
        result = solorl.compare(recipe, out, overrides or [], quiet=quiet)
    _show(result, result.verdict, as_json)


def sweep(
    recipe: RecipeName, out: Out, overrides: Overrides = None, as_json: Json = False, quiet: Quiet = False
) -> None:
    """Find the best of several settings, on validation problems.

    It tries every combination of the values in [sweep], and drops poor trials early. The same command resumes it.

    Example: solorl sweep demo --out runs/rates sweep.optimizer.lr=1e-4,3e-4,1e-3
    """
    with output.diverted():
        result = solorl.sweep(recipe, out, overrides or [], quiet=quiet)
    _show(result, result.summary, as_json)


def check(recipe: RecipeName, overrides: Overrides = None, as_json: Json = False, quiet: Quiet = False) -> None:
    """Find a recipe's faults before spending a run on it.

    It checks the backend and the grader, and pilots three steps of each arm. It leaves no files.

    Example: solorl check demo baseline.bandwidth=0.5
    """
    with output.diverted():
        result = solorl.check(recipe, overrides or [], quiet=quiet)
    _show(result, vars(result), as_json)
    if not result.passed:
        raise typer.Exit(1)


def evaluate(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE|RUN",
            help="A recipe; or a run, its best/ or a checkpoint, with the run's own.",
            autocompletion=completion.recipes,
        ),
    ],
    out: Out,
    overrides: Overrides = None,
    weights: Annotated[
        str | None, typer.Option(metavar="DIR", help="A run, a checkpoint, an adapter, a model or a tinker:// path.")
    ] = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Evaluate a model or an adapter on held-out problems.

    Example: solorl eval runs/first --out runs/first-hard task.eval=hard.jsonl

    Example: solorl eval demo --weights runs/first/final --out runs/first-eval
    """
    with output.diverted():
        result = solorl.evaluate(recipe, out, overrides or [], weights=weights, quiet=quiet)
    _show(result, result.summary, as_json)
