"""Model loading from a run directory, a model directory or a Hub id. Remote code and pickles require an opt-in."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoConfig, AutoModel

from simcse_st.choices import StockPooling
from simcse_st.errors import SimCSEError
from simcse_st.models.adapters import merge_adapters, resolve_adapter_bases
from simcse_st.models.integrity import count_embedding_rows, require_loaded_weights, require_module_directories
from simcse_st.models.load_errors import translate_load_errors
from simcse_st.models.options import DEFAULT_OPTIONS, LoadOptions
from simcse_st.models.probes import require_same_embeddings
from simcse_st.models.sources import find_run, resolve_model_directory
from simcse_st.modules.heads import LearnedTemperature, PairClassifier
from simcse_st.modules.pooling import SimCSEPooling, find_module
from simcse_st.modules.towers import VectorInput
from simcse_st.storage import read_json
from simcse_st.tokenization.prompts import find_document_prompt

log = logging.getLogger(__name__)

type ModelSource = str | Path | SentenceTransformer

# By default transformers downloads compiled layers from the Hub and runs them, which fails on an offline GPU machine.
NO_HUB_KERNELS = {"use_kernels": False}


def load_checkpoint[AnyModule: torch.nn.Module](
    source: str | Path, construct_model: Callable[[Path, dict[str, Any]], AnyModule], options: LoadOptions
) -> AnyModule:
    """Load a model and verify that its checkpoint is complete. Every loader calls this function.

    Args:
        source: A run directory, a model directory or a Hub id.
        construct_model: Calls the library's loader, given a local directory and `model_kwargs`.
        options: The permissions and the revision.

    Returns:
        The result of `construct_model`, with any adapter merged.
    """
    model_directory = resolve_model_directory(source, options)
    model_kwargs = dict(NO_HUB_KERNELS)
    if not options.trust_remote_code:  # remote code may have a custom loader, which would hide the mismatch
        model_kwargs["ignore_mismatched_sizes"] = True  # so `require_loaded_weights` names a weight of the wrong shape
    with translate_load_errors(source):
        require_module_directories(model_directory, source)
        with resolve_adapter_bases(model_directory, options) as resolved_directory:
            model = construct_model(resolved_directory, model_kwargs)
        require_loaded_weights(model, source)
        merge_adapters(model)
    return model


def load_model(
    source: ModelSource,
    options: LoadOptions = DEFAULT_OPTIONS,
    *,
    device: str | None = None,
    dropout: float | None = None,
) -> SentenceTransformer:
    """Load a `SentenceTransformer` in fp32. A run's model must reproduce the probe embeddings in its run.json.

    Args:
        source: A run directory, a model directory, a Hub id, or a loaded model, to which only the prompts apply.
        options: The permissions, the revision and the overrides.
        device: The target device. The default is the best one available.
        dropout: Overrides the encoder's dropout probabilities.

    Returns:
        The model. A checkpoint without a pooling module gets mean pooling, or last-token pooling if it is a decoder.
    """
    pooling_mode = options.pooling
    if not isinstance(source, str | Path):
        if pooling_mode:
            raise SimCSEError(f"pooling={pooling_mode!r} requires a model path or Hub id, not a loaded model")
        return copy_with_prompts(source, options.query_prompt, options.document_prompt)
    is_bare_checkpoint = False

    def construct_model(model_directory: Path, model_kwargs: dict[str, Any]) -> SentenceTransformer:
        nonlocal is_bare_checkpoint
        is_bare_checkpoint = not _is_sentence_model(model_directory)
        load_from_directory = _select_loader(model_directory)
        return load_from_directory(
            str(model_directory),
            device="cpu",
            trust_remote_code=options.trust_remote_code,
            local_files_only=not options.trust_remote_code,
            model_kwargs={"dtype": torch.float32, **model_kwargs},
            config_kwargs=_build_dropout_config(model_directory, dropout, options.trust_remote_code),
        )

    model = load_checkpoint(source, construct_model, options)
    for module in model.modules():
        if isinstance(module, Transformer):
            _configure_encoder(module)
    if run := find_run(source):
        require_same_embeddings(model, run.probe_vectors, f"{source} is corrupt or was modified after training: it")
    if not pooling_mode and is_bare_checkpoint and find_module(model, Pooling):
        pooling_mode = "lasttoken" if _is_decoder(model[0].model) else "mean"
        log.info("%s has no pooling module; using %s pooling. Pass --pooling to change it.", source, pooling_mode)
    if pooling_mode:
        set_pooling(model, pooling_mode)
    model = model.to(device or model.get_device_name())
    return copy_with_prompts(model, options.query_prompt, options.document_prompt)


def load_base_model(
    source: ModelSource,
    options: LoadOptions = DEFAULT_OPTIONS,
    *,
    device: str | None = None,
    dropout: float | None = None,
) -> SentenceTransformer:
    """Load the base model of a training run.

    Unlike `load_model`, this applies the default pooling without a notice, and disables the chat template of a
    checkpoint that has no pooling module.

    Args:
        source: A run directory, a model directory, a Hub id or a loaded model.
        options: The permissions, the revision and the prompts. `get_default_pooling` replaces `options.pooling`.
        device: The target device. The default is the best one available.
        dropout: Overrides the encoder's dropout probabilities.

    Returns:
        The model, with its document prompt stored under the name `document`.
    """
    if not isinstance(source, str | Path):
        return load_model(source, options)
    options = replace(options, pooling=get_default_pooling(source, options))
    model = load_model(source, options, device=device, dropout=dropout)
    if options.pooling:
        _disable_chat_template(model[0])
    if options.document_prompt is None:  # the export's encode_document looks the prompt up as `document`
        model = copy_with_prompts(model, None, find_document_prompt(model))
    return model


def load_encoder(source: str, options: LoadOptions = DEFAULT_OPTIONS, *, dropout: float | None = None) -> Transformer:
    """Load only the `Transformer` module of a checkpoint, in fp32.

    Args:
        source: A run directory, a model directory or a Hub id.
        options: The permissions and the revision.
        dropout: Overrides the encoder's dropout probabilities.

    Returns:
        The module, on the CPU.
    """
    trust_kwargs = {"trust_remote_code": options.trust_remote_code}

    def construct_encoder(directory: Path, model_kwargs: dict[str, Any]) -> Transformer:
        modules_path = directory / "modules.json"
        if modules_path.is_file():  # an export may store its encoder in a subdirectory
            directory = directory / read_json(modules_path)[0]["path"]
        return Transformer(
            str(directory),
            model_kwargs={"dtype": torch.float32, **model_kwargs, **trust_kwargs},
            processor_kwargs=dict(trust_kwargs),
            config_kwargs=_build_dropout_config(directory, dropout, options.trust_remote_code) | trust_kwargs,
        )

    encoder = load_checkpoint(source, construct_encoder, options)
    _configure_encoder(encoder)
    return encoder


def set_pooling(model: SentenceTransformer, mode: str) -> None:
    """Change a model's pooling mode in place.

    Args:
        model: A model whose `Pooling` module has a single mode.
        mode: A pooling mode of sentence-transformers.
    """
    pooling = find_module(model, Pooling)
    if pooling is None or not isinstance(pooling.pooling_mode, str):
        raise SimCSEError(f"--pooling {mode} requires a model whose Pooling module has a single mode; omit --pooling")
    require_compatible_pooling(model, mode)
    pooling.pooling_mode = mode


def require_compatible_pooling(model: SentenceTransformer, mode: str) -> None:
    """Raise `SimCSEError` if `mode` is a kind of CLS pooling and `model` has causal attention."""
    if mode.startswith("cls") and _is_decoder(model[0].model):
        raise SimCSEError(
            f"--pooling {mode} reads the first token, which in a decoder attends to no other token; omit --pooling"
        )


def get_default_pooling(source: str | Path, options: LoadOptions) -> StockPooling | None:
    """Choose the pooling mode for a checkpoint without a pooling module. No weights are loaded.

    Args:
        source: A run directory, a model directory or a Hub id.
        options: The permissions and the revision.

    Returns:
        "lasttoken" for a decoder, "mean" for an encoder, and None for a sentence-transformers model.
    """
    model_directory = resolve_model_directory(source, options)
    if _is_sentence_model(model_directory):
        return None
    trust_kwargs = {"trust_remote_code": options.trust_remote_code}
    with translate_load_errors(model_directory), resolve_adapter_bases(model_directory, options) as resolved_directory:
        config = AutoConfig.from_pretrained(resolved_directory, **trust_kwargs)
        with torch.device("meta"):
            backbone = AutoModel.from_config(config, **trust_kwargs)
    return "lasttoken" if _is_decoder(backbone) else "mean"


def copy_with_prompts(
    model: SentenceTransformer, query_prompt: str | None, document_prompt: str | None
) -> SentenceTransformer:
    """Override a model's prompts without modifying it.

    Args:
        model: Any model.
        query_prompt: The new query prompt, or None to retain the current one. It also becomes the default prompt if
            there is none, because models such as e5 require it for symmetric tasks.
        document_prompt: The new document prompt, or None to retain the current one.

    Returns:
        A shallow copy that shares the modules, or `model` itself if both prompts are None.
    """
    if query_prompt is None and document_prompt is None:
        return model
    model = copy.copy(model)
    overrides = {"query": query_prompt, "document": document_prompt}
    model.prompts = model.prompts | {name: prompt for name, prompt in overrides.items() if prompt is not None}
    if query_prompt and not model.default_prompt_name:
        model.default_prompt_name = "query"
    return model


def copy_leading_modules(model: SentenceTransformer, module_count: int) -> SentenceTransformer:
    """Return a shallow copy of `model` that shares its first `module_count` modules and has no `truncate_dim`."""
    model_copy = copy.copy(model)
    model_copy._modules = dict(list(model._modules.items())[:module_count])
    model_copy.truncate_dim = None
    # Drop the autocast wrapper that accelerate bound to the original model's forward.
    vars(model_copy).pop("forward", None)
    return model_copy


def get_position_range(encoder: Transformer) -> range:
    """Return the position ids that an encoder accepts. RoBERTa's start after its padding index."""
    embedding_layer = getattr(encoder.model, "embeddings", None)
    position_embeddings = getattr(embedding_layer, "position_embeddings", None)
    padding_index = getattr(position_embeddings, "padding_idx", None)
    position_count = getattr(encoder.config, "max_position_embeddings", None) or -1
    start = 0 if padding_index is None else padding_index + 1
    stop = position_count if position_count > 0 else 2**31
    return range(start, stop)


