"""The provenance fields of a run record: settings, command, hardware and versions. None reveals a local path."""

import dataclasses
import platform
from importlib.metadata import version
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset

from simcse_st.hub.model_ids import parse_model_id
from simcse_st.kernels.cpu_info import get_cpu_name
from simcse_st.models.options import LoadOptions
from simcse_st.models.sources import compute_model_digest
from simcse_st.recipes import NON_TRAINING_FIELDS, Recipe, format_flag, get_recipe_defaults, make_recipe
from simcse_st.runs import Run
from simcse_st.storage.paths import is_local_path, redact_local_path

_ARROW_BATCH_SIZE = 100_000


def get_hub_model_id(source: str) -> str | None:
    """Get the id for a model card's `base_model` metadata.

    Args:
        source: A local directory, or a Hub model id with an optional `@revision`.

    Returns:
        The Hub id without its revision, or None for a local directory.
    """
    return None if is_local_path(source) else parse_model_id(source)[0]


def get_redacted_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe's fields but `name` and `out` as JSON values, with each local path cut to its base name."""
    settings = dataclasses.asdict(recipe)
    for name in recipe.list_source_fields():
        value = settings[name]
        if not value:
            continue
        if isinstance(value, str):
            settings[name] = redact_local_path(value)
        else:
            settings[name] = [redact_local_path(source) for source in value]
    del settings["name"]
    del settings["out"]
    return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}


def compute_model_digests(recipe: Recipe) -> dict[str, str]:
    """Return the content digest for each model field that is set. The digests of several models are space-separated."""
    options = LoadOptions.from_recipe(recipe)
    digests = {}
    for name in recipe.MODEL_FIELDS:
        value = getattr(recipe, name)
        if value:
            sources = [value] if isinstance(value, str) else value
            digests[name] = " ".join(compute_model_digest(source, options) for source in sources)
    return digests


def build_repeat_command(recipe: Recipe) -> list[str]:
    """Return the command-line arguments that reproduce `recipe`, with each local path cut to its base name."""
    defaults = get_recipe_defaults(recipe.name)
    settings = {name: value for name, value in get_redacted_settings(recipe).items() if name not in NON_TRAINING_FIELDS}
    overrides = {}
    for name in settings:
        value = getattr(recipe, name)
        if value is not None and value != defaults[name]:
            overrides[name] = value
    # One setting may reset another to None, which then needs no flag.
    implied_recipe = make_recipe(recipe.name, **overrides)
    command = ["simcse-st", "train", recipe.name]
    for name, value in settings.items():
        if name in overrides or getattr(implied_recipe, name) != getattr(recipe, name):
            command += _format_arguments(name, value)
    return command


def _format_arguments(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [format_flag(name if value else f"no_{name}")]
    items = value if isinstance(value, list) else [value]
    arguments = [str(item) for item in items]
    if any(argument.startswith("-") for argument in arguments):  # The parser would read it as a flag.
        return [f"{format_flag(name)}={argument}" for argument in arguments]
    return [format_flag(name), *arguments]


def describe_hardware(device: torch.device) -> str:
    """Return the name of the accelerator, or the name of the CPU with torch's thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return f"{device.type} on {platform.machine()}"
    thread_count = torch.get_num_threads()
    unit = "threads" if thread_count > 1 else "thread"
    return f"{get_cpu_name()} CPU, {thread_count} {unit}"


def get_library_versions() -> dict[str, str]:
    """Return the installed versions of Python and of the libraries that a run record lists."""
    return {"python": platform.python_version()} | {name: version(name) for name in Run.LIBRARIES}


def count_exact_matches(texts: list[str], table: Dataset) -> int:
    """Count the distinct `texts` that occur verbatim in any string column of `table`."""
    matched_texts: set[str] = set()
    for batch in table.with_format("arrow").iter(_ARROW_BATCH_SIZE):
        for column in batch.columns:
            if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
                is_match = pc.is_in(column, pa.array(texts, column.type))
                matched_texts.update(column.filter(is_match).to_pylist())
    return len(matched_texts)
