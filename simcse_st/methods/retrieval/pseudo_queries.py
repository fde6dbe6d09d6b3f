"""Pseudo-queries: sentences and spans of a corpus, which stand in for the queries that nobody wrote."""

import re

import numpy as np

from simcse_st.retrieval.passage_index import PassageIndex

_SENTENCE_BOUNDARY_PATTERN = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\s*\n\s*")
# In a script without word spacing, a word is about two characters.
_UNSPACED_CHARACTERS = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD_PATTERN = re.compile(rf"[{_UNSPACED_CHARACTERS}]{{1,2}}|[^\s{_UNSPACED_CHARACTERS}]+")
_MIN_WORD_COUNT = 4
_MAX_SENTENCE_WORD_COUNT = 26
_MAX_SPAN_WORD_COUNT = 12
_FIRST_SENTENCE_PROBABILITY = 0.3  # the first sentence is often a title
_WHOLE_SENTENCE_PROBABILITY = 0.5


def sample_pseudo_queries(index: PassageIndex, count: int, seed: int) -> tuple[list[str], np.ndarray]:
    """Draw pseudo-queries from the passages, each of which is used once before any is used again.

    Returns:
        The texts, and the row of the passage that each came from.
    """
    rng = np.random.default_rng(seed)
    source_rows = np.sort(np.resize(rng.permutation(len(index.passage_documents)), count))
    return [_sample_span(passage, rng) for passage in index.read_passages(source_rows)], source_rows


def _sample_span(passage: str, rng: np.random.Generator) -> str:
    sentences = _SENTENCE_BOUNDARY_PATTERN.split(passage)
    sentences = [text for text in sentences if len(_WORD_PATTERN.findall(text)) >= _MIN_WORD_COUNT] or [passage]
    sentence = sentences[0 if rng.random() < _FIRST_SENTENCE_PROBABILITY else rng.integers(len(sentences))]
    words = list(_WORD_PATTERN.finditer(sentence))
    if not words or (len(words) <= _MAX_SENTENCE_WORD_COUNT and rng.random() < _WHOLE_SENTENCE_PROBABILITY):
        return sentence
    word_count = min(len(words), int(rng.integers(_MIN_WORD_COUNT, _MAX_SPAN_WORD_COUNT + 1)))
    start = rng.integers(len(words) - word_count + 1)
    return sentence[words[start].start() : words[start + word_count - 1].end()]