def _disable_chat_template(encoder: Any) -> None:
    """Stop sentence-transformers from wrapping each text in a chat template that is meant for generation."""
    if encoder.modalities == ["text", "message"]:
        del encoder.modality_config["message"]
        encoder.input_formatter.supported_modalities = ["text"]
        encoder.processor.chat_template = None  # a loader that infers modalities would apply it to the export


def _is_sentence_model(model_directory: Path) -> bool:
    config_path = model_directory / "config_sentence_transformers.json"
    model_type = read_json(config_path).get("model_type") if config_path.is_file() else None
    # A cross-encoder also has a modules.json.
    return (model_directory / "modules.json").is_file() and model_type in (None, "SentenceTransformer")


def _is_decoder(backbone: Any) -> bool:
    config = backbone.config
    has_causal_layer = any(getattr(module, "is_causal", False) is True for module in backbone.modules())
    return has_causal_layer and getattr(config, "is_causal", True) and not config.is_encoder_decoder


def _select_loader(model_directory: Path) -> Callable[..., SentenceTransformer]:
    """Return a loader that accepts simcse_st's modules without `trust_remote_code`, which would allow any code."""
    config_paths = [model_directory / "modules.json", model_directory / "router_config.json"]
    if not any(path.is_file() and b'"simcse_st.' in path.read_bytes() for path in config_paths):
        return SentenceTransformer
    module_classes = {
        f"{module_class.__module__}.{module_class.__name__}": module_class
        for module_class in (SimCSEPooling, PairClassifier, LearnedTemperature, VectorInput)
    }
    return partial(SentenceTransformer._load_with_module_classes, module_classes=module_classes)


