"""Classify texts or images, zero-shot from label names or few-shot from labeled examples."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby
from numbers import Real
from typing import Protocol, TypedDict

import numpy as np

from simcse_st.choices import Similarity, Threshold
from simcse_st.encoding.protocol import Encoder
from simcse_st.errors import SimCSEError
from simcse_st.retrieval.documents import Documents
from simcse_st.retrieval.nearest import iter_similarity_rows
from simcse_st.similarity import normalize_embeddings

TEXT_TEMPLATE = "This is about {}."
IMAGE_TEMPLATE = "a picture of {}"
MIN_CALIBRATION_COUNT = 10  # with fewer, even the lowest held-out score rejects a tenth of correct predictions
_MAX_CALIBRATION_COUNT = 2000  # calibration takes time proportional to this times the number of examples
_FALSE_REJECTION_RATE = 0.05  # chosen on the training texts of Banking77 and HWU64

Scorer = Callable[[Documents], Iterator[np.ndarray]]  # yields scores of shape [label_count] for each input


class EncoderFactory(Protocol):
    """Creates the encoders of one model."""

    def __call__(self, *, role: str, are_images: bool) -> Encoder:
        """Return the encoder of images, or of texts whose `role` is "query" or "document"."""
        ...


class LabelScores(TypedDict):
    """The classification of one input.

    Attributes:
        label: The label with the highest score, or None if that score is below the threshold.
        score: The highest score.
        scores: A similarity, not a probability, for each label.
    """

    label: str | None
    score: float
    scores: dict[str, float]


class Prediction(LabelScores):
    """The result of `classify` for one input.

    Attributes:
        id: The input's id within its file. A text that is passed directly has its 1-based index among the inputs.
        input: The text, or the path of an image.
    """

    id: str
    input: str


def validate_threshold(threshold: Threshold | None) -> None:
    """Raise `SimCSEError` unless `threshold` is "auto", "none", None or a finite number."""
    is_number = isinstance(threshold, Real) and not isinstance(threshold, bool) and math.isfinite(threshold)
    if not is_number and threshold not in ("auto", "none", None):
        raise SimCSEError(f"--threshold {threshold!r} must be auto, none or a finite number")


def select_label(labels: Sequence[str], scores: np.ndarray, threshold: float | None) -> LabelScores:
    """Select the best of `labels` by `scores` [label_count], or no label if its score is below `threshold`."""
    best_index = int(scores.argmax())
    best_score = float(scores[best_index])
    label = labels[best_index] if threshold is None or best_score >= threshold else None
    return LabelScores(label=label, score=best_score, scores=dict(zip(labels, scores.tolist(), strict=True)))


def predict_labels(
    inputs: Sequence[Documents], labels: Sequence[str], scorer: Scorer, threshold: float | None = None
) -> list[Prediction]:
    """Score every input, and select its best label.

    Args:
        inputs: The documents of each input. Consecutive ones of the same modality are encoded together.
        labels: The label names, in the order of the scores.
        scorer: A `FewShotScorer`, or the result of `create_zero_shot_scorer`.
        threshold: The minimum score of a label, or None to label every input.

    Returns:
        One prediction for each document, in order.
    """
    predictions = []
    for are_images, group in groupby(inputs, key=lambda documents: documents.are_images):
        ids: list[str] = []
        texts: list[str] = []
        for documents in group:
            ids.extend(documents.ids[:])
            texts.extend(documents.texts[:])
        score_rows = scorer(Documents(ids, texts, numbered=False, are_images=are_images))
        for document_id, text, scores in zip(ids, texts, score_rows, strict=True):
            predictions.append(Prediction(id=document_id, input=text, **select_label(labels, scores, threshold)))
    return predictions


def create_zero_shot_scorer(
    create_encoder: EncoderFactory, similarity: Similarity, labels: Sequence[str], template: str | None
) -> Scorer:
    """Score each label by the input's similarity to a sentence that contains the label.

    Args:
        create_encoder: Creates the model's encoders.
        similarity: The model's similarity function.
        labels: The label names.
        template: The sentence, with {} for the label. The default depends on the inputs' modality.

    Returns:
        The scorer.
    """

    def score_inputs(inputs: Documents) -> Iterator[np.ndarray]:
        resolved_template = template or (IMAGE_TEMPLATE if inputs.are_images else TEXT_TEMPLATE)
        sentences = Documents.from_texts([resolved_template.replace("{}", label) for label in labels])
        label_embeddings = np.concatenate(list(_iter_embeddings(create_encoder, similarity, sentences, "document")))
        for chunk in _iter_embeddings(create_encoder, similarity, inputs, "query"):
            yield from iter_similarity_rows(chunk, label_embeddings, similarity)

    return score_inputs


class FewShotScorer:
    """Scores each class by the mean of the input's similarities to its centroid and to its nearest example.

    The centroid alone is better with few examples, and the nearest example alone with many. Their mean was best
    across both, on texts held out of the Banking77 and HWU64 training sets.

    Args:
        create_encoder: Creates the model's encoders.
        similarity: The model's similarity function.
        texts: The examples.
        class_indices: The class of each example, counted from 0, of shape [example_count].
    """

    def __init__(
        self, create_encoder: EncoderFactory, similarity: Similarity, texts: Sequence[str], class_indices: np.ndarray
    ) -> None:
        self._create_encoder = cache(create_encoder)
        self._similarity = similarity
        order = np.argsort(class_indices, kind="stable")
        self._class_indices = class_indices[order]
        self._class_sizes = np.bincount(class_indices)
        self._class_starts = self._class_sizes.cumsum() - self._class_sizes
        # Examples are the same kind of text as the inputs, so they take the same prompt.
        example_chunks = _iter_embeddings(self._create_encoder, similarity, Documents.from_texts(texts), "query")
        example_embeddings = np.concatenate(list(example_chunks))[order]
        self._class_sums = np.add.reduceat(example_embeddings, self._class_starts)
        centroids = self._compute_centroids(self._class_sums, self._class_sizes)
        self._target_embeddings = np.concatenate([centroids, example_embeddings])

    def __call__(self, inputs: Documents) -> Iterator[np.ndarray]:
        """Yield the scores [class_count] of each input."""
        for chunk in _iter_embeddings(self._create_encoder, self._similarity, inputs, "query"):
            yield from map(self._combine_scores, iter_similarity_rows(chunk, self._target_embeddings, self._similarity))

    def calibrate_threshold(self) -> float:
        """Find the score that about 95% of correct predictions reach, by leave-one-out cross-validation.

        Raises:
            SimCSEError: Too few examples are classified correctly by the others to estimate that score.
        """
        scores = sorted(self._iter_correct_held_out_scores())
        if len(scores) < MIN_CALIBRATION_COUNT:
            raise SimCSEError(
                f"--threshold auto requires {MIN_CALIBRATION_COUNT} examples that the other examples classify "
                f"correctly, but there are {len(scores)}: add examples to each label, or pass a number or none"
            )
        # As in conformal prediction, a new score is below the k-th lowest of n with probability k / (n + 1).
        rank = max(1, int(_FALSE_REJECTION_RATE * (len(scores) + 1)))
        return scores[rank - 1]

    def _iter_correct_held_out_scores(self) -> Iterator[float]:
        """Score each example as if it were absent, and yield the best score if it belongs to the example's class."""
        class_count = len(self._class_sizes)
        example_indices = np.flatnonzero(self._class_sizes[self._class_indices] > 1)
        example_indices = example_indices[:: 1 + len(example_indices) // _MAX_CALIBRATION_COUNT]
        class_indices = self._class_indices[example_indices]
        embeddings = self._target_embeddings[class_count + example_indices]
        centroids = self._compute_centroids(
            self._class_sums[class_indices] - embeddings, self._class_sizes[class_indices] - 1
        )
        for row, similarities in enumerate(iter_similarity_rows(embeddings, self._target_embeddings, self._similarity)):
            (centroid_similarity,) = iter_similarity_rows(embeddings[[row]], centroids[[row]], self._similarity)
            similarities[class_indices[row]] = centroid_similarity.item()
            similarities[class_count + example_indices[row]] = -np.inf
            scores = self._combine_scores(similarities)
            if scores.argmax() == class_indices[row]:
                yield float(scores.max())

    def _compute_centroids(self, embedding_sums: np.ndarray, class_sizes: np.ndarray) -> np.ndarray:
        centroids = embedding_sums / class_sizes[:, None].astype(np.float32)
        return normalize_embeddings(centroids) if self._similarity == "cosine" else centroids

    def _combine_scores(self, similarities: np.ndarray) -> np.ndarray:
        """Reduce the similarities [class_count + example_count] to the targets to scores [class_count]."""
        class_count = len(self._class_sizes)
        return (similarities[:class_count] + np.maximum.reduceat(similarities[class_count:], self._class_starts)) / 2


def _iter_embeddings(
    create_encoder: EncoderFactory, similarity: Similarity, documents: Documents, role: str
) -> Iterator[np.ndarray]:
    encoder = create_encoder(role=role, are_images=documents.are_images)
    return documents.iter_embeddings(encoder, normalize=similarity == "cosine")
