"""Choose the implementation of a fused step's compute weights."""

import torch

from simcse_st.packing.packed_model import PackedModel
from simcse_st.training.fused.compute_weights import ComputeWeights


def create_compute_weights(packed_model: PackedModel, dtype: torch.dtype, *, triton: bool) -> ComputeWeights:
    """Create compute weights and install them in a packed model.

    Args:
        packed_model: The model whose layers are patched.
        dtype: The compute dtype.
        triton: Whether to use the Triton kernels, which require a half-precision `dtype`.

    Returns:
        A `TritonWeights` if `triton`, and otherwise a `ComputeWeights`.
    """
    if not triton:
        return ComputeWeights(packed_model, dtype)
    # Imported here, since only CUDA builds of torch install Triton.
    from simcse_st.training.fused.triton_weights import TritonWeights

    return TritonWeights(packed_model, dtype)
