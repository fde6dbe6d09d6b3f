"""The Python files that a saved model imports under `trust_remote_code`. They are parsed, and never run."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_imports

from simcse_st.publishing.model_files import is_model_file


def list_code_files(model_directory: Path) -> set[str]:
    """List the files that the model's configs name, and those that they import, recursively.

    Args:
        model_directory: A saved model.

    Returns:
        Paths relative to `model_directory`. A script that the model does not import is not among them.
    """
    pending_paths = []
    for config_path in model_directory.rglob("*.json"):
        name = config_path.relative_to(model_directory).as_posix()
        if name.endswith(("config.json", "modules.json")) and is_model_file(name):
            for class_reference in _read_class_references(config_path):
                pending_paths.append(config_path.parent / _get_code_file_name(class_reference))
    candidate_paths = set(filter(Path.is_file, model_directory.rglob("*.py")))
    code_paths: set[Path] = set()
    while pending_paths:
        path = pending_paths.pop()
        if path in candidate_paths and path not in code_paths:
            code_paths.add(path)
            pending_paths += [path.parent / f"{module_name}.py" for module_name in get_relative_imports(path)]
    return {path.relative_to(model_directory).as_posix() for path in code_paths}


def copy_module_code_to_root(model_directory: Path) -> None:
    """Copy custom modules' code to where sentence-transformers imports it from.

    It saves that code in the module's subdirectory, but resolves the class in `modules.json` against the root.

    Args:
        model_directory: A model that has just been saved.
    """
    for entry in json.loads((model_directory / "modules.json").read_bytes()):
        module_directory = model_directory / entry["path"]
        if entry["path"] and (module_directory / _get_code_file_name(entry["type"])).is_file():
            for path in module_directory.glob("*.py"):
                shutil.copyfile(path, model_directory / path.name)


def _get_code_file_name(class_reference: str) -> str:
    """Convert `module.Class` to `module.py`."""
    return f"{class_reference.rpartition('.')[0]}.py"


def _read_class_references(config_path: Path) -> list[str]:
    """Read `module.Class` strings from `modules.json`, a router's `types`, or a transformers `auto_map`."""
    try:
        config = json.loads(config_path.read_bytes())
        if config_path.name == "modules.json":
            return _flatten_strings([entry["type"] for entry in config])
        return _flatten_strings([config.get("auto_map"), config.get("types")])
    except (ValueError, LookupError, TypeError, AttributeError):  # a corrupt config is reported when the model loads
        return []


def _flatten_strings(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _flatten_strings(list(value.values()))
    if isinstance(value, list):
        return [string for item in value for string in _flatten_strings(item)]
    return [value] if isinstance(value, str) else []
