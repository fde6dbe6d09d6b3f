"""The nearest-neighbor graph of a corpus, and label propagation over it."""

import numpy as np
from scipy import sparse, special
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.kernel_ridge import KernelRidge

from simcse_st.similarity import find_top_k, normalize_embeddings

CANDIDATE_COUNT = 30  # Neighbors that are retrieved by embedding, before lexical reranking.
_LEXICAL_WEIGHT = 0.25  # Word overlap separates similar texts that the base model confuses.
_MAX_CLASSIFIER_EXAMPLES = 3000  # Fitting kernel ridge regression takes cubic time.
_CLASS_GAMMA = 0.75  # Of the wide RBF kernel, which selects a class.
_COVERAGE_GAMMA = 2.0  # Of the narrow RBF kernel, which tests whether any class applies.
_COVERAGE_THRESHOLD = 0.33  # The coverage score is 1 at a labeled text, and 0 far from all of them.
_LOGIT_SCALE = 50.0
_PREDICTION_BATCH_SIZE = 2000
_SMOOTHING_ITERATIONS = 10


def find_nearest_neighbors(embeddings: np.ndarray, texts: list[str]) -> np.ndarray:
    """Retrieve each text's nearest neighbors by embedding, and rerank them with TF-IDF.

    Args:
        embeddings: The embeddings of `texts` [text_count, dimension].
        texts: The corpus.

    Returns:
        Row indices [text_count, CANDIDATE_COUNT], by descending weighted sum of the embedding and TF-IDF cosines.
    """
    cosines, neighbor_indices = find_top_k(embeddings, embeddings, CANDIDATE_COUNT, exclude_self=True)
    vectorizer = HashingVectorizer(token_pattern=r"\w+", ngram_range=(1, 2), alternate_sign=False, norm=None)
    tfidf = TfidfTransformer(sublinear_tf=True).fit_transform(vectorizer.transform(texts))
    lexical_cosines = np.hstack(
        [np.asarray(tfidf.multiply(tfidf[column]).sum(axis=1)) for column in neighbor_indices.T]
    )
    scores = (1 - _LEXICAL_WEIGHT) * cosines + _LEXICAL_WEIGHT * lexical_cosines
    order = np.argsort(-scores, axis=1, kind="stable")
    return np.take_along_axis(neighbor_indices, order, axis=1)


def propagate_labels(
    embeddings: np.ndarray, neighbor_indices: np.ndarray, labeled_indices: np.ndarray, class_ids: np.ndarray
) -> np.ndarray:
    """Predict class probabilities for every text from a few labeled ones.

    A classifier is fitted to embeddings that are smoothed over the neighbor graph, and its scores are smoothed again.

    Args:
        embeddings: The embeddings of the corpus [text_count, dimension].
        neighbor_indices: Each text's neighbors, nearest first [text_count, neighbor_count].
        labeled_indices: The row of each labeled text [label_count]. A row may occur with several classes.
        class_ids: The class of each labeled text, counted from 0 [label_count].

    Returns:
        Probabilities [text_count, class_count]. The labels may cover only some of the corpus's topics, so the
        probabilities of a text that is far from every labeled text sum to about 0.
    """
    adjacency = _build_normalized_adjacency(neighbor_indices)
    features = normalize_embeddings(_diffuse_scores(adjacency, normalize_embeddings(embeddings), alpha=0.8))
    one_hot_labels = np.eye(class_ids.max() + 1, dtype=np.float32)[class_ids]
    example_indices = _interleave_classes(class_ids)[:_MAX_CLASSIFIER_EXAMPLES]

    def predict_scores(gamma: float) -> np.ndarray:
        classifier = KernelRidge(alpha=0.1, kernel="rbf", gamma=gamma)
        classifier.fit(features[labeled_indices[example_indices]], one_hot_labels[example_indices])
        batches = np.array_split(features, len(features) // _PREDICTION_BATCH_SIZE + 1)
        scores = np.concatenate([classifier.predict(batch) for batch in batches])
        return _diffuse_scores(adjacency, scores, alpha=0.5)

    coverage_scores = predict_scores(_COVERAGE_GAMMA).max(axis=1, keepdims=True)
    # If few texts score below the threshold, the labels cover the corpus, and even those texts belong to some class.
    uncovered_fraction = float(np.mean(coverage_scores < _COVERAGE_THRESHOLD))
    threshold = min(_COVERAGE_THRESHOLD, uncovered_fraction)
    coverage_probabilities = special.expit(_LOGIT_SCALE * (coverage_scores - threshold))
    probabilities = coverage_probabilities * special.softmax(_LOGIT_SCALE * predict_scores(_CLASS_GAMMA), axis=1)
    probabilities[labeled_indices] = 0
    np.add.at(probabilities, labeled_indices, one_hot_labels)  # A text may have several labels.
    return probabilities / np.maximum(probabilities.sum(axis=1, keepdims=True), 1)


def _build_normalized_adjacency(neighbor_indices: np.ndarray) -> sparse.csr_array:
    """Return the symmetric, degree-normalized adjacency matrix, in which the k-th nearest neighbor has weight 1 / k."""
    text_count, neighbor_count = neighbor_indices.shape
    weights = np.tile(1 / np.arange(1, neighbor_count + 1, dtype=np.float32), text_count)
    row_offsets = np.arange(text_count + 1) * neighbor_count
    adjacency = sparse.csr_array((weights, neighbor_indices.ravel(), row_offsets), shape=(text_count, text_count))
    adjacency = adjacency + adjacency.T
    inverse_sqrt_degrees = sparse.diags_array(adjacency.sum(axis=1) ** -0.5)
    return (inverse_sqrt_degrees @ adjacency @ inverse_sqrt_degrees).tocsr()


def _diffuse_scores(adjacency: sparse.csr_array, values: np.ndarray, alpha: float) -> np.ndarray:
    """Apply label spreading (Zhou et al., 2004) to arbitrary values. `alpha` is the weight of the neighbors."""
    smoothed_values = values
    for _ in range(_SMOOTHING_ITERATIONS):
        smoothed_values = alpha * (adjacency @ smoothed_values) + (1 - alpha) * values
    return smoothed_values


def _interleave_classes(class_ids: np.ndarray) -> np.ndarray:
    """Return a permutation that takes rows from the classes in round-robin order."""
    order = np.argsort(class_ids, kind="stable")
    sorted_class_ids = class_ids[order]
    ranks_within_class = np.arange(len(order)) - np.searchsorted(sorted_class_ids, sorted_class_ids)
    return order[np.argsort(ranks_within_class, kind="stable")]
