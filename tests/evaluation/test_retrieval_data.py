"""Every supported layout of queries and documents gives the same judgments."""

import json

import pandas as pd
import pytest
from datasets import Dataset
from factories import write_jsonl

from simcse_st.errors import SimCSEError
from simcse_st.evaluation.retrieval_data import CorpusBuilder
from simcse_st.recipes import SAMPLE_DIRECTORY

QUERY = "How do I get a refund?"
GOOD = "Send the item back within a month."
BAD = "We open at nine on weekdays."
OTHER = "Delivery takes three working days."
LAYOUTS = {
    "triplet": [{"question": QUERY, "answer": GOOD, "negative": BAD}],
    "n-tuple": [{"anchor": QUERY, "positive": GOOD, "negative_1": BAD, "negative_2": "", "scores": [0.9, 0.2]}],
    "labeled-pair": [{"query": QUERY, "answer": GOOD, "label": 1}, {"query": QUERY, "answer": BAD, "label": 0}],
    "graded-pair": [{"query": QUERY, "passage": BAD, "score": 0}, {"query": QUERY, "passage": GOOD, "score": 1}],
    "scored-pair": [{"query": QUERY, "answer": BAD, "score": 0.2}, {"query": QUERY, "answer": GOOD, "score": 0.9}],
    "labeled-list": [{"query": QUERY, "answer": [GOOD, BAD], "labels": [1, 0]}],
    "scored-list": [{"query": QUERY, "answer": [GOOD, BAD], "scores": [0.9, 0.2]}],
    "flag-embedding": [{"query": QUERY, "pos": [GOOD], "neg": [BAD], "pos_scores": [0.9], "neg_scores": [0.2]}],
    "tevatron": [
        {
            "query_id": "7",
            "query": QUERY,
            "positive_passages": [{"docid": "a", "title": "", "text": GOOD}],
            "negative_passages": [{"docid": "b", "title": "", "text": BAD}],
        }
    ],
    "tevatron-ids": [{"query_text": QUERY, "positive_document_ids": ["a"], "negative_document_ids": ["b"]}],
}


@pytest.fixture
def corpus_path(tmp_path):
    rows = [{"id": name, "text": text} for name, text in {"c": OTHER, "a": GOOD, "b": BAD}.items()]
    return write_jsonl(tmp_path / "corpus.jsonl", rows)


def read_query(path, corpus=None, **options):
    """Return the only query's text, its grades and teacher scores by document text, and the corpus."""
    builder = CorpusBuilder(corpus, (), None)
    (query,) = builder.read_queries(path, "train", **options).queries
    texts = builder.build_table()[0]["text"][:]
    grades = {texts[index]: grade for index, grade in query.grades.items()}
    return query.text, grades, {texts[index]: score for index, score in query.teacher_scores.items()}, texts


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_judgments(layout, tmp_path, corpus_path):
    rows = LAYOUTS[layout]
    paths = [write_jsonl(tmp_path / "rows.jsonl", rows)]
    if layout != "tevatron":
        paths.append(tmp_path / "rows.csv")
        pd.DataFrame(rows).to_csv(paths[-1], index=False)
    has_scores = layout in ("n-tuple", "scored-pair", "scored-list", "flag-embedding")
    expected_scores = {GOOD: 0.9, BAD: 0.2} if has_scores else {}
    for path in paths:
        assert read_query(path, corpus_path) == (QUERY, {GOOD: 1, BAD: 0}, expected_scores, [OTHER, GOOD, BAD])


def test_llama_index_file_contributes_its_unjudged_documents(tmp_path):
    document = {"queries": {"q": QUERY}, "corpus": {"a": GOOD, "c": OTHER}, "relevant_docs": {"q": ["a"]}}
    (tmp_path / "qa.json").write_text(json.dumps(document))
    assert read_query(tmp_path / "qa.json") == (QUERY, {GOOD: 1}, {}, [GOOD, OTHER])


def test_columns_select_roles_by_position(tmp_path):
    Dataset.from_list([{"x": 2, "y": GOOD, "z": QUERY}]).to_parquet(tmp_path / "rows.parquet")
    assert read_query(tmp_path / "rows.parquet", columns=["z", "y", "x"])[:2] == (QUERY, {GOOD: 2})


def test_sources_of_documents_have_no_queries(corpus_path):
    for path in (corpus_path, SAMPLE_DIRECTORY / "sentences.txt"):
        assert CorpusBuilder(None, (), None).read_queries(path, "train") is None


@pytest.mark.parametrize(
    ("row", "has_corpus", "expected_message"),
    [
        ({"question": QUERY, "document": "z"}, True, "1 documents that --corpus corpus.jsonl lacks, such as 'z'"),
        ({"question": QUERY, "doc_id": "a"}, False, "'doc_id' of rows.jsonl holds document ids"),
        ({"prompt": QUERY, "document": "a"}, True, "cannot detect the query column"),
        ({"question": QUERY}, True, "no column names the relevant document of each 'question'"),
        ({"query": QUERY, "answer": GOOD, "label": 0}, False, "marks no document as relevant"),
        ({"query": QUERY, "pos": [GOOD], "neg": [BAD], "scores": [1.5]}, False, "has 1 scores for 2 documents"),
    ],
)
def test_unusable_rows_are_refused(row, has_corpus, expected_message, tmp_path, corpus_path):
    with pytest.raises(SimCSEError, match=expected_message):
        read_query(write_jsonl(tmp_path / "rows.jsonl", [row]), corpus_path if has_corpus else None)
