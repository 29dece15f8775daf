"""Lengths that a recipe gives in other units than steps."""

import math
from fractions import Fraction

from solorl.recipes.recipe import Recipe


def _up(share: float, whole: Fraction | int) -> int:
    return math.ceil(Fraction(str(share)) * whole)  # 0.07 * 100 is over 7 in floating point


def epochs_in_steps(recipe: Recipe, problems: int) -> Recipe:
    if recipe.epochs is None:
        return recipe
    steps = _up(recipe.epochs, Fraction(problems * recipe.group_size, recipe.rollouts))
    return recipe.model_copy(update={"steps": steps, "epochs": None})


def in_steps(recipe: Recipe, problems: int) -> Recipe:
    """With `steps` in place of `epochs`, and `optimizer.warmup_steps` in place of a share."""
    recipe = epochs_in_steps(recipe, problems)
    if not (optimizer := recipe.optimizer).warmup_ratio:
        return recipe
    warmup = _up(optimizer.warmup_ratio, optimizer.decay_steps or recipe.steps)
    optimizer = optimizer.model_copy(update={"warmup_steps": warmup, "warmup_ratio": 0.0})
    return recipe.model_copy(update={"optimizer": optimizer})
