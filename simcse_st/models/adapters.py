"""PEFT adapters, such as LoRA. They are merged at load, so that all later code sees an ordinary model."""

import copy
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from sentence_transformers.base.modules import Transformer
from torch import nn

from simcse_st.errors import SimCSEError, escape_control_characters
from simcse_st.models.digests import hash_parameters
from simcse_st.models.integrity import list_modules
from simcse_st.models.options import LoadOptions
from simcse_st.models.sources import resolve_model_directory
from simcse_st.storage import read_json, write_json

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_ADAPTER_PICKLE = "adapter_model.bin"
_MODEL_PATTERNS = ("config.json", "*.safetensors", "*.bin", "*.index.json", "*.py")
_PROCESSOR_CONFIGS = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_SENTENCE_CONFIGS = ("modules.json", "sentence_*_config.json", "config_sentence_transformers.json")


@contextmanager
def resolve_adapter_bases(directory: Path, options: LoadOptions) -> Iterator[Path]:
    """Provide a model directory in which each adapter's directory also contains its base model's files.

    transformers would otherwise fetch the base itself, whatever the format of its weights.

    Args:
        directory: A model directory, which is not modified.
        options: The permissions, which apply to the adapter and to its base.

    Yields:
        `directory` if it has no adapter, and otherwise a temporary directory of links.
    """
    module_directories = {directory, *(path for path, _ in list_modules(directory))}
    adapter_directories = sorted(path for path in module_directories if (path / ADAPTER_CONFIG).is_file())
    if not adapter_directories:
        yield directory
        return
    if find_spec("peft") is None:
        raise SimCSEError(f"{directory} is a PEFT adapter, which requires the peft package: run `pip install peft`")
    with tempfile.TemporaryDirectory() as temporary_directory:
        staging_directory = Path(temporary_directory, "model")
        shutil.copytree(directory, staging_directory, copy_function=_link_file, ignore=shutil.ignore_patterns(".*"))
        for adapter_directory in adapter_directories:
            base_directory = _resolve_base_directory(adapter_directory, options)
            staged_directory = staging_directory / adapter_directory.relative_to(directory)
            _add_base_files(staged_directory, base_directory)
            _rewrite_adapter_weights(staged_directory)
        yield staging_directory


def _link_file(source: str | Path, target: str | Path) -> None:
    if os.name == "nt":  # symbolic links need a privilege there
        shutil.copyfile(source, target)
    else:
        Path(target).symlink_to(Path(source).resolve())


def _resolve_base_directory(adapter_directory: Path, options: LoadOptions) -> Path:
    is_pickled = not (adapter_directory / _ADAPTER_WEIGHTS).is_file()  # a download omits a pickle unless it is allowed
    if is_pickled and not options.may_unpickle:
        raise SimCSEError(
            f"{adapter_directory} has no {_ADAPTER_WEIGHTS}: to load trusted pickled weights, pass --allow-pickle"
        )
    config_path = adapter_directory / ADAPTER_CONFIG
    config = read_json(config_path)
    contains_base = (adapter_directory / "config.json").is_file() and bool(_list_base_weights(adapter_directory))
    base_source = str(adapter_directory) if contains_base else config.get("base_model_name_or_path")
    if not base_source or not isinstance(base_source, str):
        raise SimCSEError(f"{config_path} specifies no base model: set its base_model_name_or_path")
    prefix = escape_control_characters(f"{adapter_directory} is an adapter with base_model_name_or_path={base_source}")
    try:
        base_directory = resolve_model_directory(base_source, options.copy_permissions(config.get("revision")))
    except SimCSEError as error:
        raise SimCSEError(f"{prefix}: {escape_control_characters(str(error))}") from error
    if not contains_base and (base_directory / ADAPTER_CONFIG).is_file():
        raise SimCSEError(
            f"{prefix}, which is also an adapter (nesting is unsupported): merge the base adapter with `simcse-st "
            "export`"
        )
    has_safetensors = any(path.suffix == ".safetensors" for path in _list_base_weights(base_directory))
    if not options.may_unpickle and not has_safetensors:
        raise SimCSEError(f"{prefix}, which has no safetensors weights: if you trust its pickle, pass --allow-pickle")
    return base_directory


