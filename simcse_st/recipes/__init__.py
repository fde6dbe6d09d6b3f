"""Recipes: frozen, validated records, and their registry. Nothing here imports torch."""

from simcse_st.recipes.base import (
    NON_TRAINING_FIELDS,
    SAMPLE_DIRECTORY,
    SNLI,
    SNLI_SAMPLE_SIZE,
    STSB,
    HelpGroup,
    Recipe,
    format_flag,
)
from simcse_st.recipes.registry import (
    RECIPES,
    RecipeEntry,
    get_recipe_defaults,
    get_recipe_fields,
    make_recipe,
    resolve_method_class,
)
