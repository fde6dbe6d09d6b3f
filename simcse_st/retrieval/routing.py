"""A few-shot classifier that stays open, and abstains on texts that are unlike its examples."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from simcse_st.choices import StockPooling, Threshold
from simcse_st.encoding.protocol import EmbeddingModel
from simcse_st.errors import SimCSEError
from simcse_st.hub.scope import enter_hub_scope
from simcse_st.models.options import LoadOptions
from simcse_st.retrieval.classifier import FewShotScorer, LabelScores, select_label, validate_threshold
from simcse_st.retrieval.documents import Documents

if TYPE_CHECKING:
    from simcse_st.models.loading import ModelSource

logger = logging.getLogger(__name__)

type Examples = str | Path | Sequence[tuple[str, str]]


class Classifier:
    """Labels texts by their similarity to labeled examples, which it encodes once. Threads may share a classifier.

    >>> examples = [("My parcel is late.", "delivery"), ("I was charged twice.", "billing")]
    >>> classifier = Classifier("sentence-transformers/all-MiniLM-L6-v2", examples, threshold=0.4)
    >>> classifier.predict(["My parcel is late."])[0]["label"]
    'delivery'

    Args:
        model: A run directory, a model directory, a Hub model id or a loaded model.
        examples: A file or Hub dataset of texts with their labels, or a list of (text, label) pairs.
        threshold: The minimum score of a label. "auto" calibrates it from the examples, so that about 95% of correct
            predictions reach it. "none" or None labels every text.
        columns: The examples' columns, as TEXT LABEL, if they are not detected by name.
        encoding: The file's character encoding, if it is not detected correctly.
        query_prompt: The prefix of each text and example, such as 'query: ' for e5.
        pooling: Overrides the model's pooling mode.
        trust_remote_code: Whether the model may run its own code.
        allow_pickle: Whether its weights may be stored as a pickle.

    Attributes:
        labels: The label names, sorted.
        threshold: The minimum score of a label, or None.
        scorer: Computes the scores of `labels`.
    """

    @enter_hub_scope()
    def __init__(
        self,
        model: "ModelSource | EmbeddingModel",
        examples: Examples,
        *,
        threshold: Threshold | None = "auto",
        columns: Sequence[str] = (),
        encoding: str | None = None,
        query_prompt: str | None = None,
        pooling: StockPooling | None = None,
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        validate_threshold(threshold)
        texts, example_labels = zip(*read_examples(examples, columns, encoding), strict=True)
        label_names, class_indices = np.unique(example_labels, return_inverse=True)
        options = LoadOptions(
            trust_remote_code=trust_remote_code, allow_pickle=allow_pickle, pooling=pooling, query_prompt=query_prompt
        )
        if not isinstance(model, EmbeddingModel):
            from simcse_st.models.loading import load_model
            from simcse_st.retrieval.torch_backend import TorchModel

            model = TorchModel(load_model(model, options))
        self.labels: list[str] = label_names.tolist()
        self.scorer = FewShotScorer(model.create_encoder, model.similarity_fn_name, texts, class_indices)
        self.threshold = None if isinstance(threshold, str) else threshold
        if threshold == "auto":
            self.threshold = self.scorer.calibrate_threshold()
            logger.info("Calibrated the threshold from the examples: %.4f.", self.threshold)

    def predict(self, texts: Sequence[str]) -> list[LabelScores]:
        """Classify texts. A string is always a text, never a path.

        Args:
            texts: A list of texts.

        Returns:
            The `label`, `score` and `scores` of each text. `label` is None if `score` is below the threshold.
        """
        score_rows = self.scorer(Documents.from_texts(texts))
        return [select_label(self.labels, scores, self.threshold) for scores in score_rows]


def read_examples(examples: Examples, columns: Sequence[str], encoding: str | None) -> list[tuple[str, str]]:
    """Return the text and label of each distinct example. A repeated one would inflate its held-out score."""
    if isinstance(examples, str | Path):
        from simcse_st.data.readers import read_labeled_texts

        table = read_labeled_texts(examples, columns=columns, encoding=encoding, flag="--example-columns").table
        return list(zip(table["text"][:], table["label"][:], strict=True))
    pairs: dict[tuple[str, str], None] = {}
    for pair in examples:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(isinstance(item, str) for item in pair):
            raise SimCSEError(f"examples contains {repr(pair)[:100]}, which is not a (text, label) pair of strings")
        pairs[pair[0], pair[1]] = None
    class_count = len({label for _, label in pairs})
    if class_count < 2:
        raise SimCSEError(f"examples has class_count={class_count}, but at least two classes are required")
    return list(pairs)