def _list_base_weights(directory: Path) -> list[Path]:
    return [*directory.glob("model*.safetensors"), *directory.glob("pytorch_model*.bin")]


def _add_base_files(staged_directory: Path, base_directory: Path) -> None:
    """Link the base model's files into the adapter's directory. Existing files and an existing tokenizer are kept."""
    has_processor = any((staged_directory / name).is_file() for name in _PROCESSOR_CONFIGS)
    for path in base_directory.iterdir():
        is_required = any(map(path.match, _MODEL_PATTERNS)) or not has_processor
        is_sentence_config = any(map(path.match, _SENTENCE_CONFIGS))
        target_path = staged_directory / path.name
        if path.is_file() and is_required and not is_sentence_config and not target_path.exists():
            _link_file(path, target_path)
    config_path = staged_directory / ADAPTER_CONFIG
    config = read_json(config_path) | {"base_model_name_or_path": str(base_directory.resolve()), "revision": None}
    config_path.unlink()  # it is a link to the user's file
    write_json(config_path, config)


def _rewrite_adapter_weights(staged_directory: Path) -> None:
    """Save the adapter as safetensors, the only local format that transformers reads, with its names for DoRA."""
    path = staged_directory / _ADAPTER_WEIGHTS
    pickle_path = staged_directory / _ADAPTER_PICKLE
    tensors = load_file(path) if path.is_file() else torch.load(pickle_path, map_location="cpu", weights_only=True)
    renamed_tensors = {}
    for name, tensor in tensors.items():
        # transformers skips DoRA's magnitude vectors under peft's name.
        new_name = f"{name}.weight" if name.endswith(".lora_magnitude_vector") else name
        renamed_tensors[new_name] = tensor.contiguous().clone()
    path.unlink(missing_ok=True)  # it is a link to the user's file
    save_file(renamed_tensors, path, metadata={"format": "pt"})


def merge_adapters(model: nn.Module) -> None:
    """Add each adapter into its base weights in place, and make those weights trainable.

    Args:
        model: Any module. Each `Transformer` module in it that has an adapter is merged.
    """
    for encoder in _find_adapted_encoders(model):
        # Indexes that were built before adapters were merged identify the model by these digests.
        encoder.unmerged_digests = hash_parameters(encoder)
        _merge_layers(encoder.model)
        encoder.model._hf_peft_config_loaded = False  # otherwise save_pretrained would write only an adapter
        del encoder.model.peft_config
        encoder.model._weight_conversions = None  # the adapter's renamings, which save_pretrained would reverse
        encoder.model.requires_grad_(True)


def copy_with_merged_adapters[AnyModule: nn.Module](model: AnyModule) -> AnyModule:
    """Merge adapters without modifying the caller's model.

    Args:
        model: Any module.

    Returns:
        `model` itself if it has no adapter, and otherwise a merged copy.
    """
    if _find_adapted_encoders(model):
        model = copy.deepcopy(model)
        merge_adapters(model)
    return model


def _find_adapted_encoders(model: nn.Module) -> list[Any]:
    encoders = (module for module in model.modules() if isinstance(module, Transformer))
    return [encoder for encoder in encoders if getattr(encoder.model, "_hf_peft_config_loaded", False)]


def _merge_layers(parent: Any) -> None:
    """Merge adapter layers recursively. transformers injects them without a `PeftModel` and its `merge_and_unload`."""
    for name, child in parent.named_children():
        while hasattr(child, "unload_and_optionally_merge_module") or hasattr(child, "base_layer"):
            if hasattr(child, "unload_and_optionally_merge_module"):
                child = child.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
            else:
                child.merge(safe_merge=True)
                child = child.base_layer
        setattr(parent, name, child)
        _merge_layers(child)
