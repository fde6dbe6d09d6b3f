"""Conversion of a model into an entry of the ONNX cache, for `search` and `classify`."""

import logging
import shutil
from pathlib import Path

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Router

from simcse_st.encoding.onnx_backend import OnnxModel
from simcse_st.encoding.onnx_cache import CacheEntry, Conversion
from simcse_st.errors import SimCSEError, summarize_error
from simcse_st.models.fingerprint import Fingerprint
from simcse_st.models.loading import load_model
from simcse_st.models.options import LoadOptions
from simcse_st.models.probes import LONG_PROBE_TEXT, PROBE_TOLERANCE, SHORT_PROBE_TEXTS, compute_max_difference
from simcse_st.models.sources import resolve_model_directory
from simcse_st.publishing.onnx import ONNX_DIRECTORY, write_onnx
from simcse_st.retrieval.torch_backend import create_torch_encoder
from simcse_st.tokenization.prompts import get_prompt

log = logging.getLogger(__name__)

MAX_WEIGHT_BYTES = 2**30  # reading a larger model takes longer than importing torch


def convert_model(entry: CacheEntry, source: str | Path, options: LoadOptions) -> None:
    """Write `entry`: the converted model, or a record that the model cannot be converted.

    Args:
        entry: The entry of `source` and `options`.
        source: A run directory, a model directory or a Hub id.
        options: The overrides with which the model is loaded.
    """
    with entry.stage_entry() as staging_directory:
        model_directory = resolve_model_directory(source, options)
        conversion = None
        # An adapter's base model can change without any change to the adapter's files.
        is_adapter = any(model_directory.rglob("adapter_config.json"))
        weight_bytes = sum(path.stat().st_size for path in model_directory.rglob("*.safetensors"))
        if not is_adapter and weight_bytes <= MAX_WEIGHT_BYTES:
            model = load_model(source, options, device="cpu")
            try:
                conversion = _write_model(model, staging_directory)
            except OSError:  # a full disk says nothing about the model, so it is not recorded
                raise
            except Exception as error:  # no failure of an optimization may stop a command that works without it
                log.info("This model runs in PyTorch: %s.", summarize_error(error).removesuffix("; omit --onnx"))
                shutil.rmtree(staging_directory / ONNX_DIRECTORY, ignore_errors=True)
        entry.write_record(staging_directory, conversion)


def _write_model(model: SentenceTransformer, staging_directory: Path) -> Conversion | None:
    if isinstance(model[0], Router):
        return None
    log.info("Caching this model in ONNX format, so that later commands start faster. --backend torch skips this.")
    write_onnx(model, staging_directory)
    prompts = {role: get_prompt(model, role) for role in ("query", "document", "default")}
    onnx_model = OnnxModel(staging_directory / ONNX_DIRECTORY, prompts, model.similarity_fn_name)
    _verify_role_embeddings(model, onnx_model)
    return Conversion(
        fingerprint=Fingerprint.from_model(model),
        probe_texts=SHORT_PROBE_TEXTS,
        prompts=prompts,
        similarity=model.similarity_fn_name,
    )


def _verify_role_embeddings(model: SentenceTransformer, onnx_model: OnnxModel) -> None:
    """A model may treat queries or documents differently in more than their prompts, which `write_onnx` ignores."""
    texts = [*SHORT_PROBE_TEXTS, LONG_PROBE_TEXT]
    encoding_logger = logging.getLogger("simcse_st.encoding")
    original_level = encoding_logger.level
    encoding_logger.setLevel(logging.WARNING)  # the notice of a truncated probe would seem to be about the user's texts
    try:
        for role in ("query", "document"):
            expected = create_torch_encoder(model, "fp32", role=role)(texts, normalize=True)
            difference = compute_max_difference(onnx_model.create_encoder(role=role)(texts, normalize=True), expected)
            if not difference <= PROBE_TOLERANCE:
                raise SimCSEError(f"its ONNX embeddings with role={role} differ by {difference:.2g}")
    finally:
        encoding_logger.setLevel(original_level)
