"""File name patterns of a model in a directory or repository. A match does not imply that simcse_st wrote the file."""

from fnmatch import fnmatchcase
from itertools import product
from pathlib import PurePosixPath

WEIGHTS_PATTERN = "*.safetensors"  # a model fails to load if any of these is missing
# These match the root, and subdirectories such as 1_Pooling and image_0_Transformer.
_MODULE_DIRECTORY_PATTERNS = ("", "[0-9]_[A-Z]*/", "[0-9][0-9]_[A-Z]*/", "[a-z]*_[0-9]_[A-Z]*/")
_MODULE_FILE_PATTERNS = (
    *("config.json", "modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *("cnn_config.json", "router_config.json", "adapter_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "tokenizer.model", "s*piece*.model", "spm.model"),
    *("model.safetensors", "model-*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *("adapter_model.bin", "pytorch_model*.bin", "pytorch_model.bin.index.json", "tf_model.h5", "flax_model.msgpack"),
    *("modeling*.py", "configuration*.py", "tokenization*.py", "chat_template.jinja"),
)
_MODEL_FILE_PATTERNS = tuple(
    directory + name for directory, name in product(_MODULE_DIRECTORY_PATTERNS, _MODULE_FILE_PATTERNS)
)
# Copies of the weights for other runtimes, which go stale when the weights change.
_CONVERTED_FILE_PATTERNS = (
    *("*.onnx", "*.onnx_data", "onnx/*.onnx", "onnx/*.onnx[._]data", "onnx/tokenizer.json"),
    *("openvino*.xml", "openvino*.bin", "openvino/*.xml", "openvino/*.bin"),
)
# Every file that a loader would treat as a part of the directory's model.
MODEL_PATTERNS = (*_MODEL_FILE_PATTERNS, *_CONVERTED_FILE_PATTERNS)


def is_model_file(name: str) -> bool:
    """Return whether a relative POSIX path is a standard name for a model's weights, config, tokenizer or code."""
    return _matches_any_pattern(name, _MODEL_FILE_PATTERNS)


def is_converted_model_file(name: str) -> bool:
    """Return whether a relative POSIX path belongs to an ONNX or OpenVINO conversion of a model."""
    return _matches_any_pattern(name, _CONVERTED_FILE_PATTERNS)


def _matches_any_pattern(name: str, patterns: tuple[str, ...]) -> bool:
    depth = len(PurePosixPath(name).parts) - 1
    return any(pattern.count("/") == depth and fnmatchcase(name, pattern) for pattern in patterns)
