"""Startup checks that compare each fast path with the plain path.

A check returns the reason why its path cannot be used, or None if it passes.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from torch import Tensor, nn

from simcse_st.errors import format_exception
from simcse_st.kernels.precision import create_autocast, disable_cudnn_attention
from simcse_st.packing.batch_layout import BatchLayout, move_to_device
from simcse_st.packing.packed_model import PackedModel, copy_module_sharing_parameters
from simcse_st.packing.preprocessing import create_preprocessor

# The longest text determines the row width, so the other two are packed into one row.
PROBE_TEXTS = (
    " Two dogs, one of them wet, run across a field towards the old barn by the river. ",
    "Yes.",
    "Is it OK?",
)
# Rounding error is well below these values, and the error from a wrong mask or position is well above them.
RELATIVE_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.25}


def report_exceptions(check: Callable[..., str | None]) -> Callable[..., str | None]:
    """Decorate a check so that an exception becomes its failure reason, and the caller falls back to a slower path."""

    @wraps(check)
    def run_check(*args: object, **kwargs: object) -> str | None:
        try:
            return check(*args, **kwargs)
        except Exception as error:
            return f"the startup check failed with {format_exception(error)}"

    return run_check


def compare_tensors(
    name: str, actual: Iterable[Tensor], expected: list[Tensor], dtype: torch.dtype, min_norm: float = 0.0
) -> str | None:
    """Compare two lists of tensors by their relative L2 error over all elements.

    Args:
        name: A plural noun for the tensors, used in the message.
        actual: The results of the fast path.
        expected: The results of the plain path, with the same shapes.
        dtype: The compute precision, which selects the tolerance.
        min_norm: The error is relative to at least this, since a value near zero consists of rounding error.

    Returns:
        A description of the mismatch, or None if the error is within the tolerance.
    """
    error_norms = [
        (actual_tensor.float() - expected_tensor.float()).norm()
        for actual_tensor, expected_tensor in zip(actual, expected, strict=True)
    ]
    error_norm = float(torch.stack(error_norms).norm())
    expected_norm = max(float(torch.stack([tensor.float().norm() for tensor in expected]).norm()), min_norm)
    tolerance = RELATIVE_TOLERANCES[dtype]
    if error_norm <= tolerance * expected_norm:
        return None
    relative_error = error_norm / (expected_norm or 1)
    return f"the {name} differ from the plain path's by {relative_error:.1%} (tolerance {tolerance:.1%})"


def compare_gradients(
    actual: dict[Tensor, Tensor], expected: dict[Tensor, Tensor], dtype: torch.dtype, min_norm: float = 0.0
) -> str | None:
    """Apply `compare_tensors` to gradients by parameter. `actual` may be sparse, and a missing gradient is zero."""
    parameters = list(expected | actual)
    if not parameters:
        return None
    zero = parameters[0].new_zeros(())
    actual_gradients = (actual.get(parameter, zero).to_dense() for parameter in parameters)
    expected_gradients = [expected.get(parameter, zero) for parameter in parameters]
    return compare_tensors("gradients", actual_gradients, expected_gradients, dtype, min_norm)


def get_coarsest_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """Return the dtype with the largest rounding error. TF32, if it is enabled, rounds like fp16."""
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes = (*dtypes, torch.float16)
    return max(dtypes, key=lambda dtype: RELATIVE_TOLERANCES[dtype])


def check_fp16(model: SentenceTransformer) -> str | None:
    """Compare the plain path's embeddings in fp16 with those in fp32.

    Args:
        model: Any model. One that does not start with a text encoder is not probed.

    Returns:
        Why the model cannot compute in fp16, or None.
    """
    if not isinstance(model[0], Transformer) or "text" not in model[0].modalities:
        return None
    try:
        with torch.no_grad(), disable_cudnn_attention(model.device):
            expected = _encode_probes_unpacked(model, "")
            actual = _encode_probes_unpacked(model, "", torch.float16)
    except Exception:  # a model that cannot encode the probe texts raises its own error on real input
        return None
    if not expected.isfinite().all():
        return None
    return compare_tensors("embeddings", [actual], [expected], torch.float16)


def choose_layout(
    model: SentenceTransformer, dtype: torch.dtype, **check_options: Any
) -> tuple[BatchLayout | None, str | None]:
    """Find the fastest packed layout that passes `check_packing`.

    Args:
        model: A model that starts with a text encoder.
        dtype: The compute precision.
        **check_options: Passed to `check_packing`.

    Returns:
        The layout and None, or None and the reason why the model cannot be packed.
    """
    if reason := check_packing(model, dtype, **check_options):
        return None, reason
    layout = BatchLayout.from_model(model)
    encoder = model[0].model
    # A flat row needs our attention function, which knows sliding windows but not chunked attention.
    supports_flat_rows = encoder.is_backend_compatible() and not getattr(encoder.config, "attention_chunk_size", None)
    if supports_flat_rows and not check_packing(model, dtype, flat=True, **check_options):
        layout = layout.enable_flat_rows(model.device, dtype)
    return layout, None


@report_exceptions
def check_packing(
    model: SentenceTransformer,
    dtype: torch.dtype,
    *,
    create_weights: Callable[[PackedModel, torch.dtype], Any] | None = None,
    prompt: str = "",
    flat: bool = False,
    static: bool = False,
    triton: bool = False,
) -> str | None:
    """Compare the packed path with the model's own preprocessing and forward pass, on `PROBE_TEXTS`.

    Args:
        model: A model that starts with a text encoder.
        dtype: The compute precision to check, in addition to fp32.
        create_weights: Creates the compute weights of a packed model. If it is given, gradients are compared too.
        prompt: The prefix of each probe text.
        flat: Whether to check a flat row, instead of masked rows.
        static: Whether to use the rounded shapes of CUDA graphs.
        triton: Whether `create_weights` installs the Triton kernels. They have no fp32 variant, so fp32 is skipped.

    Returns:
        Why the packed path cannot be used, or None.
    """
    device = model.device
    layout = replace(BatchLayout.from_model(model), max_row_width=0 if flat else math.inf)
    features = create_preprocessor(model)(list(PROBE_TEXTS), prompt=prompt or None)
    batch = layout.pack_batch(layout.unpad_batch(features), features.get("prompt_length", 0), static=static)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # fp32 detects small layout errors, and `dtype` exercises the kernels that the run will use.
    dtypes = [dtype] if triton or dtype == torch.float32 else [torch.float32, dtype]

    with torch.set_grad_enabled(create_weights is not None), disable_cudnn_attention(device):
        expected = _encode_probes_unpacked(model, prompt)
        # A fixed upstream gradient is used because the training loss is nearly flat without dropout.
        grad_output = torch.arange(expected.numel(), device=device).view_as(expected).sin()
        expected_gradients = _compute_gradients(expected, grad_output, parameters) if create_weights else {}
        for compute_dtype in dtypes:
            packed_model = PackedModel(model)
            weights = create_weights(packed_model, compute_dtype) if create_weights else None
            with create_autocast(device, compute_dtype):
                actual = packed_model(move_to_device(batch, device))["sentence_embedding"][: len(expected)]
            coarsest_dtype = get_coarsest_dtype(compute_dtype, model.dtype)
            mismatch = compare_tensors("embeddings", [actual.detach()], [expected.detach()], coarsest_dtype)
            if weights and not mismatch:
                gradients = weights.compute_gradients((actual * grad_output).sum(), parameters)
                mismatch = compare_gradients(gradients, expected_gradients, coarsest_dtype)
            if not mismatch:
                continue
            if compute_dtype == torch.float16 and _has_unpacked_fp16_overflow(model, prompt, grad_output, parameters):
                # Packing has been verified in fp32, but the Triton kernels exist only in half precision.
                return "the model overflows fp16, so the kernels cannot be verified" if triton else None
            return mismatch
    return None


def _encode_probes_unpacked(model: SentenceTransformer, prompt: str, dtype: torch.dtype = torch.float32) -> Tensor:
    reference_model = nn.Sequential(*map(copy_module_sharing_parameters, model))
    # Left padding shifts the position ids of some decoders, so each text is then encoded in its own batch.
    is_right_padded = model.tokenizer.padding_side == "right"
    text_batches = [list(PROBE_TEXTS)] if is_right_padded else [[text] for text in PROBE_TEXTS]
    batches = [move_to_device(model.preprocess(texts, prompt=prompt or None), model.device) for texts in text_batches]
    with create_autocast(model.device, dtype):
        return torch.cat([reference_model(batch)["sentence_embedding"] for batch in batches])


def _compute_gradients(embeddings: Tensor, grad_output: Tensor, parameters: list[Any]) -> dict[Any, Tensor]:
    """Return the gradient of each parameter that `embeddings` depend on."""
    if not embeddings.requires_grad:
        return {}
    gradients = torch.autograd.grad((embeddings * grad_output).sum(), parameters, allow_unused=True)
    return {
        parameter: gradient for parameter, gradient in zip(parameters, gradients, strict=True) if gradient is not None
    }


def _has_unpacked_fp16_overflow(
    model: SentenceTransformer, prompt: str, grad_output: Tensor, parameters: list[Any]
) -> bool:
    embeddings = _encode_probes_unpacked(model, prompt, torch.float16)
    tensors = [embeddings]
    if embeddings.requires_grad:
        tensors.extend(_compute_gradients(embeddings, grad_output, parameters).values())
    return not all(tensor.isfinite().all() for tensor in tensors)