def _configure_encoder(encoder: Transformer) -> None:
    """Freeze the pooler, limit `max_seq_length` to the position embeddings, and set a valid pad token."""
    # BERT's pooler receives no gradient, and DistributedDataParallel would wait for one.
    pooler = getattr(encoder.model, "pooler", None)
    if isinstance(pooler, torch.nn.Module):
        pooler.requires_grad_(False)
    tokenizer = encoder.tokenizer
    if tokenizer is None:
        return
    encoder.max_seq_length = min(encoder.max_seq_length, len(get_position_range(encoder)))
    if tokenizer.pad_token is None:  # GPT-2 has none; padding is masked, so any token works
        tokenizer.pad_token = tokenizer.eos_token
        return
    row_count = count_embedding_rows(encoder)
    if row_count and tokenizer.pad_token_id >= row_count:  # the token was added without resize_token_embeddings
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token


def _build_dropout_config(model_directory: Path, dropout: float | None, trust_remote_code: bool) -> dict[str, Any]:
    """Map each of the architecture's dropout config keys to `dropout`."""
    if dropout is None or not (model_directory / "config.json").is_file():
        return {}
    config = AutoConfig.from_pretrained(model_directory, trust_remote_code=trust_remote_code).to_dict()
    return {key: dropout for key, value in config.items() if _is_encoder_dropout(key, value)}


def _is_encoder_dropout(key: str, value: Any) -> bool:
    is_probability = ("dropout" in key or key.endswith("pdrop")) and type(value) in (int, float)
    return is_probability and not any(head_name in key for head_name in ("classif", "qa_", "summary", "pooler"))
