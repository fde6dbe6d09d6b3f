"""The registry of named recipes: each one's class, its method, and the defaults that it overrides."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from simcse_st.errors import SimCSEError
from simcse_st.recipes.base import SAMPLE_DIRECTORY, Recipe, format_flag
from simcse_st.recipes.corpus import AdaptRecipe, StaticRecipe
from simcse_st.recipes.finetuning import ClipRecipe, DistilRecipe, SentenceBertRecipe, SimCSERecipe
from simcse_st.recipes.retrieval import RetrievalRecipe


class RecipeEntry(NamedTuple):
    """One named recipe.

    Attributes:
        recipe_class: Declares and validates the fields.
        method_path: The method as "module:class". It is imported lazily, since `--help` must not import torch.
        defaults: Overrides of the class's defaults.
    """

    recipe_class: type[Recipe]
    method_path: str
    defaults: Mapping[str, Any] = {}


_SIMCSE_METHOD = "simcse_st.methods.simcse:SimCSEMethod"
_SUPERVISED_DEFAULTS = {"supervised": True, "batch_size": 128, "learning_rate": 5e-5, "eval_steps": 50}
_ROBUST_DEFAULTS = {
    "encoder_pooling": "cls",
    "head": "batchnorm",
    "views": "altered",
    "dropout": 0.15,
    "eval_steps": 50,
}
_ORDER_PRESERVING_DEFAULTS = _ROBUST_DEFAULTS | {"views": "altered-in-order"}
_SBERT_DEFAULTS = {"batch_size": 16, "learning_rate": 2e-5, "warmup": 0.1, "max_length": 128, "eval_steps": 500}
_CLIP_DEFAULTS = {
    "base_model": "sentence-transformers/all-MiniLM-L6-v2",
    "path": "plain",  # each tower reads its own column
    "learning_rate": 2e-5,
    "warmup": 0.1,
    "weight_decay": 0.1,
    "max_length": 77,
    "eval_steps": 25,
}
_CORPUS_DEFAULTS = {
    "base_model": "sentence-transformers/all-MiniLM-L6-v2",
    "path": "plain",  # no encoder runs in a step
    "batch_size": 256,
    "learning_rate": 3e-3,
}
# The neighbor search is quadratic in the sample size. The validation set selects the strength, not the step.
_ADAPT_DEFAULTS = _CORPUS_DEFAULTS | {"records": 30_000, "eval_steps": 10_000}
_STATIC_DEFAULTS = _CORPUS_DEFAULTS | {"records": 100_000, "eval_steps": 200}
_RETRIEVAL_DEFAULTS = {
    "base_model": "sentence-transformers/all-MiniLM-L6-v2",
    "learning_rate": 1e-4,
    "warmup": 0.05,
    "dropout": 0.0,
    "max_length": 64,
    "eval_steps": 50,
}
_DEMO_DEFAULTS = {
    "train": SAMPLE_DIRECTORY / "sentences.txt",
    "dev": SAMPLE_DIRECTORY / "dev.tsv",
    "test": SAMPLE_DIRECTORY / "test.tsv",
    "base_model": "distilbert/distilbert-base-uncased",
    "max_steps": 45,
    "eval_steps": 15,
}

RECIPES = {
    "unsup": RecipeEntry(SimCSERecipe, _SIMCSE_METHOD),
    "sup": RecipeEntry(SimCSERecipe, _SIMCSE_METHOD, _SUPERVISED_DEFAULTS),
    "robust": RecipeEntry(SimCSERecipe, _SIMCSE_METHOD, _ROBUST_DEFAULTS),
    "sup-robust": RecipeEntry(
        SimCSERecipe, _SIMCSE_METHOD, _ROBUST_DEFAULTS | _SUPERVISED_DEFAULTS | {"encoder_pooling": "mean"}
    ),
    "prompt": RecipeEntry(
        SimCSERecipe,
        _SIMCSE_METHOD,
        _ORDER_PRESERVING_DEFAULTS | {"pooling": "mask", "head": "mlp", "learning_rate": 1e-5},
    ),
    "distil": RecipeEntry(DistilRecipe, "simcse_st.methods.distil:DistilMethod", _ORDER_PRESERVING_DEFAULTS),
    "adapt": RecipeEntry(AdaptRecipe, "simcse_st.methods.adapt:AdaptMethod", _ADAPT_DEFAULTS),
    "static": RecipeEntry(StaticRecipe, "simcse_st.methods.static:StaticMethod", _STATIC_DEFAULTS),
    "retrieval": RecipeEntry(
        RetrievalRecipe, "simcse_st.methods.retrieval.method:RetrievalMethod", _RETRIEVAL_DEFAULTS
    ),
    "sbert": RecipeEntry(
        SentenceBertRecipe, "simcse_st.methods.sbert:SbertMethod", _SBERT_DEFAULTS | {"encoder_pooling": "mean"}
    ),
    "clip": RecipeEntry(ClipRecipe, "simcse_st.methods.clip:ClipMethod", _CLIP_DEFAULTS),
    "demo": RecipeEntry(SimCSERecipe, _SIMCSE_METHOD, _ROBUST_DEFAULTS | _DEMO_DEFAULTS),
}


def _get_entry(name: str) -> RecipeEntry:
    if name not in RECIPES:
        raise SimCSEError(f"unknown recipe {name!r}: choose from {', '.join(RECIPES)}")
    return RECIPES[name]


def resolve_method_class(name: str) -> Any:
    """Import the `TrainingMethod` class that trains and describes the named recipe."""
    return pkgutil.resolve_name(_get_entry(name).method_path)


def get_recipe_fields(name: str) -> dict[str, FieldInfo]:
    """Return the named recipe's settings, each from the class that declares it, which alone has its description."""
    fields = {}
    for recipe_class in reversed(_get_entry(name).recipe_class.__mro__):
        class_fields = getattr(recipe_class, "__pydantic_fields__", {})
        fields.update({field_name: field for field_name, field in class_fields.items() if field.description})
    return fields


