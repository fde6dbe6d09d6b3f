"""Checks that a checkpoint has every weight and module that it needs. The libraries would use random values."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers.base.modules import Transformer
from torch import nn
from transformers import PreTrainedModel

from simcse_st.errors import SimCSEError, escape_control_characters
from simcse_st.storage import read_json

_MAX_LISTED_WEIGHTS = 4
_POOLER_PATTERN = r"(^|\.)(pooler|head)\."
_PRETRAINING_PATTERN = r"(^|\.)mask_token$"  # only masked image modeling reads it
_BUILTIN_PACKAGES = ("sentence_transformers.", "simcse_st.")


def require_loaded_weights(model: nn.Module, source: str | Path) -> None:
    """Reject a model in which transformers initialized a weight that its output depends on.

    Args:
        model: A module that was just loaded. Each `Transformer` module in it is checked.
        source: The model's name, for the message.

    Raises:
        SimCSEError: The checkpoint lacks such a weight, or stores it under another name or in another shape.
    """
    missing_names: list[str] = []
    for module in model.modules():
        if isinstance(module, Transformer):
            missing_names += _find_unloaded_weights(module)
    if not missing_names:
        return
    name_list = ", ".join(missing_names[:_MAX_LISTED_WEIGHTS])
    if len(missing_names) > _MAX_LISTED_WEIGHTS:
        name_list += f" and {len(missing_names) - _MAX_LISTED_WEIGHTS} more"
    raise SimCSEError(
        f"cannot load {source}: its checkpoint lacks these weights, or stores them under other names or in other "
        f"shapes: {name_list}; save it again with save_pretrained, from the model without any wrapper such as "
        "torch.compile"
    )


def _find_unloaded_weights(encoder: Transformer) -> list[str]:
    """List required weights without transformers' "loaded" flag. sentence-transformers discards the loading report."""
    model: Any = encoder.model
    if model.from_pretrained.__func__ is not PreTrainedModel.from_pretrained.__func__:  # type: ignore[attr-defined]
        return []  # remote code with a custom loader sets no flag
    optional_patterns = [_PRETRAINING_PATTERN, *(model._keys_to_ignore_on_load_missing or ())]
    if encoder.transformer_task == "feature-extraction" and encoder.module_output_name == "token_embeddings":
        optional_patterns.append(_POOLER_PATTERN)
    optional_regex = re.compile("|".join(optional_patterns))
    batch_norm_buffers = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("running_var")]
    return [
        name
        for name, tensor in [*model.named_parameters(), *batch_norm_buffers]
        if not getattr(tensor, "_is_hf_initialized", False)
        and not optional_regex.search(name)
        and not _is_computed_weight(model, name)
    ]


def _is_computed_weight(model: nn.Module, name: str) -> bool:
    """Detect sinusoidal position embeddings, which some architectures compute from the config and do not save."""
    parent_module = model.get_submodule(name.rpartition(".")[0])
    return "Sinusoidal" in type(parent_module).__name__


def list_modules(directory: Path) -> Iterator[tuple[Path, str]]:
    """List the modules that a model directory declares, a Router's included.

    Args:
        directory: A model directory. A bare checkpoint declares no module.

    Yields:
        Each module's directory and class path.
    """
    if not (directory / "modules.json").is_file():
        return
    for entry in read_json(directory / "modules.json"):
        module_directory = _join_module_path(directory, entry["path"])
        yield module_directory, entry["type"]
        router_config_path = module_directory / "router_config.json"
        if router_config_path.is_file() and entry["type"].endswith("Router"):
            for name, class_path in read_json(router_config_path)["types"].items():
                yield _join_module_path(module_directory, name), class_path


def _join_module_path(directory: Path, relative_path: str) -> Path:
    if Path(relative_path).anchor or ".." in Path(relative_path).parts:
        raise SimCSEError(f"{directory} lists the module path {relative_path!r}, which is outside its directory")
    return directory / relative_path


def require_module_directories(directory: Path, source: str | Path) -> None:
    """Reject a model that declares a module without its configuration.

    Args:
        directory: The model directory.
        source: The model's name, for the message.
    """
    for module_directory, class_path in list_modules(directory):
        # Normalize needs no file, so the Hub often has no directory for it. A custom module may also have none.
        needs_config = class_path.startswith(_BUILTIN_PACKAGES) and not class_path.endswith(".Normalize")
        if needs_config and not any(module_directory.glob("*.json")):
            directory_name = escape_control_characters(module_directory.name)
            raise SimCSEError(
                f"cannot load {source}: it lists the module directory {directory_name}, which is "
                "missing or has no configuration file; copy or download the model again, with its subdirectories"
            )


def count_embedding_rows(module: Any) -> int | None:
    """Count the token ids that an input module can look up.

    Args:
        module: A `Transformer` or a `StaticEmbedding`.

    Returns:
        The row count of its token embedding table, or None if it has no such table.
    """
    try:
        table = module.model.get_input_embeddings() if isinstance(module, Transformer) else module.embedding
    except NotImplementedError:
        return None
    return getattr(table, "num_embeddings", None)


def require_embedding_rows(token_ids: np.ndarray, tokenizer: Any, row_count: int | None) -> None:
    """Reject token ids outside the embedding table, where PyTorch raises IndexError or a CUDA assertion.

    This is checked on the input and not at load time, because some published tokenizers have such unused tokens.

    Args:
        token_ids: The ids that the model is about to read.
        tokenizer: The tokenizer that produced them.
        row_count: The result of `count_embedding_rows`.
    """
    if row_count is None:
        return
    token_id = int(token_ids.max(initial=0))
    if token_id < row_count:
        return
    token = getattr(tokenizer, "backend_tokenizer", tokenizer).id_to_token(token_id)
    raise SimCSEError(
        f"the token {token!r} has id {token_id}, but the model's embedding table has only {row_count} rows: remove "
        "the token from the texts, or call resize_token_embeddings(len(tokenizer)) on the model and save it again"
    )
