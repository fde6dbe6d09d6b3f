"""The classification and regression objectives of Sentence-BERT (Reimers and Gurevych, 2019)."""

from collections.abc import Iterable
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.losses.merged_forward import embed_columns
from torch import Tensor, nn
from torch.nn import functional

from simcse_st.modules.heads import PairClassifier
from simcse_st.modules.pooling import find_module


class SentenceBertLoss(nn.Module):
    """Cross-entropy if `model` contains a `PairClassifier`, and otherwise the mean squared error of the cosine.

    The stock `SoftmaxLoss` is not used because it stores its classifier in the loss, which checkpoints omit.
    """

    def __init__(self, model: SentenceTransformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, sentence_features: Iterable[dict[str, Any]], labels: Tensor) -> Tensor:
        """Compute the scalar loss in fp32.

        Args:
            sentence_features: The preprocessed features of exactly two columns.
            labels: Class indices, or target cosine similarities [batch_size].
        """
        embeddings = torch.cat(embed_columns(self.model, sentence_features, separate_first=False))
        first_embeddings, second_embeddings = embeddings.float().chunk(2)
        classifier = find_module(self.model, PairClassifier)
        with torch.autocast(embeddings.device.type, enabled=False):
            if classifier is not None:
                return functional.cross_entropy(classifier.compute_logits(first_embeddings, second_embeddings), labels)
            similarities = functional.cosine_similarity(first_embeddings, second_embeddings)
            return functional.mse_loss(similarities, labels.float())