def get_recipe_defaults(name: str) -> dict[str, Any]:
    """Return the default of every field of the named recipe."""
    entry = _get_entry(name)
    defaults = {field.name: field.default for field in dataclasses.fields(entry.recipe_class)}
    defaults.update(entry.defaults, name=name)
    return {key: str(value) if isinstance(value, Path) else value for key, value in defaults.items()}


def make_recipe(name: str = "unsup", /, **settings: Any) -> Recipe:
    """Build and validate a recipe.

    Args:
        name: A key of `RECIPES`.
        **settings: Overrides of its defaults. A single string is accepted for a tuple field.

    Raises:
        SimCSEError: If the recipe or a setting is unknown, or a value is invalid.
    """
    defaults = get_recipe_defaults(name)
    unknown_names = sorted(settings.keys() - (defaults.keys() - {"name"}))
    if unknown_names:
        raise SimCSEError(f"the {name} recipe has no setting {unknown_names[0]!r}")
    for key, value in settings.items():
        if isinstance(defaults[key], tuple) and isinstance(value, str | Path):
            settings[key] = (value,)
    recipe_class = RECIPES[name].recipe_class
    defaults |= recipe_class.select_defaults(settings)
    # Unset any default that would take precedence over an explicit setting.
    if settings.get("epochs"):
        defaults["max_steps"] = None
    if "head" in defaults and str(settings.get("pooling")).startswith("cls_mlp"):
        defaults["head"] = None
    try:
        return recipe_class(**defaults | settings)
    except ValidationError as error:
        first_error = error.errors()[0]
        message = first_error["msg"].removeprefix("Value error, ")
        if first_error["loc"]:
            message = f"{format_flag(str(first_error['loc'][0]))} {first_error['input']!r}: {message}"
        raise SimCSEError(message) from None
