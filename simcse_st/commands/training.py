"""Commands that train."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from simcse_st.commands.arguments import Location, Positional
from simcse_st.errors import SimCSEError
from simcse_st.hub.scope import enter_hub_scope
from simcse_st.recipes import Recipe, make_recipe

if TYPE_CHECKING:
    from simcse_st.pipeline.runner import TrainingResult
    from simcse_st.pipeline.sweeps import SweepCell

    type RecipeName = str | Recipe
    type ParameterGrid = Mapping[str, Sequence[Any]] | Sequence[str]
else:
    RecipeName = str
    ParameterGrid = Sequence[str]


@enter_hub_scope()
def train(recipe: Positional[RecipeName] = "unsup", /, **settings: Any) -> "TrainingResult":
    """Train a recipe, export its best checkpoint and score it.

    Args:
        recipe: The recipe's name. Each of its fields is a further argument.
        **settings: The recipe's fields.

    Returns:
        The run directory and its record.
    """
    if isinstance(recipe, str):
        validated_recipe = make_recipe(recipe, **settings)
    else:
        validated_recipe = dataclasses.replace(recipe, **settings)
    from simcse_st.pipeline.runner import run_recipe

    return run_recipe(validated_recipe)


@enter_hub_scope()
def sweep(
    recipe: Positional[str] = "unsup",
    /,
    *,
    vary: ParameterGrid | None = None,
    seeds: Sequence[int] = (1, 2, 3),
    out: Location,
    **settings: Any,
) -> "list[SweepCell]":
    """Train a grid of settings and seeds, and rank it by validation score. Repeat the command to continue it.

    Args:
        recipe: The recipe's name. Each of its fields is a further argument, which applies to every run.
        vary: Fields and their values, each as FIELD=A,B. A program may give a dictionary of lists.
        seeds: Every combination is trained with each of these.
        out: The directory for the runs, the table and the plot.
        **settings: The recipe's fields that all runs share.

    Returns:
        One cell for each combination, ordered by validation score.
    """
    grid = dict(vary) if isinstance(vary, Mapping) else _parse_grid(vary or ())
    from simcse_st.pipeline.sweeps import run_sweep

    return run_sweep(recipe, grid, seeds, out, settings)


def _parse_grid(specifications: Sequence[str]) -> dict[str, Any]:
    """Parse FIELD=A,B specifications into lists of values by field name."""
    grid: dict[str, list[str | None]] = {}
    for specification in specifications:
        name, _, values = specification.partition("=")
        if not values:
            raise SimCSEError(f"--vary {specification} has no values: use the format FIELD=A,B")
        grid.setdefault(name, []).extend(None if value == "None" else value for value in values.split(","))
    return grid
