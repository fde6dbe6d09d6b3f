"""The forward and backward passes of one batch, for any loss: a packed encoder pass on either side of the loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from simcse_st.packing.batch_layout import Batch, BatchLayout, move_to_device
from simcse_st.packing.chunking import get_cpu_token_budget, pack_chunks
from simcse_st.tokenization.sequences import TokenSequences
from simcse_st.training.fused.encoder_pass import ChunkEncoder, EncoderPass
from simcse_st.training.fused.gradients import GradientSum
from simcse_st.training.fused.stand_in import SEQUENCE_INDICES, EmbeddingLookup

LossFunction = Callable[[SentenceTransformer, Batch], Tensor]  # as `Trainer.compute_loss`


@dataclass(frozen=True)
class LossPlan:
    """How one loss uses the model.

    Attributes:
        view_count: How many times it encodes a text.
        mini_batch_size: For a loss with GradCache, the texts whose activations may be in memory at once.
        mini_batch_token_count: The same limit in tokens, which takes precedence.
    """

    view_count: int = 1
    mini_batch_size: int | None = None
    mini_batch_token_count: int | None = None

    @classmethod
    def from_loss(cls, loss: nn.Module) -> Self:
        """Read the GradCache settings of a loss, or of a loss that it wraps."""
        for module in loss.modules():
            if getattr(module, "uses_gradient_cache", False) and hasattr(module, "mini_batch_size"):
                return cls(1, getattr(module, "mini_batch_size", None), getattr(module, "mini_batch_num_tokens", None))
        return cls()

    @property
    def uses_gradient_cache(self) -> bool:
        """Whether each chunk is encoded twice: for the loss, and again for its backward pass."""
        return bool(self.mini_batch_size or self.mini_batch_token_count)


@dataclass(frozen=True)
class PackedBatch:
    """A batch that is ready for `FusedStep`.

    Attributes:
        inputs: The collator's batch. If it was packed, each column also has `SEQUENCE_INDICES`.
        plan: How the batch's loss uses the model.
        chunks: The packed texts of all columns and views. It is empty if the texts cannot be packed.
        output_indices: For each view and text, its row in the embeddings of `chunks` [view_count * text_count].
    """

    inputs: Batch
    plan: LossPlan
    chunks: list[Batch]
    output_indices: Tensor | None = None


@dataclass(frozen=True)
class BatchPacker:
    """Converts a collator's padded batches.

    Attributes:
        layout: The model's layout.
        static: Whether to round the chunks' shapes.
        uses_cpu_token_budget: Whether to split a batch into chunks that fit in a CPU's cache.
    """

    layout: BatchLayout
    static: bool = False
    uses_cpu_token_budget: bool = False

    def __call__(self, inputs: Batch, plan: LossPlan) -> PackedBatch:
        """Pack the texts of every column of `inputs`, unless one has features that packing would lose."""
        prefixes = [name.removesuffix("input_ids") for name in inputs if f"_{name}".endswith("_input_ids")]
        feature_names = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "prompt_length")
        columns = [
            {name: inputs[prefix + name] for name in feature_names if prefix + name in inputs} for prefix in prefixes
        ]
        if not columns or not all(map(_is_packable, columns)):
            return PackedBatch(inputs, plan, [])
        inputs = dict(inputs)
        column_sequences = []
        prompt_lengths = []
        text_count = 0
        for prefix, column in zip(prefixes, columns, strict=True):
            row_count = len(column["input_ids"])
            inputs[prefix + SEQUENCE_INDICES] = torch.arange(text_count, text_count + row_count)
            text_count += row_count
            column_sequences.append(self.layout.unpad_batch(column))
            prompt_length = torch.as_tensor(column.get("prompt_length", 0)).numpy(force=True)
            prompt_lengths.append(np.broadcast_to(prompt_length, row_count))

        sequences = TokenSequences.concatenate_chunks(column_sequences * plan.view_count)
        # Each chunk adds a pass over the weight gradients, so training gains from larger ones than encoding.
        token_budget = 2 * get_cpu_token_budget() if self.uses_cpu_token_budget else math.inf
        if plan.uses_gradient_cache:
            # A stock mini-batch of the longest texts has as many tokens.
            padded_token_count = (plan.mini_batch_size or 1) * max(1, int(sequences.lengths.max()))
            token_budget = min(token_budget, plan.mini_batch_token_count or padded_token_count)
        chunks, output_indices = pack_chunks(
            self.layout, sequences, np.concatenate(prompt_lengths * plan.view_count), token_budget, static=self.static
        )
        return PackedBatch(inputs, plan, chunks, torch.from_numpy(output_indices))


def _is_packable(column: Batch) -> bool:
    has_token_types = "token_type_ids" in column and bool(column["token_type_ids"].any())
    return "attention_mask" in column and not has_token_types


class FusedStep:
    """Computes a batch's loss, and adds its gradients to `gradient_sum`. Only the loss can synchronize with the host.

    Args:
        model: The model to train. It is not patched.
        loss: A module that contains every loss.
        compute_loss: Maps a model and a collator's batch on the device to a scalar, by calling those losses.
        dtype: The compute dtype.
        triton: Whether to use the Triton kernels.
        is_distributed: Whether several processes share each update.

    Attributes:
        encode_chunks: `encoder_pass`, which a `GraphedEncoder` may replace.
    """

    def __init__(
        self,
        model: SentenceTransformer,
        loss: nn.Module,
        compute_loss: LossFunction,
        dtype: torch.dtype,
        *,
        triton: bool = False,
        is_distributed: bool = False,
    ) -> None:
        self.device = model.device
        self.compute_loss = compute_loss
        self.encoder_pass = EncoderPass(model, dtype, triton=triton)
        self.encode_chunks: ChunkEncoder = self.encoder_pass
        self.lookup = EmbeddingLookup(model, loss, dtype)
        parameters: list[Tensor] = [
            weight for weight in nn.ModuleList([model, loss]).parameters() if weight.requires_grad
        ]
        self.gradient_sum = GradientSum(parameters, is_distributed=is_distributed)

    def __call__(
        self,
        batch: PackedBatch,
        scale_loss: Callable[[Tensor], Tensor],
        *,
        is_whole_update: bool = False,
        tracks_uses: bool = False,
    ) -> Tensor:
        """Run the forward and backward passes.

        Args:
            batch: The batch.
            scale_loss: Maps the loss to the value that is differentiated.
            is_whole_update: Whether a `FusedUpdate` follows with no other gradients, which saves copying them.
            tracks_uses: Whether to fill `lookup.use_counts`.

        Returns:
            The detached loss.
        """
        plan = batch.plan
        if batch.output_indices is None:
            loss, _ = self._run_loss(batch, None, scale_loss, tracks_uses)
        elif plan.uses_gradient_cache:
            loss = self._run_with_gradient_cache(batch, scale_loss, tracks_uses)
        else:
            embeddings, run_backward = self.encode_chunks(batch.chunks)
            loss, grad_embeddings = self._run_loss(batch, embeddings, scale_loss, tracks_uses)
            if grad_embeddings is not None:
                self.gradient_sum.add_gradients(
                    run_backward(grad_embeddings),
                    can_borrow=is_whole_update,
                    half_parameters=self.encoder_pass.weights.managed_weights,
                )
        self.gradient_sum.collect_grad_attributes()
        return loss

    def _run_with_gradient_cache(
        self, batch: PackedBatch, scale_loss: Callable[[Tensor], Tensor], tracks_uses: bool
    ) -> Tensor:
        """Keep one chunk's activations at a time, and so encode each chunk but the last again for its backward pass."""
        *earlier_chunks, last_chunk = batch.chunks
        rng_states = []
        chunk_embeddings = []
        for chunk in earlier_chunks:
            rng_states.append(_get_rng_state(self.device))
            # The graph is built and dropped, since a kernel's dropout may differ if gradients are disabled.
            chunk_embeddings.append(self.encode_chunks([chunk])[0])
        last_embeddings, run_backward = self.encode_chunks([last_chunk])
        chunk_embeddings.append(last_embeddings)
        loss, grad_embeddings = self._run_loss(batch, torch.cat(chunk_embeddings), scale_loss, tracks_uses)
        if grad_embeddings is None:
            return loss
        *grad_outputs, last_grad_output = grad_embeddings.split([len(tensor) for tensor in chunk_embeddings])
        self.gradient_sum.add_gradients(run_backward(last_grad_output))
        final_rng_state = _get_rng_state(self.device)
        for chunk, rng_state, grad_output in zip(earlier_chunks, rng_states, grad_outputs, strict=True):
            _set_rng_state(self.device, rng_state)
            self.gradient_sum.add_gradients(self.encode_chunks([chunk])[1](grad_output))
        _set_rng_state(self.device, final_rng_state)
        return loss

    def _run_loss(
        self, batch: PackedBatch, embeddings: Tensor | None, scale_loss: Callable[[Tensor], Tensor], tracks_uses: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the loss and the gradient of `embeddings`. No graph captures this: a loss may have host state."""
        inputs = move_to_device(batch.inputs | {"output_indices": batch.output_indices}, self.device)
        output_indices = inputs.pop("output_indices")
        views = None
        if embeddings is not None:
            # This is a leaf, because a loss with GradCache backpropagates to it once for each mini-batch.
            views = (
                embeddings.index_select(0, output_indices).unflatten(0, (batch.plan.view_count, -1)).requires_grad_()
            )
        has_two_passes = batch.plan.uses_gradient_cache
        with self.lookup.substitute_model(views, tracks_uses=tracks_uses, has_two_passes=has_two_passes):
            loss = self.compute_loss(self.lookup.stand_in, inputs)
            scale_loss(loss).backward()
        if embeddings is None or views is None or views.grad is None:
            return loss.detach(), None
        return loss.detach(), torch.zeros_like(embeddings).index_copy_(0, output_indices, views.grad.flatten(0, 1))


def _get_rng_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_rng_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
