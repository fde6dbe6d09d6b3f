"""Spelling variants, placeholders and multi-label cells in `read_labeled_texts`."""

import json
import logging

import pytest

from simcse_st.data.readers import read_labeled_texts
from simcse_st.errors import SimCSEError


@pytest.fixture
def read_labels(tmp_path):
    def write_and_read_labels(labels):
        records = [{"text": f"This is message {index}.", "label": label} for index, label in enumerate(labels)]
        (tmp_path / "labels.json").write_text(json.dumps(records))
        return read_labeled_texts(tmp_path / "labels.json", columns=["text", "label"])

    return write_and_read_labels


@pytest.mark.parametrize(
    "spellings",
    [
        ["card lost", "card  lost", "card_lost", "Card-Lost", "CardLost", "card\xa0lost", "card lost\u200b"],
        ["1", "1.0", "1.00", 1, 1.0],
        ["tier 2", "Tier_2"],
        ["billing", ["billing"]],
    ],
)
def test_read_labeled_texts_merges_spelling_variants(read_labels, spellings):
    assert read_labels([*spellings, "other"]).table["label"][:] == [spellings[0]] * len(spellings) + ["other"]


@pytest.mark.parametrize(
    "labels",
    [
        ["1", "-1", "10", "1.1", "1.10", "01", "1-2", "12", "1 2"],
        ["A", "A-", "A+", "C#", "C++", "C"],
        ["EU", "NA", "APAC"],
        ["+", "-"],
        ["none", "unknown", "other", "reverted_card_payment?"],
        ["Hardware", "Hardware/Printer", "I/O"],
    ],
)
def test_read_labeled_texts_keeps_distinct_classes(read_labels, labels):
    assert read_labels(labels).table["label"][:] == labels


def test_read_labeled_texts_skips_placeholders(read_labels):
    placeholders = ["N/A", "n/a", "n.a.", "NA", "?", "???", "-", "#N/A", "#REF!", "NULL", "nan", "[]", [], None]
    rows = read_labels(["billing", "login", *placeholders])
    assert rows.table["label"][:] == ["billing", "login"]
    assert rows.info.skipped == {"without a label": len(placeholders)}


@pytest.mark.parametrize(
    "label",
    [
        *("billing, refund", "Refund;Billing", "billing|other", "other, refund", "billing\nrefund"),
        *("billing/refund", "billing + refund", "['one', 'two']", ["one", "two"]),
    ],
)
def test_read_labeled_texts_rejects_several_labels_in_cell(read_labels, label):
    with pytest.raises(SimCSEError, match=r"item 3: .* contains several labels"):
        read_labels(["billing", "refund", label])


def test_read_labeled_texts_lists_class_names_with_separator(read_labels, caplog):
    labels = ["Shipping, returns and refunds", "Hardware, Printer", "Hardware, Laptop"]
    assert read_labels(labels).table["label"][:] == labels
    assert "read as one class: 'Shipping, returns and refunds', 'Hardware, Printer'" in caplog.text


def test_read_labeled_texts_logs_class_count_and_merged_spellings(read_labels, caplog):
    with caplog.at_level(logging.INFO):
        read_labels(["card lost", "card_lost", "billing", "login", "?"])
    assert "3 classes, 1 with merged spellings ('card lost' = 'card_lost'); skipped 1 without a label" in caplog.text
