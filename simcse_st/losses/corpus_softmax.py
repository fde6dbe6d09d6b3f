"""The loss of a query encoder that is trained against the frozen embeddings of a whole corpus."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn
from torch.nn import functional

MAX_SAMPLE_SIZE = 32_768  # passages in one step's softmax, besides each query's candidates
_NORM_SAMPLE_SIZE = 1024


class CorpusSoftmaxLoss(nn.Module):
    """The cross-entropy between each query's softmax over all passages and its target distribution.

    The dataset has one column of queries, and each row's label is its index in `candidates`. For a large corpus, the
    softmax denominator is exact over the query's candidates, and is estimated from a strided sample elsewhere. If the
    model's output is truncated, as by `MatryoshkaLoss`, so are the passage embeddings.

    Args:
        model: The query encoder, whose similarity is "cosine" or "dot".
        passage_embeddings: The frozen embeddings, of shape [passage_count, dimension].
        candidates: Distinct passage indices for each query, of shape [query_count, candidate_count].
        targets: The probability of each candidate, of the same shape. Other passages have probability 0.
        temperature: Divides the similarities, which are scaled to the range of cosines.
        max_sample_size: The maximum size of the sample. The loss is exact for a corpus that is no larger.
    """

    passage_embeddings: Tensor
    candidates: Tensor
    targets: Tensor

    def __init__(
        self,
        model: SentenceTransformer,
        passage_embeddings: Tensor,
        candidates: Tensor,
        targets: Tensor,
        temperature: float = 0.05,
        max_sample_size: int = MAX_SAMPLE_SIZE,
    ) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature
        self.uses_cosine = model.similarity_fn_name == "cosine"
        self.mean_norm = float(passage_embeddings[:_NORM_SAMPLE_SIZE].norm(dim=1).mean())
        self.stride = math.ceil(len(passage_embeddings) / max_sample_size)
        self.register_buffer("passage_embeddings", passage_embeddings, persistent=False)
        self.register_buffer("candidates", candidates, persistent=False)
        self.register_buffer("targets", targets, persistent=False)

    def forward(self, sentence_features: Iterable[dict[str, Any]], labels: Tensor) -> Tensor:
        """Compute the scalar loss in fp32. All shapes are static, and no random number is drawn."""
        query_embeddings = self.model(next(iter(sentence_features)))["sentence_embedding"]
        with torch.autocast(query_embeddings.device.type, enabled=False):
            return self._compute_loss(query_embeddings.float(), labels)

    def _compute_loss(self, query_embeddings: Tensor, labels: Tensor) -> Tensor:
        passage_count, stored_dimension = self.passage_embeddings.shape
        dimension = min(stored_dimension, query_embeddings.shape[1])
        queries = functional.normalize(query_embeddings[:, :dimension]) / self.temperature
        candidates = self.candidates[labels].long()
        candidate_logits = torch.einsum("bd,bcd->bc", queries, self._gather_passages(candidates, dimension))

        offset = labels.sum() % self.stride  # varies between batches, and is the same after a resume
        sample = offset + torch.arange(0, passage_count, self.stride, device=labels.device)
        sample_logits = queries @ self._gather_passages(sample.clamp(max=passage_count - 1), dimension).T
        # A candidate must not count twice. One that is not in the sample marks an extra column.
        sample_columns = torch.where(candidates % self.stride == offset, candidates // self.stride, len(sample))
        is_candidate = labels.new_zeros((len(labels), len(sample) + 1), dtype=torch.bool).scatter(1, sample_columns, 1)
        is_excluded = is_candidate[:, :-1] | (sample >= passage_count)
        sample_logits = (sample_logits + math.log(self.stride)).masked_fill(is_excluded, -math.inf)

        log_denominators = torch.cat([candidate_logits, sample_logits], dim=1).logsumexp(1)
        return (log_denominators - (self.targets[labels] * candidate_logits).sum(1)).mean()

    def _gather_passages(self, indices: Tensor, dimension: int) -> Tensor:
        embeddings = self.passage_embeddings[indices, :dimension]
        return functional.normalize(embeddings, dim=-1) if self.uses_cosine else embeddings / self.mean_norm
