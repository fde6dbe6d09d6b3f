"""A run's identity: every input that determines its weights, and so must be unchanged on resume."""

from pathlib import Path
from typing import Any

from simcse_st.errors import SimCSEError
from simcse_st.recipes import NON_TRAINING_FIELDS, format_flag
from simcse_st.runs import DataInfo, Run


def build_identity(
    recipe_name: str,
    settings: dict[str, Any],
    data_infos: dict[str, DataInfo | None],
    source_digests: dict[str, str],
    process_count: int,
) -> dict[str, Any]:
    """Build the identity of a run. Data is identified by its contents, so a file may be moved or renamed.

    Args:
        recipe_name: The name of the recipe.
        settings: The resolved settings, with local paths redacted.
        data_infos: The description of the "train", "dev" and "test" data.
        source_digests: The content digest of each model and further data source, by recipe field.
        process_count: The number of training processes.

    Returns:
        A JSON-serializable mapping, as stored in identity.json.
    """
    ignored_fields = {
        *NON_TRAINING_FIELDS,
        *data_infos,
        *(source_digests.keys() - {"base_model"}),
        "encoding",
        "encoder_pooling",  # The resolved `pooling` setting already reflects it.
    }
    identity: dict[str, Any] = {"recipe": recipe_name, "processes": process_count}
    identity |= {f"{split_name}_sha256": info.sha256 if info else None for split_name, info in data_infos.items()}
    identity |= {name: value for name, value in settings.items() if name not in ignored_fields}
    identity |= {f"{name}_contents": digest for name, digest in source_digests.items()}
    return identity


def build_recorded_identity(run: Run) -> dict[str, Any]:
    """Build the identity of a finished run from its record."""
    data_infos = {
        "train": run.train_data,
        "dev": run.dev.data if run.dev else None,
        "test": run.test.data if run.test else None,
    }
    return build_identity(run.recipe, run.settings, data_infos, run.sources, run.processes)


def require_same_identity(
    saved_identity: dict[str, Any], current_identity: dict[str, Any], run_directory: Path
) -> None:
    """Check that the run in `run_directory` can be resumed with the current inputs.

    Raises:
        SimCSEError: If an entry of `current_identity` differs from `saved_identity`. The message names the first.
    """
    for name, value in current_identity.items():
        saved_value = saved_identity.get(name)
        # Format version 1 identified a model by its name and stored no digest.
        is_digest_missing = name.endswith("_contents") and name not in saved_identity
        is_new_empty_setting = value == [] and name not in saved_identity  # which an earlier release lacked
        if saved_value == value or is_digest_missing or is_new_empty_setting:
            continue
        if name.endswith(("_sha256", "_contents")):
            change = f"the content of {format_flag(name.rpartition('_')[0])} has changed"
        elif name in ("recipe", "processes", "format_version"):
            change = f"{name} was {saved_value} and is now {value}"
        else:
            change = f"{format_flag(name)} was {saved_value} and is now {value}"
        raise SimCSEError(f"cannot resume {run_directory}: {change}; revert that, or pass --overwrite to restart")
