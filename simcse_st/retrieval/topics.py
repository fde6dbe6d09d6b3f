"""The topics of a corpus, which `cluster` and the report share: clusters with keywords and examples."""

from dataclasses import dataclass

import numpy as np
import regex
from icu4py.breakers import WordBreaker
from sklearn.feature_extraction.text import CountVectorizer

from simcse_st.retrieval.clustering import cluster_embeddings

MAX_KEYWORD_COUNT = 6
MAX_KEYWORD_LENGTH = 30
MAX_EXAMPLE_COUNT = 3
_WORD_CHARACTER_PATTERN = regex.compile(r"[\p{L}\p{N}\p{So}]")  # So covers emoji


@dataclass(frozen=True)
class Topic:
    """A cluster of texts.

    Attributes:
        size: The number of texts.
        keywords: The words that best distinguish the cluster from the corpus.
        examples: The texts that are nearest to the centroid.
    """

    size: int
    keywords: list[str]
    examples: list[str]


def find_topics(
    texts: list[str], embeddings: np.ndarray, cluster_count: int | None = None
) -> tuple[list[Topic], np.ndarray]:
    """Cluster texts, and describe each cluster.

    Args:
        texts: The distinct texts of the corpus.
        embeddings: Normalized embeddings of shape [text_count, embedding_dim].
        cluster_count: The number of topics. By default it is estimated.

    Returns:
        The topics in descending order of size, and each text's index into that list.
    """
    topic_indices = cluster_embeddings(embeddings, cluster_count)
    vectorizer = CountVectorizer(binary=True, analyzer=_split_words)
    term_matrix = vectorizer.fit_transform(texts)
    vocabulary = vectorizer.get_feature_names_out()
    corpus_frequencies = np.asarray(term_matrix.mean(0)).ravel()

    topics = []
    for topic_index in np.unique(topic_indices):
        member_indices = np.flatnonzero(topic_indices == topic_index)
        topic_frequencies = np.asarray(term_matrix[member_indices].mean(0)).ravel()
        keywords = _select_keywords(vocabulary, topic_frequencies, corpus_frequencies)
        centroid = embeddings[member_indices].mean(0)
        centroid_order = np.argsort(-embeddings[member_indices] @ centroid)
        examples = [texts[index] for index in member_indices[centroid_order[:MAX_EXAMPLE_COUNT]]]
        topics.append(Topic(len(member_indices), keywords, examples))
    return topics, topic_indices


def _select_keywords(
    vocabulary: np.ndarray, topic_frequencies: np.ndarray, corpus_frequencies: np.ndarray
) -> list[str]:
    """Return the words that are frequent in a topic and rarer in the corpus, which requires no stop word list."""
    weights = topic_frequencies * np.log(np.maximum(topic_frequencies / corpus_frequencies, 1)) ** 2
    top_indices = np.argsort(-weights)[:MAX_KEYWORD_COUNT]
    return [vocabulary[index][:MAX_KEYWORD_LENGTH] for index in top_indices if weights[index] > 1e-9]


def _split_words(text: str) -> list[str]:
    """Return the lower-case words of `text`. ICU has dictionaries for the scripts that are written without spaces."""
    segments = WordBreaker(text.lower(), "und")
    # A text of only punctuation counts as one word, so that the vocabulary is never empty.
    return [segment for segment in segments if _WORD_CHARACTER_PATTERN.search(segment)] or [text]
