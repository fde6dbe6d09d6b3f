"""The `export` command: a verified copy of a model, with its card, in an output directory."""

from pathlib import Path

from simcse_st.evaluation.seen_texts import SeenTexts
from simcse_st.models.loading import ModelSource, load_model
from simcse_st.models.options import LoadOptions
from simcse_st.models.probes import compute_probe_embeddings, require_same_embeddings
from simcse_st.models.sources import find_run
from simcse_st.publishing.export import save_stock_model
from simcse_st.publishing.model_card import CARD_NAME, PLOT_NAME, render_card_files
from simcse_st.publishing.model_files import MODEL_PATTERNS, WEIGHTS_PATTERN
from simcse_st.publishing.onnx import require_onnx, write_onnx
from simcse_st.storage import ManagedOutput


def export_to_directory(source: ModelSource, output_directory: Path, include_onnx: bool, options: LoadOptions) -> Path:
    """Save a model as standard sentence-transformers modules, replacing any previous export in the directory.

    Args:
        source: A run directory, a model directory, a Hub id or a loaded model.
        output_directory: The destination. Files that simcse_st did not write are never replaced.
        include_onnx: Whether to add `onnx/model.onnx`.
        options: The loading options. The export stores their pooling and prompt overrides.

    Returns:
        `output_directory`.
    """
    if include_onnx:
        require_onnx()
    is_path_or_id = isinstance(source, str | Path)
    run = find_run(source)
    # A run's card does not describe the same weights with other prompts or pooling.
    card_files = render_card_files(run) if run and not options.has_overrides else {}
    patterns = list(MODEL_PATTERNS)
    if card_files:
        patterns += [CARD_NAME, PLOT_NAME]
    output = ManagedOutput(
        output_directory, patterns, marker_patterns=["*.onnx", WEIGHTS_PATTERN], inputs=[source], kind="an export"
    )
    with output.stage_files() as staging_directory:
        model = load_model(source, options, device="cpu")
        save_stock_model(model, staging_directory)
        if is_path_or_id or include_onnx:
            exported_model = load_model(staging_directory, options.copy_permissions(), device="cpu")
        if is_path_or_id:  # a loaded model may be on a GPU or in half precision, which exceeds the tolerance
            require_same_embeddings(exported_model, compute_probe_embeddings(model).tolist(), "the export")
        if include_onnx:
            write_onnx(exported_model, staging_directory)
        SeenTexts.from_models([source], options).save_to_cache(staging_directory)
        for name, content in card_files.items():
            (staging_directory / name).write_bytes(content)
    return output_directory
