"""`solorl data`: shows how problems are read."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from solorl.cli.output import diverted
from solorl.errors import InputError
from solorl.recipes import built_in_recipes
from solorl.tasks.adaptations import ADAPTATIONS
from solorl.terminal import one_line, printable

if TYPE_CHECKING:
    from solorl.records import Message, Problem
    from solorl.tasks.files import FileOptions
    from solorl.tasks.prepared import PreparedTask
    from solorl.tasks.splits import Split

SHOWN_FILES = 10
SHOWN_CHARACTERS = 300


def data(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="RECIPE|FILE",
            help="A recipe, or files, folders, globs or hf://owner/name; then any KEY=VALUE, such as task.sheet=Quiz.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print every problem as a line of JSON.")] = False,
    show: Annotated[int, typer.Option(min=0, help="How many problems to show.")] = 3,
    prompt_column: Annotated[str | None, typer.Option(help="The column of questions or chat messages.")] = None,
    answer_column: Annotated[str | None, typer.Option(help="The column of answers or solutions.")] = None,
    id_column: Annotated[str | None, typer.Option(help="The column that names each problem.")] = None,
    skip_invalid: Annotated[bool, typer.Option("--skip-invalid", help="Skip and count bad rows.")] = False,
    no_answers: Annotated[bool, typer.Option("--no-answers", help="Accept rows without an answer.")] = False,
) -> None:
    """Show how problems are read, and what the model will see.

    It shows the columns chosen, the counts, the first problems and anything doubtful. With a recipe, prompts are whole
    and in the model's chat template, and each answer is graded against itself.

    Example: solorl data demo

    Example: solorl data train.csv task.answer_column=result
    """
    flags = {"prompt_column": prompt_column, "answer_column": answer_column, "id_column": id_column}
    settings = {key: value for key, value in (flags | {"skip_invalid": skip_invalid}).items() if value}
    view = _of_recipe(files, settings) if _is_recipe(files[0]) else _of_files(files, settings, not no_answers, as_json)
    if not as_json:
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(_described(view, show)).encode(encoding, "backslashreplace").decode(encoding))
        return
    for note in view.notes:
        print(f"Note: {printable(note)}", file=sys.stderr)
    for problem in view.problems:
        row = {"prompt": view.messages(problem), "reference": problem.reference}
        print(json.dumps(row | {"text": view.task.shown(problem)} if view.task else row))


class _View(NamedTuple):
    problems: "Split"
    messages: "Callable[[Problem], list[Message]]"
    notes: list[str]
    task: "PreparedTask | None" = None


def _is_recipe(name: str) -> bool:
    return name.lower().endswith(".toml") or (name in built_in_recipes() and not Path(name).exists())


def _of_recipe(arguments: list[str], settings: dict[str, Any]) -> _View:
    from solorl.recipes.loading import load_recipe
    from solorl.training.setup import prepare_task

    with diverted():
        flags = {f"task.{key}": value for key, value in settings.items()}
        task = prepare_task(load_recipe(arguments[0], flags, arguments[1:]))
    return _View(task.train, task.messages, task.notes, task)


def _of_files(arguments: list[str], settings: dict[str, Any], need_reference: bool, as_json: bool) -> _View:
    from solorl.tasks.files import load_problems
    from solorl.tasks.files.companions import with_system
    from solorl.tasks.inspection import unpayable_notes, unseen_notes
    from solorl.tasks.rewards import RewardOptions, Rewards
    from solorl.tasks.splits import Split

    problems = load_problems(
        *_parse(arguments, settings), need_reference=need_reference, columns=() if as_json else None
    )
    split, has_system = Split(problems), "system_column" in problems.adaptations
    notes = problems.notes + unseen_notes([split], (), ())
    if need_reference:
        notes += unpayable_notes([split], Rewards(RewardOptions()))
    return _View(split, lambda each: with_system(each.messages, each.columns) if has_system else each.messages, notes)


def _parse(arguments: list[str], settings: dict[str, Any]) -> tuple[list[str], "FileOptions"]:
    from pydantic import ValidationError

    from solorl.tasks.files import FileOptions

    sources = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        key = name.strip().removeprefix("task.")
        if not equals or not (name.startswith("task.") or key in FileOptions.model_fields):
            sources.append(argument)
        elif key in FileOptions.model_fields:
            # As in a recipe, a value may stand in quotes.
            settings[key] = value[1:-1] if len(value) > 2 and value[0] == value[-1] in "\"'" else value
        else:
            keys = ", ".join(f"task.{known}" for known in FileOptions.model_fields)
            raise InputError(f"{name!r} is not a key for reading files. Those are {keys}.")
    if not sources:
        raise InputError("No file is named. For example: solorl data train.jsonl")
    try:
        return sources, FileOptions(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"task.{first['loc'][0]}: {first['msg'].removeprefix('Value error, ')}.") from None


def _described(view: _View, show: int) -> Iterator[str]:
    from solorl.tasks.files.reading import listed
    from solorl.tasks.inspection import framed

    problems, task = view.problems, view.task
    layouts = [f"{origin}: {layout}" for origin, layout in problems.source.layouts.items()]
    yield from layouts[:SHOWN_FILES]
    if len(layouts) > SHOWN_FILES:
        yield f"and {len(layouts) - SHOWN_FILES:,} more files"
    held_out = f" to train on and {len(task.eval):,} to evaluate on" if task else ""
    held_out += f", beside {len(task.validation):,} for validation" if task and task.validation else ""
    yield f"Problems: {len(problems):,}{held_out}. Rows skipped: {(task or problems.source).skipped:,}."
    if problems[0].columns:
        yield f"Columns for reward functions: {listed(problems[0].columns, 30)}"
    yield from (f"Here {ADAPTATIONS[name]}." for name in (task.adaptations if task else ()))
    for index, problem in enumerate(problems[:show]):
        yield from ("", problems.where(index))
        if task:
            yield printable(framed(task.shown(problem)))
        else:
            yield from (f"  {message['role']:<10} {_excerpt(message['content'])}" for message in view.messages(problem))
        yield f"  {'reference':<10} {'(none)' if problem.reference is None else _excerpt(problem.reference)}"
    if view.notes:
        yield from ("", *(f"Note: {printable(note)}" for note in view.notes))


def _excerpt(text: str) -> str:
    return one_line(text[:SHOWN_CHARACTERS]) + ("..." if len(text) > SHOWN_CHARACTERS else "")
