"""The `recipe` command."""

from typing import Annotated

import typer

from solorl.cli import completion
from solorl.errors import InputError
from solorl.recipes import built_in_recipes


def recipe(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="The recipe to print.", autocompletion=completion.built_in)
    ] = None,
) -> None:
    """List the built-in recipes, or print one to edit.

    Example: solorl recipe demo > mine.toml
    """
    recipes = built_in_recipes()
    if name is None:
        for each, text in recipes.items():
            print(f"{each:<14}{text.splitlines()[0].removeprefix('# ')}")
    elif name in recipes:
        print(recipes[name], end="")
    else:
        raise InputError(f"There is no built-in recipe '{name}'. Choose one of: {', '.join(recipes)}.")
