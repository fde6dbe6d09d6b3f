"""Conversion of a complete model to one ONNX graph, which is verified against the PyTorch embeddings.

text-embeddings-inference, transformers.js and fastembed load `onnx/model.onnx`. The last two pool a per-token output
as their caller specifies, so the first output repeats the final embedding per token: any pooling returns it.
"""

import copy
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding
from tokenizers import Tokenizer
from torch import Tensor

from simcse_st.errors import SimCSEError, format_exception
from simcse_st.models.probes import LONG_PROBE_TEXT, PROBE_TOLERANCE, SHORT_PROBE_TEXTS, compute_max_difference
from simcse_st.modules.towers import extract_tower, is_query_document_model
from simcse_st.publishing.runtimes import is_server_compatible
from simcse_st.tokenization.sequences import TokenFrame

log = logging.getLogger(__name__)

ONNX_DIRECTORY = "onnx"
INPUT_NAMES = ("input_ids", "attention_mask")
_OPSET_VERSION = 18  # the exporter's native version, and old enough for the runtimes that servers embed
_MAX_INLINE_WEIGHT_BYTES = 2**31 - 2**26  # protobuf's size limit, minus a margin for the graph
_TRACE_INPUT_SHAPE = (2, 7)
# These differ from the traced shape, and cover a single text, padding and truncation.
_VERIFICATION_BATCHES = (["Hello"], SHORT_PROBE_TEXTS, [LONG_PROBE_TEXT, *SHORT_PROBE_TEXTS[::2]])


def require_onnx() -> None:
    """Raise `SimCSEError` unless the packages of the `onnx` extra are installed."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise SimCSEError("--onnx requires the onnx extra: pip install '.[onnx]' in a checkout of simcse_st")


class _OnnxWrapper(torch.nn.Module):
    """All modules of a model, with a tensor-only interface on padded token ids."""

    def __init__(self, model: SentenceTransformer) -> None:
        super().__init__()
        input_module, *output_modules = model
        self.input_module = input_module
        self.output_modules = torch.nn.ModuleList(output_modules)
        self.truncate_dim = model.truncate_dim
        self.max_seq_length = model.max_seq_length
        self.suffix_ids = (
            TokenFrame.from_tokenizer(input_module.tokenizer).suffix if isinstance(input_module, Transformer) else ()
        )

    def restore_suffix(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """End each row of `max_seq_length` tokens with the tokenizer's suffix, such as [SEP] or a template.

        transformers.js truncates after adding the suffix, which removes it. Correctly truncated rows are unchanged.
        """
        if self.max_seq_length >= 2**31:  # the model has no limit
            return input_ids
        has_max_length = attention_mask.sum(1, keepdim=True) == self.max_seq_length
        positions = attention_mask.cumsum(1) * attention_mask * has_max_length  # 1-based; 0 marks tokens to preserve
        first_suffix_position = self.max_seq_length - len(self.suffix_ids) + 1
        for position, token_id in enumerate(self.suffix_ids, first_suffix_position):
            input_ids = input_ids.masked_fill(positions == position, token_id)
        return input_ids

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the graph's three outputs.

        Args:
            input_ids: Shape (batch_size, sequence_length).
            attention_mask: Shape (batch_size, sequence_length).

        Returns:
            The embeddings repeated per token, (batch_size, sequence_length, embedding_dimension); the embeddings,
            (batch_size, embedding_dimension); and the token embeddings, (batch_size, sequence_length, hidden_size).
        """
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        if isinstance(self.input_module, StaticEmbedding):  # its forward takes flattened ids and offsets
            token_embeddings = self.input_module.embedding.weight[input_ids]
            mask = attention_mask[..., None].float()
            features["sentence_embedding"] = (token_embeddings * mask).sum(1) / mask.sum(1).clamp(min=1)
        else:
            features["input_ids"] = self.restore_suffix(input_ids, attention_mask)
            features = self.input_module(features)
            token_embeddings = features["token_embeddings"]
        for module in self.output_modules:
            features = module(features)
        embeddings = features["sentence_embedding"][:, : self.truncate_dim]
        repeated_embeddings = embeddings[:, None].expand(-1, input_ids.shape[1], -1)
        return repeated_embeddings, embeddings, token_embeddings


def write_onnx(model: SentenceTransformer, staging_directory: Path) -> None:
    """Write and verify `onnx/model.onnx` and `onnx/tokenizer.json`.

    A model with a query encoder and a document encoder gets `query.onnx` and `document.onnx` instead of `model.onnx`.

    Args:
        model: A reloaded export, in fp32 on the CPU.
        staging_directory: The directory that receives `onnx/`. The caller must discard it after an error.

    Raises:
        SimCSEError: The model cannot be converted, or the graph's embeddings differ from PyTorch's.
    """
    # A runtime that looks for model.onnx must not find one tower, and use it for both roles.
    towers = {"model": model}
    if is_query_document_model(model):
        towers = {role: extract_tower(model, role) for role in ("query", "document")}
    tokenizer, *other_tokenizers = map(_build_tokenizer, towers.values())
    if any(other.to_str() != tokenizer.to_str() for other in other_tokenizers):
        raise SimCSEError("--onnx requires the query and document encoders to have the same tokenizer; omit --onnx")
    onnx_directory = staging_directory / ONNX_DIRECTORY
    onnx_directory.mkdir()
    tokenizer.save(str(onnx_directory / "tokenizer.json"))
    for name, tower in towers.items():
        _write_graph(tower, onnx_directory / f"{name}.onnx")


