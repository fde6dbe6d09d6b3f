"""Export of a model as stock (built-in) modules, in a format that sentence-transformers 3, 5 and 6 all load."""

import shutil
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Module, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import (
    CNN,
    Dropout,
    LayerNorm,
    Pooling,
    StaticEmbedding,
    WeightedLayerPooling,
)

from simcse_st.models.adapters import copy_with_merged_adapters
from simcse_st.modules.heads import TrainingOnlyModule
from simcse_st.modules.pooling import is_embedding_transform
from simcse_st.publishing.legacy_config import build_legacy_config, build_legacy_tokenizer_config
from simcse_st.publishing.model_files import WEIGHTS_PATTERN
from simcse_st.publishing.remote_code import copy_module_code_to_root
from simcse_st.publishing.runtimes import (
    ENCODER_DIRECTORY,
    STATIC_DIRECTORY,
    is_plain_encoder,
    is_server_compatible,
    move_first_module,
)
from simcse_st.storage import read_json, write_json

# In the order in which older releases concatenate several pooling modes.
_LEGACY_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# The keys in which a tokenizer saves its source path and the arguments of its last call.
_TRANSIENT_TOKENIZER_KEYS = (
    "name_or_path",
    "is_local",
    "local_files_only",
    "max_length",
    "stride",
    "truncation_strategy",
)


def build_stock_model(model: SentenceTransformer) -> SentenceTransformer:
    """Express a model's inference path in the modules of sentence-transformers.

    Args:
        model: A model that may contain simcse_st's modules.

    Returns:
        An equivalent model without training-only modules. It shares the weights of `model`.
    """
    modules: list[Module] = []
    module_kwargs: dict[str, list[str]] = {}  # the keyword arguments of `encode` that a custom module receives
    for name, module in model.named_children():
        if hasattr(module, "to_stock_modules"):
            modules += module.to_stock_modules()
        elif not isinstance(module, TrainingOnlyModule):
            module_kwargs[str(len(modules))] = (model.module_kwargs or {}).get(name, [])
            modules.append(module)
    stock_model = SentenceTransformer(
        modules=modules,
        device=str(model.device),
        prompts=model.prompts,
        default_prompt_name=model.default_prompt_name,
        similarity_fn_name=model.similarity_fn_name,
        truncate_dim=model.truncate_dim,
    )
    stock_model.module_kwargs = module_kwargs
    return stock_model


def save_stock_model(model: SentenceTransformer, model_directory: Path) -> Path:
    """Save a model so that it loads without simcse_st or peft.

    Args:
        model: Any model. Adapters are merged in the saved copy, and training-only modules are omitted.
        model_directory: An empty staging directory.

    Returns:
        `model_directory`.
    """
    stock_model = build_stock_model(copy_with_merged_adapters(model))
    for module in stock_model.modules():
        tokenizer = module.tokenizer if isinstance(module, Transformer) else None
        if backend_tokenizer := getattr(tokenizer, "backend_tokenizer", None):
            backend_tokenizer.no_truncation()  # otherwise the maximum length used in training would be saved
            backend_tokenizer.no_padding()
    stock_model.save(str(model_directory), create_model_card=False)
    copy_module_code_to_root(model_directory)
    # safetensors ignores the umask, so a server that runs as another user could not read the weights.
    for path in model_directory.rglob(WEIGHTS_PATTERN):
        shutil.copymode(model_directory / "modules.json", path)
    for path in model_directory.rglob("tokenizer_config.json"):
        config = {key: value for key, value in read_json(path).items() if not _is_transient_tokenizer_key(key)}
        write_json(path, config)
    write_portable_files(stock_model, model_directory)
    return model_directory


def write_portable_files(model: SentenceTransformer, model_directory: Path) -> None:
    """Rewrite a saved model so that each runtime computes its embeddings or fails to load it. It is idempotent.

    Args:
        model: The model that `model_directory` holds, as stock modules.
        model_directory: A staging directory that contains only the model's files, saved by this or an earlier release.
    """
    input_module = model[0]
    if isinstance(input_module, StaticEmbedding):
        # sentence-transformers 3 also loads any module at the root as a Transformer.
        move_first_module(model_directory, STATIC_DIRECTORY)
        _write_portable_merges(model_directory / STATIC_DIRECTORY / "tokenizer.json")
        _write_portable_modules(model, model_directory)
    elif isinstance(input_module, Transformer) and set(input_module.modalities) <= {"text", "message"}:
        _write_portable_tokenizer(input_module, model_directory)
        legacy_keys = build_legacy_config(input_module.config)
        if legacy_keys is None:
            _require_transformers_5(model, model_directory)
        else:
            _write_legacy_keys(model_directory / "config.json", legacy_keys)
            _write_portable_modules(model, model_directory)
        # A subclass has its own loading code, which may ignore the path in modules.json.
        if type(input_module) is Transformer and not is_server_compatible(model):
            move_first_module(model_directory, ENCODER_DIRECTORY)


