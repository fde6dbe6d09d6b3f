"""The CLIP loss (Radford et al., 2021)."""

from collections.abc import Iterable
from typing import Any

from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from simcse_st.losses.infonce import build_equality_mask, compute_cosine_matrix, compute_info_nce, hash_features
from simcse_st.modules.heads import LearnedTemperature, all_gather_rows
from simcse_st.modules.pooling import find_module


class ClipLoss(nn.Module):
    """Symmetric InfoNCE between two columns. Rows that share a text are not each other's negatives.

    >>> from sentence_transformers import SentenceTransformer
    >>> model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    >>> questions, answers = ["Who barks?", "What falls?"], ["A dog barks.", "Rain falls."]
    >>> ClipLoss(model)([model.preprocess(questions), model.preprocess(answers)]).shape
    torch.Size([])

    Args:
        model: The model that encodes both columns.
        temperature: The softmax temperature, or its initial value if it is learned.
        learn: Whether to learn the temperature. A `LearnedTemperature` module is then appended to `model`, so that
            checkpoints store it; `export` omits it.
    """

    def __init__(self, model: SentenceTransformer, temperature: float = 0.07, *, learn: bool = True) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature
        if learn and find_module(model, LearnedTemperature) is None:
            model.append(LearnedTemperature(temperature).to(model.device))

    def forward(self, sentence_features: Iterable[dict[str, Any]], labels: Tensor | None = None) -> Tensor:
        """Compute the scalar loss over the rows of all processes.

        Args:
            sentence_features: The preprocessed features of exactly two columns.
            labels: Ignored.
        """
        columns = list(sentence_features)
        duplicate_mask = None
        for column in columns:
            if "input_ids" in column:
                keys = all_gather_rows(hash_features(column))
                column_mask = build_equality_mask(keys, keys)
                duplicate_mask = column_mask if duplicate_mask is None else duplicate_mask | column_mask
        anchors, positives = (all_gather_rows(self.model(column)["sentence_embedding"]) for column in columns)
        similarities = compute_cosine_matrix(anchors, positives)
        learned_temperature = find_module(self.model, LearnedTemperature)
        logit_scale = learned_temperature.get_logit_scale() if learned_temperature else 1 / self.temperature
        logits = similarities * logit_scale
        return (compute_info_nce(logits, duplicate_mask) + compute_info_nce(logits.T, duplicate_mask)) / 2
