"""JSON layouts, nested fields, and the formats of hard negative miners."""

import json
import logging
from pathlib import Path

import pandas as pd
import pytest

from simcse_st.data.readers import has_class_labels, read_documents, read_labeled_texts, read_pairs, read_sentences
from simcse_st.errors import SimCSEError

CASES_DIRECTORY = Path(__file__).parents[2] / "fixtures/cases"
TEXTS = ["My card has not arrived yet.", "I was charged twice today.", "Where is my refund?"]
REFUND_PAIR = ("How long does a refund take?", "Refunds take five working days.")
SHOP_PAIR = ("When does the shop open?", "The shop opens at nine.")


def get_row_tuples(rows):
    return [tuple(row.values()) for row in rows.table.to_list()]


def write_json(directory, document):
    (directory / "data.json").write_text(json.dumps(document))
    return directory / "data.json"


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_read_pairs_counts_extra_negatives_positives_and_scores(tmp_path, caplog, suffix):
    records = [
        {"query": query, "answer": answer, "positive_2": "Another answer."}
        | {f"negative_{number}": text for number, text in enumerate(TEXTS, 1)}
        | {"scores": [0.9, 0.3, 0.2, 0.1]}
        for query, answer in (REFUND_PAIR, SHOP_PAIR)
    ]
    frame = pd.DataFrame(records)
    path = tmp_path / f"mined{suffix}"
    path.write_text(frame.to_csv(index=False) if suffix == ".csv" else frame.to_json(orient="records", lines=True))
    with caplog.at_level(logging.INFO):
        rows = read_pairs(path)
    assert get_row_tuples(rows) == [(*REFUND_PAIR, TEXTS[0]), (*SHOP_PAIR, TEXTS[0])]
    assert rows.info.skipped == {"positives after the first": 2, "negatives after the first": 4, "scores": 8}
    assert "4 negatives after the first" in caplog.text
    assert read_sentences(path).info.skipped["negatives after the first"] == 4


def test_read_pairs_parses_tevatron_passages():
    assert not has_class_labels(CASES_DIRECTORY / "tevatron.jsonl")
    assert get_row_tuples(read_pairs(CASES_DIRECTORY / "tevatron.jsonl")) == [
        (*REFUND_PAIR, SHOP_PAIR[1]),
        (*SHOP_PAIR, REFUND_PAIR[1]),
    ]


def test_read_pairs_dpr_prefers_hard_negatives(tmp_path):
    passages = [{"title": "Cards", "text": text} for text in TEXTS]
    record = {"question": "Where is it?", "positive_ctxs": passages[:2], "negative_ctxs": passages[1:2]}
    rows = read_pairs(write_json(tmp_path, [record | {"hard_negative_ctxs": passages[2:]}]))
    assert get_row_tuples(rows) == [("Where is it?", f"Cards {TEXTS[0]}", f"Cards {TEXTS[2]}")]
    assert rows.info.skipped == {"positives after the first": 1, "negatives after the first": 1}


def test_readers_parse_llama_index_dataset(tmp_path):
    path = CASES_DIRECTORY / "llamaindex.json"
    assert not has_class_labels(path)
    assert get_row_tuples(read_pairs(path)) == [(*REFUND_PAIR, ""), (*SHOP_PAIR, "")]
    assert get_row_tuples(read_documents(path)) == [("p1", REFUND_PAIR[1]), ("p2", SHOP_PAIR[1])]
    with pytest.raises(SimCSEError, match="'p9' for query 'qa', but corpus has no such id"):
        read_pairs(write_json(tmp_path, json.loads(path.read_text()) | {"relevant_docs": {"qa": ["p9"]}}))


def test_read_labeled_texts_selects_json_split():
    path = CASES_DIRECTORY / "splits.json"
    assert has_class_labels(path)
    train_rows = read_labeled_texts(path)
    assert train_rows.table["label"][:] == ["delivery", "billing", "delivery"]
    assert train_rows.info.skipped == {"under other keys": 2}
    expected = [("my bill is wrong", "billing"), ("no parcel yet", "delivery")]
    assert get_row_tuples(read_labeled_texts(path, split="test", columns=["1", "2"])) == expected
    for reader, split in (read_labeled_texts, "validation"), (read_documents, "train"):
        with pytest.raises(SimCSEError, match=r"'train' \(3 items\), 'test' \(2 items\): .*--columns key:NAME"):
            reader(path, split=split)
    assert get_row_tuples(read_labeled_texts(path, split="validation", columns=["key:test", "1", "2"])) == expected


def test_read_documents_json_key_selects_list(tmp_path):
    document = {"tickets": [{"text": TEXTS[0]}], "replies": [{"text": TEXTS[1]}]}
    assert read_documents(write_json(tmp_path, document), columns=["key:replies"]).table["text"][:] == TEXTS[1:2]


@pytest.mark.parametrize(("name", "id_prefix"), [("keyed.json", "T-"), ("nested.json", "")])
def test_read_documents_parses_keyed_and_nested_case_files(name, id_prefix):
    documents = read_documents(CASES_DIRECTORY / name)
    assert documents.table["id"][:] == [f"{id_prefix}{number}" for number in range(4)]
    assert documents.table["text"][2:] == ["我的信用卡丢了，请帮忙。", "My transfer has been pending\nfor a week."]


TEXTS_BY_ID = {f"T-{index}": text for index, text in enumerate(TEXTS)}


@pytest.mark.parametrize(
    "document",
    [
        TEXTS_BY_ID,
        {key: {"body": text, "comments": [{"author": "Ann"}]} for key, text in TEXTS_BY_ID.items()},
        {"hits": {"total": 3, "hits": [{"_id": key, "_source": {"text": text}} for key, text in TEXTS_BY_ID.items()]}},
        {"data": [{"id": key, "attributes": {"body": text}} for key, text in TEXTS_BY_ID.items()]},
        [{"key": key, "fields": {"summary": text, "status": {"id": key[2:]}}} for key, text in TEXTS_BY_ID.items()],
        [{"id": key, "text": text, "fields": {"title": "Not part of it"}} for key, text in TEXTS_BY_ID.items()],
    ],
)
def test_read_documents_parses_keyed_and_nested_layouts(tmp_path, document):
    assert get_row_tuples(read_documents(write_json(tmp_path, document))) == list(TEXTS_BY_ID.items())


def test_read_documents_finds_nested_field_by_dotted_name(tmp_path):
    records = [{"text": text, "meta": {"author": {"name": f"Ann {index}"}}} for index, text in enumerate(TEXTS)]
    pd.DataFrame(records).to_parquet(tmp_path / "a.parquet")
    for path in write_json(tmp_path, records), tmp_path / "a.parquet":
        table = read_documents(path, keep=["meta.author.name"]).table
        assert table["keep:meta.author.name"][:] == ["Ann 0", "Ann 1", "Ann 2"]


def test_read_labeled_texts_parses_texts_keyed_by_class(tmp_path):
    rows = read_labeled_texts(write_json(tmp_path, {"delivery": TEXTS[:1], "billing": TEXTS[1:]}))
    assert get_row_tuples(rows) == list(zip(TEXTS, ["delivery", "billing", "billing"], strict=True))
