"""The directory layout that makes a runtime either compute a model's embeddings or fail to load it.

vLLM, text-embeddings-inference on a GPU and model2vec load weights from fixed paths and skip the modules that they do
not implement. sentence-transformers follows the paths in modules.json, so only it finds weights stored elsewhere.
"""

import shutil
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Module, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import PreTrainedConfig

from simcse_st.modules.pooling import is_embedding_transform
from simcse_st.publishing.legacy_config import build_legacy_config
from simcse_st.storage import read_json, write_json

ENCODER_DIRECTORY = "0_Transformer"
# model2vec would load `0_StaticEmbedding`, then skip the later modules and drop unknown tokens.
STATIC_DIRECTORY = "0_TokenEmbedding"
_MODEL_LEVEL_FILES = ("modules.json", "config_sentence_transformers.json")
_SERVER_POOLING_MODES = ("cls", "mean", "lasttoken")
_SERVER_ACTIVATIONS = (torch.nn.Identity, torch.nn.Tanh)


def is_plain_encoder(module: Module) -> bool:
    """Return whether `module` only tokenizes a text and outputs the encoder's `last_hidden_state`."""
    if type(module) is not Transformer or module.modalities != ["text"]:
        return False
    text_config = module.modality_config["text"]
    has_preprocessing_options = module.processing_kwargs or module.query_length or module.document_length
    return (
        module.transformer_task == "feature-extraction"
        and text_config["method"] == "forward"
        and text_config["method_output_name"] == "last_hidden_state"
        and module.module_output_name == "token_embeddings"
        and not has_preprocessing_options
    )


def is_server_compatible(model: SentenceTransformer) -> bool:
    """Return whether vLLM and text-embeddings-inference implement every step of `model`.

    They compute an encoder, one pooling, any number of `Dense` layers and a final `Normalize`, in that order.
    """
    encoder, *modules = model
    if not is_plain_encoder(encoder) or not _is_server_architecture(encoder.config) or not modules:
        return False
    pooling, *head_modules = modules
    if type(pooling) is not Pooling or pooling.pooling_mode not in _SERVER_POOLING_MODES or model.truncate_dim:
        return False
    if not pooling.include_prompt and any(model.prompts.values()):
        return False
    while head_modules and type(head_modules[-1]) is Normalize and is_embedding_transform(head_modules[-1]):
        head_modules.pop()
    return all(map(_is_server_dense, head_modules))


def _is_server_architecture(config: PreTrainedConfig) -> bool:
    legacy_keys = build_legacy_config(config)
    if legacy_keys is not None and config.model_type == "gemma3_text":
        # text-embeddings-inference computes every Gemma 3 as EmbeddingGemma: bidirectional, without RoPE scaling.
        return bool(config.use_bidirectional_attention) and "rope_scaling" not in legacy_keys
    return legacy_keys is not None


def _is_server_dense(module: Module) -> bool:
    is_dense = type(module) is Dense and is_embedding_transform(module) and not module.use_residual
    return is_dense and type(module.activation_function) in _SERVER_ACTIVATIONS


def move_first_module(model_directory: Path, subdirectory: str) -> None:
    """Move the first module's files into a subdirectory, and update modules.json.

    An encoder leaves a copy of its configuration and tokenizer at the root, where the ONNX runtimes read them.

    Args:
        model_directory: A directory that contains only a saved model.
        subdirectory: `ENCODER_DIRECTORY` or `STATIC_DIRECTORY`.
    """
    entries = read_json(model_directory / "modules.json")
    source_directory = model_directory / entries[0]["path"]
    destination_directory = model_directory / subdirectory
    if source_directory == destination_directory:
        return
    destination_directory.mkdir()
    module_paths = [
        path for path in source_directory.iterdir() if path.is_file() and path.name not in _MODEL_LEVEL_FILES
    ]
    for path in module_paths:
        if subdirectory == ENCODER_DIRECTORY and ".safetensors" not in path.suffixes:
            shutil.copy(path, destination_directory)
        else:
            path.rename(destination_directory / path.name)
    if source_directory != model_directory:
        source_directory.rmdir()
    entries[0]["path"] = subdirectory
    write_json(model_directory / "modules.json", entries)
