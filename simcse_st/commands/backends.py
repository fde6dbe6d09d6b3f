"""The choice between ONNX Runtime and PyTorch for `search` and `classify`. None stands for PyTorch."""

import logging
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, get_args

from simcse_st.choices import Backend
from simcse_st.errors import SimCSEError, summarize_error
from simcse_st.models.options import LoadOptions
from simcse_st.storage.paths import expand_path, is_local_path

if TYPE_CHECKING:
    from simcse_st.encoding.onnx_backend import OnnxModel
    from simcse_st.encoding.protocol import Encoder
    from simcse_st.models.stored_fingerprint import StoredFingerprint
    from simcse_st.retrieval.store.manifest import Manifest

log = logging.getLogger(__name__)

MAX_ONNX_TEXT_COUNT = 2000  # for more texts, packing or a GPU saves more time than importing torch takes


class ConvertedModel(NamedTuple):
    """A model from the ONNX cache, and the fingerprint of the PyTorch model that it was converted from."""

    model: "OnnxModel"
    fingerprint: "StoredFingerprint"


def should_use_onnx(backend: Backend, options: LoadOptions) -> bool:
    """Return whether to try ONNX Runtime. Its benefit is not to import torch, so it has none once that is imported."""
    if backend not in get_args(Backend):
        raise SimCSEError(f"backend={backend!r} must be one of {', '.join(get_args(Backend))}")
    # The cache would let a later command use such a model without the permission.
    if backend == "torch" or options.may_unpickle or sys.modules.get("torch"):
        return False
    return all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))


def load_onnx_model(source: str | Path, options: LoadOptions) -> "OnnxModel | None":
    """Load a run directory, a model directory or a Hub model from the ONNX cache, converting it on first use."""
    if is_local_path(source):
        location: Path | str = expand_path(source)
    else:
        from simcse_st.models.sources import resolve_model_directory

        location = f"{str(source).partition('@')[0]}@{resolve_model_directory(source, options).name}"
    converted_model = _load_converted_model(location, options)
    return converted_model.model if converted_model else None


def load_onnx_query_encoder(index_directory: Path, manifest: "Manifest") -> "Encoder | None":
    """Load the index's recorded model from the ONNX cache, if it has the index's fingerprint.

    In every other case, the PyTorch backend finds the model or reports the mismatch.
    """
    location: Path | str | None = manifest.find_model_directory(index_directory)
    if manifest.model and manifest.model_revision:
        location = f"{manifest.model.partition('@')[0]}@{manifest.model_revision}"
    if location is None or manifest.default_prompt_fills_in:
        return None
    converted_model = _load_converted_model(location, manifest.options.apply_to(LoadOptions()))
    if converted_model is None or not converted_model.fingerprint.is_identical(manifest.fingerprint):
        return None
    return converted_model.model.create_encoder(role="query")


def _load_converted_model(location: Path | str, options: LoadOptions) -> ConvertedModel | None:
    from simcse_st.encoding.onnx_cache import CacheEntry

    try:
        entry = CacheEntry.from_model(location, options)
        if entry.read_record() is None:
            from simcse_st.publishing.onnx_conversion import convert_model

            convert_model(entry, location, options)
    except OSError as error:
        log.info("The ONNX cache cannot be written, so this command runs in PyTorch: %s", summarize_error(error))
        return None
    record = entry.read_record()
    if record is None or record.conversion is None:
        return None
    model = entry.load_model(record.conversion)
    return None if model is None else ConvertedModel(model, record.conversion.fingerprint)
