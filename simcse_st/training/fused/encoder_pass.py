"""The forward and backward passes from packed chunks to pooled embeddings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor, nn

from simcse_st.kernels.precision import create_autocast, disable_cudnn_attention
from simcse_st.modules.pooling import SimCSEPooling
from simcse_st.packing.batch_layout import Batch, move_to_device
from simcse_st.packing.packed_model import PackedModel
from simcse_st.training.fused.weights_factory import create_compute_weights

Gradients = dict[Tensor, Tensor]
BackwardFunction = Callable[[Tensor], Gradients]

MIN_SPARSE_EMBEDDING_ROWS = 1025  # This excludes most position embeddings, whose rows are all used.


class ChunkEncoder(Protocol):
    """An `EncoderPass`, or its replay from CUDA graphs."""

    def __call__(self, chunks: Sequence[Batch]) -> tuple[Tensor, BackwardFunction]:
        """Run the forward pass.

        Args:
            chunks: Packed batches, on any device.

        Returns:
            The chunks' detached embeddings, concatenated, and a function from their gradient to the gradient of each
            parameter. Those gradients may be sparse or in half precision, and the next pass may overwrite them.
        """


def count_token_modules(model: SentenceTransformer) -> int:
    """Count the model's modules up to and including its pooling. Later modules see only sentence embeddings."""
    pooling_indices = (index for index, module in enumerate(model) if isinstance(module, Pooling | SimCSEPooling))
    return next(pooling_indices, len(model) - 1) + 1


class EncoderPass:
    """Runs a packed copy of the model's token-level modules, in training mode. It never sets `.grad`.

    Args:
        model: The model whose parameters are shared.
        dtype: The compute dtype. With fp32, each layer computes in the dtype of its weights.
        triton: Whether to use the Triton kernels.
    """

    def __init__(self, model: SentenceTransformer, dtype: torch.dtype, *, triton: bool = False) -> None:
        self.device = model.device
        self.dtype = dtype
        self.packed_model = PackedModel(model, count_token_modules(model)).train()
        self.weights = create_compute_weights(self.packed_model, dtype, triton=triton)
        self.parameters: list[Tensor] = [weight for weight in self.packed_model.parameters() if weight.requires_grad]
        for module in self.packed_model.modules():
            checkpoint_function = vars(module).get("_gradient_checkpointing_func")
            if isinstance(checkpoint_function, partial) and checkpoint_function.keywords.get("use_reentrant"):
                # The reentrant variant does not support `torch.autograd.grad`.
                vars(module)["_gradient_checkpointing_func"] = partial(checkpoint_function, use_reentrant=False)
            if isinstance(module, nn.Embedding) and module.num_embeddings >= MIN_SPARSE_EMBEDDING_ROWS:
                # A CPU would otherwise fill a gradient of the whole table for each chunk.
                module.sparse = self.device.type == "cpu" and not module.weight._backward_hooks

    def __call__(self, chunks: Sequence[Batch]) -> tuple[Tensor, BackwardFunction]:
        """See `ChunkEncoder`."""
        outputs = []
        with (
            torch.enable_grad(),
            disable_cudnn_attention(self.device),
            create_autocast(self.device, self.dtype),
        ):
            for chunk in chunks:
                features = self.packed_model(move_to_device(chunk, self.device) | {"pool_only": True})
                outputs.append(features["sentence_embedding"])
        embeddings = torch.cat(outputs) if len(outputs) > 1 else outputs[0]

        def run_backward(grad_output: Tensor) -> Gradients:
            if not embeddings.requires_grad:
                return {}
            return self.weights.compute_gradients(embeddings, self.parameters, grad_output)

        return embeddings.detach(), run_backward
