"""`solorl data`: shows how problems are read."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from solorl.errors import InputError
from solorl.terminal import one_line

if TYPE_CHECKING:
    from solorl.tasks.files import FileOptions, ProblemSet

SHOWN_FILES = 10
SHOWN_CHARACTERS = 300


def data(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE",
            help="Files, folders, globs or hf://owner/name, then any task.KEY=VALUE that says how to read them.",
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
    """Show how a file of problems is read.

    It shows the columns chosen, the counts, the first problems and anything doubtful.

    Example: solorl data train.csv task.answer_column=result
    """
    from solorl.tasks.files import load_problems

    flags = {"prompt_column": prompt_column, "answer_column": answer_column, "id_column": id_column}
    sources, options = _parse(files, flags | {"skip_invalid": skip_invalid})
    problems = load_problems(sources, options, need_reference=not no_answers, columns=() if as_json else None)
    if not as_json:
        _describe(problems, show)
        return
    for note in problems.notes:
        print(f"Note: {note}", file=sys.stderr)
    for problem in problems:
        print(json.dumps({"prompt": problem.messages, "reference": problem.reference}))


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


def _describe(problems: "ProblemSet", show: int) -> None:
    from solorl.tasks.files.reading import listed

    def excerpt(text: str) -> str:
        return one_line(text[:SHOWN_CHARACTERS]) + ("..." if len(text) > SHOWN_CHARACTERS else "")

    layouts = [f"{origin}: {layout}" for origin, layout in problems.layouts.items()]
    lines = layouts[:SHOWN_FILES]
    if len(layouts) > SHOWN_FILES:
        lines.append(f"and {len(layouts) - SHOWN_FILES:,} more files")
    lines.append(f"Problems: {len(problems):,}. Rows skipped: {problems.skipped:,}.")
    if problems[0].columns:
        lines.append(f"Columns for reward functions: {listed(problems[0].columns, 30)}")
    for index, problem in enumerate(problems[:show]):
        lines += ["", problems.where(index)]
        lines += [f"  {message['role']:<10} {excerpt(message['content'])}" for message in problem.messages]
        lines.append(f"  {'reference':<10} {'(none)' if problem.reference is None else excerpt(problem.reference)}")
    if problems.notes:
        lines += ["", *(f"Note: {note}" for note in problems.notes)]
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))
