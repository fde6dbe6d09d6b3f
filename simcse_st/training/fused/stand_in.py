"""A stand-in for the model, through which any loss reads embeddings that were computed in one packed pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from simcse_st.kernels.precision import create_autocast
from simcse_st.modules.pooling import SimCSEPooling
from simcse_st.packing.batch_layout import Batch
from simcse_st.training.fused.encoder_pass import count_token_modules

# The feature that identifies each text. It survives the merging of columns, and their division into mini-batches.
SEQUENCE_INDICES = "sequence_indices"


class EmbeddingLookup:
    """Holds `stand_in`, which is the model in every respect but that it looks pooled embeddings up.

    The modules after pooling still run at each call, so a head sees the same batches as under the stock Trainer.

    Args:
        model: The model to stand in for.
        loss: A module that contains every loss which holds `model`.
        dtype: The compute dtype.

    Attributes:
        use_counts: How often the loss has read each text [2, text_count], in GradCache's two passes or else in row 0.
            It is None unless `substitute_model` tracks them.
        was_read_without_grad: Whether any lookup has happened with gradients disabled.
    """

    def __init__(self, model: SentenceTransformer, loss: nn.Module, dtype: torch.dtype) -> None:
        self.model = model
        self.dtype = dtype
        self.device = model.device
        self.pooling, *self.later_modules = list(model)[count_token_modules(model) - 1 :]
        self.stand_in = object.__new__(type(model))
        vars(self.stand_in).update(vars(model), forward=self._forward)
        self.references = [
            (module._modules, name)
            for module in loss.modules()
            for name, child in module._modules.items()
            if child is model
        ]
        self.embeddings: Tensor | None = None
        self.use_counts: Tensor | None = None
        self.has_two_passes = False
        self.is_training = True
        self.was_read_without_grad = False

    @contextmanager
    def substitute_model(
        self, embeddings: Tensor | None, *, tracks_uses: bool = False, has_two_passes: bool = False
    ) -> Iterator[None]:
        """Make the losses call the stand-in during the block.

        Args:
            embeddings: Pooled embeddings [view_count, text_count, dimension], or None to run the whole model. A loss
                that encodes a text repeatedly gets its views in turn, each of which has other dropout masks.
            tracks_uses: Count the uses of each text even if there is only one view.
            has_two_passes: Whether the loss uses GradCache, whose second pass must repeat the views of the first.
        """
        self.embeddings = embeddings
        self.has_two_passes = has_two_passes
        self.is_training = self.stand_in.training = self.model.training
        self.use_counts = None
        if embeddings is not None and (tracks_uses or len(embeddings) > 1):
            self.use_counts = embeddings.new_zeros(2, embeddings.shape[1], dtype=torch.long)
        for modules, name in self.references:
            modules[name] = self.stand_in
        try:
            yield
        finally:
            self.embeddings = None
            for modules, name in self.references:
                modules[name] = self.model

    def _forward(self, features: Batch, **kwargs: Any) -> Batch:
        with create_autocast(self.device, self.dtype):
            # A loss may encode texts of its own, or switch dropout off for one call.
            if SEQUENCE_INDICES not in features or self.stand_in.training != self.is_training:
                features = type(self.model).forward(self.model, features, **kwargs)
            else:
                embeddings = self._look_up_embeddings(features[SEQUENCE_INDICES])
                if isinstance(self.pooling, SimCSEPooling) and not features.get("pool_only"):
                    embeddings = self.pooling.apply_head(embeddings, features.get("valid_mask"))
                features["sentence_embedding"] = embeddings
                for module in self.later_modules:
                    features = module(features)
        return features if self.dtype == torch.float32 else convert_to_fp32(features)  # as accelerate's wrapper does

    def _look_up_embeddings(self, indices: Tensor) -> Tensor:
        assert self.embeddings is not None
        view_count, text_count, _ = self.embeddings.shape
        self.was_read_without_grad |= not torch.is_grad_enabled()
        if self.use_counts is not None:
            counts = self.use_counts[int(self.has_two_passes and torch.is_grad_enabled())]
            earlier_use_counts = counts[indices] + (indices[:, None] == indices).tril(-1).sum(1)
            counts.index_add_(0, indices, torch.ones_like(indices))
            indices = indices + earlier_use_counts % view_count * text_count
        return self.embeddings.flatten(0, 1).index_select(0, indices)