def _write_graph(model: SentenceTransformer, path: Path) -> None:
    import onnx_ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    log.info("Converting to ONNX.")
    onnx_model = _trace_model(model)
    ClearMetadataAndDocStringPass()(onnx_model)  # each node holds a stack trace, with local paths
    weight_bytes = sum(weight.const_value.nbytes for weight in onnx_model.graph.initializers.values())
    external_data_name = f"{path.name}_data" if weight_bytes > _MAX_INLINE_WEIGHT_BYTES else None
    onnx_ir.save(onnx_model, path, external_data=external_data_name)
    _verify_onnx_embeddings(model, path)


def _build_tokenizer(model: SentenceTransformer) -> Tokenizer:
    """Build a tokenizer with padding and truncation preset. Reject a model that needs more than `INPUT_NAMES`."""
    input_module = model[0]
    excludes_prompt = any(isinstance(module, Pooling) and not module.include_prompt for module in model)
    if any(model.prompts.values()) and excludes_prompt:
        raise SimCSEError("--onnx cannot convert a model with prompts and Pooling(include_prompt=False); omit --onnx")
    if isinstance(input_module, StaticEmbedding):
        tokenizer = copy.deepcopy(input_module.tokenizer)
        tokenizer.post_processor = None  # a static model uses no [CLS] or [SEP]
        tokenizer.enable_padding()
        return tokenizer
    is_text_encoder = isinstance(input_module, Transformer) and input_module.modalities == ["text"]
    if not (is_text_encoder and input_module.tokenizer.is_fast):
        raise SimCSEError("--onnx supports only text models with one encoder and a fast tokenizer; omit --onnx")
    model_tokenizer = input_module.tokenizer
    tokenizer = copy.deepcopy(model_tokenizer.backend_tokenizer)
    tokenizer.enable_truncation(min(model.max_seq_length, 2**31), direction=model_tokenizer.truncation_side)
    tokenizer.enable_padding(
        direction=model_tokenizer.padding_side, pad_id=model_tokenizer.pad_token_id, pad_token=model_tokenizer.pad_token
    )
    return tokenizer


def _get_output_names(model: SentenceTransformer) -> list[str]:
    """Name the repeated embedding `last_hidden_state` only if applying the later modules again leaves it unchanged.

    sentence-transformers' ONNX backend applies them to that output. It fails on `logits`, which transformers.js reads.
    """
    is_idempotent = is_server_compatible(model) and not any(isinstance(module, Dense) for module in model)
    return ["last_hidden_state" if is_idempotent else "logits", "sentence_embedding", "token_states"]


def _trace_model(model: SentenceTransformer) -> Any:
    input_ids = torch.ones(_TRACE_INPUT_SHAPE, dtype=torch.long)
    attention_mask = torch.ones(_TRACE_INPUT_SHAPE, dtype=torch.long)
    attention_mask[0, -1] = 0  # an encoder may skip an all-ones mask
    dynamic_axes = {0: "batch_size", 1: "sequence_length"}
    exporter_logger = logging.getLogger("torch.onnx")
    original_level = exporter_logger.level
    try:
        exporter_logger.setLevel(logging.ERROR)  # its warnings about packages and axes are not actionable
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                _OnnxWrapper(model).eval(),
                (input_ids, attention_mask),
                input_names=INPUT_NAMES,
                output_names=_get_output_names(model),
                dynamic_shapes=(dynamic_axes, dynamic_axes),
                opset_version=_OPSET_VERSION,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise SimCSEError(f"PyTorch cannot convert this model to ONNX: {format_exception(cause)}") from error
    finally:
        exporter_logger.setLevel(original_level)
    assert program is not None
    return program.model


def _verify_onnx_embeddings(model: SentenceTransformer, graph_path: Path) -> None:
    """Run the saved files in ONNX Runtime, and compare the result with `SentenceTransformer.encode`."""
    import onnxruntime

    tokenizer = Tokenizer.from_file(str(graph_path.with_name("tokenizer.json")))
    prompt = model.prompts.get(model.default_prompt_name) or ""
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(graph_path, session_options, providers=["CPUExecutionProvider"])
        batch_embeddings = []
        for texts in _VERIFICATION_BATCHES:
            encodings = tokenizer.encode_batch([prompt + text for text in texts])
            inputs = {
                "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
                "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
            }
            batch_embeddings += session.run(["sentence_embedding"], inputs)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise SimCSEError(f"ONNX Runtime cannot run the converted model: {format_exception(error)}") from error
    actual = np.concatenate(batch_embeddings)
    expected = np.concatenate([model.encode(texts, show_progress_bar=False) for texts in _VERIFICATION_BATCHES])
    norms = np.linalg.norm(expected, axis=1, keepdims=True).clip(min=1)
    difference = compute_max_difference(actual / norms, expected / norms)
    if not difference <= PROBE_TOLERANCE:  # also true for NaN
        raise SimCSEError(
            f"the ONNX model was discarded: its embeddings differ from PyTorch's by {difference:.2g} "
            f"(tolerance={PROBE_TOLERANCE:g}); omit --onnx"
        )
    log.info("The ONNX embeddings are within %.1g of PyTorch's.", difference)
