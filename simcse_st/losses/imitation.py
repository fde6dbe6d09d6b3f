"""Embedding distillation for a static model."""

from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn
from torch.nn import functional

from simcse_st.tokenization.sequences import TokenSequences


class ImitationLoss(nn.Module):
    """The mean cosine distance between the student's and the teacher's embeddings.

    The loss stores the tokenized corpus, so a batch consists of row indices alone.

    Args:
        model: The student, whose first module is a `StaticEmbedding`.
        sequences: The token ids of each text of the corpus.
        targets: The teacher's embeddings [text_count, dimension].
        token_dropout: The probability of dropping each token. A text that would lose all its tokens keeps them all.
    """

    targets: Tensor

    def __init__(
        self, model: SentenceTransformer, sequences: TokenSequences, targets: Tensor, token_dropout: float
    ) -> None:
        super().__init__()
        self.model = model
        self.sequences = sequences
        self.token_dropout = token_dropout
        self.register_buffer("targets", targets, persistent=False)

    def forward(self, sentence_features: Any, labels: Tensor) -> Tensor:
        """Return the scalar loss for the row indices in `labels` [batch_size]. `sentence_features` is unused."""
        batch = self.sequences.select_sequences(labels.cpu().numpy())
        # The mask comes from torch's generator, whose state a checkpoint stores.
        keep_mask = torch.rand(len(batch.ids)).numpy() >= self.token_dropout
        would_be_empty = batch.count_tokens(keep_mask) == 0
        batch = batch.filter_tokens(keep_mask | would_be_empty[batch.sequence_indices])
        features = {
            "input_ids": torch.from_numpy(batch.ids).long().to(labels.device),
            "offsets": torch.from_numpy(batch.starts).long().to(labels.device),
        }
        embeddings = self.model(features)["sentence_embedding"]
        return 1 - functional.cosine_similarity(embeddings, self.targets[labels]).mean()