def _is_transient_tokenizer_key(key: str) -> bool:
    return key in _TRANSIENT_TOKENIZER_KEYS or key.endswith("_file")


def _write_legacy_keys(config_path: Path, legacy_keys: dict[str, Any]) -> None:
    if legacy_keys and config_path.is_file():
        config = read_json(config_path) | legacy_keys
        config.pop("rope_parameters", None)  # transformers 5 reads either form, and the file keeps one source of truth
        write_json(config_path, config)


def _require_transformers_5(model: SentenceTransformer, model_directory: Path) -> None:
    """Make older libraries fail to load the model.

    sentence-transformers 6 checks `requirements`, and versions 3 and 5.1 cannot import its class paths.
    """
    config_path = model_directory / "config_sentence_transformers.json"
    write_json(config_path, read_json(config_path) | {"requirements": {"transformers": ">=5"}})
    entries = read_json(model_directory / "modules.json")
    if type(model[0]) is Transformer:
        entries[0]["type"] = f"{Transformer.__module__}.{Transformer.__name__}"
    write_json(model_directory / "modules.json", entries)


def _write_portable_modules(stock_model: SentenceTransformer, model_directory: Path) -> None:
    entries = read_json(model_directory / "modules.json")
    for module, entry in zip(stock_model, entries, strict=True):
        config = _build_portable_config(module)
        if config is not None:
            entry["type"] = f"sentence_transformers.models.{type(module).__name__}"
            if config:
                write_json(model_directory / entry["path"] / module.config_file_name, config)
    write_json(model_directory / "modules.json", entries)


def _write_portable_tokenizer(encoder: Transformer, model_directory: Path) -> None:
    tokenizer = encoder.tokenizer
    config = read_json(model_directory / "tokenizer_config.json")
    if tokenizer.is_fast:
        config = build_legacy_tokenizer_config(config, read_json(model_directory / "tokenizer.json"))
        _write_portable_merges(model_directory / "tokenizer.json")
    # Single texts need no token_type_ids, and DistilBERT in transformers 4 rejects them.
    config["model_input_names"] = ["input_ids", "attention_mask"]
    # The library saves these only if they were given when the tokenizer was loaded.
    config |= {"padding_side": tokenizer.padding_side, "truncation_side": tokenizer.truncation_side}
    write_json(model_directory / "tokenizer_config.json", config)


def _write_portable_merges(tokenizer_path: Path) -> None:
    """Store BPE merges as strings, the only form that older releases of tokenizers read, if that is lossless."""
    tokenizer_json = read_json(tokenizer_path)
    merges = tokenizer_json["model"].get("merges")
    if merges and all(isinstance(pair, list) and " " not in "".join(pair) for pair in merges):
        tokenizer_json["model"]["merges"] = [" ".join(pair) for pair in merges]
        write_json(tokenizer_path, tokenizer_json)


def _build_portable_config(module: Module) -> dict[str, Any] | None:
    """Return the module's config with the keys of older releases, or None if those keys cannot express it."""
    module_class = type(module)
    if is_plain_encoder(module):
        return {"max_seq_length": module.max_seq_length, "do_lower_case": module.do_lower_case}
    if module_class is Pooling:
        modes = [module.pooling_mode] if isinstance(module.pooling_mode, str) else list(module.pooling_mode)
        if modes == [mode for mode in _LEGACY_POOLING_FLAGS if mode in modes]:
            flags = {flag: mode in modes for mode, flag in _LEGACY_POOLING_FLAGS.items()}
            return {
                "word_embedding_dimension": module.embedding_dimension,
                "include_prompt": module.include_prompt,
            } | flags
    if module_class is Dense and is_embedding_transform(module) and not module.use_residual:
        config = module.get_config_dict()
        return {key: config[key] for key in ("in_features", "out_features", "bias", "activation_function")}
    if module_class is CNN:
        config = module.get_config_dict()
        return {"in_word_embedding_dimension": config.pop("in_embedding_dimension")} | config
    if module_class is WeightedLayerPooling:
        config = module.get_config_dict()
        return {"word_embedding_dimension": config.pop("embedding_dimension")} | config
    if module_class in (StaticEmbedding, LayerNorm, Dropout) or (
        module_class is Normalize and is_embedding_transform(module)
    ):
        return {}  # older releases read these as they are saved
    return None
