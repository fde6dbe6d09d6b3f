"""A synthetic corpus of short messages on a few topics, and a metric of how well a model separates the topics."""

import re

import numpy as np
import pandas as pd
from factories import SENTENCES
from sentence_transformers import SentenceTransformer
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity

TOPIC_COUNT = 6
WORDS_PER_TOPIC = 8
VOCABULARY = sorted(set(re.findall(r" ([a-z]{4,})(?= )", " ".join(SENTENCES[:150]))))
SHARED_WORDS = VOCABULARY[-30:]


def build_messages(message_count, seed=0):
    """Return a table of texts and labels. Each text has four words of its topic and three that all topics share."""
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(message_count):
        topic_id = index % TOPIC_COUNT
        topic_words = VOCABULARY[WORDS_PER_TOPIC * topic_id : WORDS_PER_TOPIC * (topic_id + 1)]
        words = [*rng.choice(topic_words, 4), *rng.choice(SHARED_WORDS, 3)]
        rows.append({"text": " ".join(words), "label": f"topic {topic_id}"})
    return pd.DataFrame(rows)


def compute_mean_average_precision(model_path):
    """Return the mean average precision of retrieving messages of the same topic, on unseen messages."""
    messages = build_messages(120, seed=9)
    cosines = cosine_similarity(SentenceTransformer(model_path).encode(list(messages.text)))
    labels = messages.label.to_numpy()
    average_precisions = []
    for query_index, query_label in enumerate(labels):
        is_candidate = np.arange(len(labels)) != query_index
        is_relevant = labels[is_candidate] == query_label
        average_precisions.append(average_precision_score(is_relevant, cosines[query_index, is_candidate]))
    return np.mean(average_precisions)
