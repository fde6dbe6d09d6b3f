"""Ids, `keep` columns and directories in `read_documents`."""

import json
import logging
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from simcse_st.data.readers import read_documents, read_sentences
from simcse_st.errors import SimCSEError

CASES_DIRECTORY = Path(__file__).parents[1] / "fixtures/cases"
TEXTS = [f"My card number {number} has not arrived." for number in range(6)]


def write_table(path, header, ids, texts=TEXTS):
    lines = [f"{row_id},{text}" for row_id, text in zip(ids, texts, strict=True)]
    path.write_text("\n".join(filter(None, [header, *lines])))
    return path


def test_read_documents_returns_ids_of_blank_records(tmp_path):
    path = tmp_path / "tickets.csv"
    path.write_text("id,text\nT1,The card is lost.\nT2,\n,\nT3,  \nT4,The parcel is late.\n")
    documents = read_documents(path)
    assert list(documents.table["id"]) == ["T1", "T4"]
    assert documents.blank_ids == ("T2", "T3")


def test_read_documents_returns_ids_of_blank_files(tmp_path):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "full.txt").write_text("The card is lost.")
    (tmp_path / "spaces.md").write_text(" \n\n")
    assert read_documents(tmp_path).blank_ids == ("empty.txt", "spaces.md")


@pytest.mark.parametrize(
    ("name", "expected_ids"),
    [("id_repeated_row.csv", ["3", "1", "1", "2"]), ("collection.tsv", ["7310", "88", "1", "40522", "903"])],
)
def test_read_documents_keeps_ids_of_case_file(name, expected_ids):
    documents = read_documents(CASES_DIRECTORY / name)
    assert documents.has_ids
    assert documents.table["id"][:] == expected_ids


def test_read_documents_missing_id_error_suggests_row_numbers():
    with pytest.raises(SimCSEError, match=r"line 3: the id is missing.*--columns none TEXT"):
        read_documents(CASES_DIRECTORY / "id_one_blank.csv")
    documents = read_documents(CASES_DIRECTORY / "id_one_blank.csv", columns=["none", "Description"])
    assert not documents.has_ids
    assert documents.table["id"][:] == ["1", "2", "3"]


@pytest.mark.parametrize("columns", [[], ["2"]])
@pytest.mark.parametrize("header", ["id,text", "Issue key,text", "Order ID,text", "#,text", "pid,text", ""])
@pytest.mark.parametrize("prefix", ["", "T-"])
def test_read_documents_never_replaces_ids_with_row_numbers(tmp_path, header, prefix, columns):
    path = tmp_path / "tickets.csv"
    ids = [f"{prefix}{number}" for number in (50, 4, 31, 2, 17, 9)]
    assert read_documents(write_table(path, header, ids), columns=columns).table["id"][:] == ids

    write_table(path, header, [*ids, ids[1]], [*TEXTS, TEXTS[1]])
    assert read_documents(path, columns=columns).table["id"][:] == [*ids, ids[1]]

    write_table(path, header, [*ids[:5], ids[0]])
    with pytest.raises(SimCSEError, match=f"'{ids[0]}' has different texts.*--columns none TEXT"):
        read_documents(path, columns=columns)

    first_line_number = 2 if header else 1
    for index in 0, 3, 5:
        write_table(path, header, [*ids[:index], "", *ids[index + 1 :]])
        with pytest.raises(SimCSEError, match=f"line {first_line_number + index}: the id is missing"):
            read_documents(path, columns=columns)


def test_read_documents_distinguishes_headerless_slugs_from_labels(tmp_path):
    slugs = ["refunds", "opening-hours", "gift_cards", "lids", "shipping", "returns"]
    assert read_documents(write_table(tmp_path / "a.csv", "", slugs)).table["id"][:] == slugs
    assert not read_documents(write_table(tmp_path / "a.csv", "", [0, 1, 1, 0, 1, 0])).has_ids


@pytest.mark.parametrize(
    ("header", "template", "message"),
    [("Order ID,Parcel ID,text", "1{0},2{0},{1}", "'Order ID' and 'Parcel ID'"), ("", "{1},7{0}", "2")],
)
def test_read_documents_rejects_ambiguous_id_column(tmp_path, header, template, message):
    lines = [template.format(index, text) for index, text in enumerate(TEXTS)]
    path = tmp_path / "a.csv"
    path.write_text("\n".join([header, *lines]))
    with pytest.raises(SimCSEError, match=f"ambiguous .candidates?: {message}"):
        read_documents(path)


def test_read_documents_counts_unread_files_by_extension(tmp_path, caplog):
    for name in "a.odt", "b.ODT", "c.pptx", "Makefile", "Dr. Lee notes", ".hidden.txt":
        (tmp_path / name).write_text("Not read.")
    with pytest.raises(
        SimCSEError, match=r"only 2 \.odt files, 2 files without an extension, 1 \.pptx files, 1 hidden"
    ):
        read_documents(tmp_path)
    (tmp_path / "read.md").write_text("The card is lost.")
    (tmp_path / "broken.txt").symlink_to("absent.txt")
    expected = {".odt files": 2, "files without an extension": 2, ".pptx files": 1, "hidden files": 1}
    expected["broken links or special files"] = 1
    with caplog.at_level(logging.INFO):
        assert read_documents(tmp_path).info.skipped == expected
    assert "skipped 2 .odt files" in caplog.text
    assert read_sentences(tmp_path).info.skipped == expected


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_read_documents_keeps_lists_as_json_and_booleans_in_lowercase(tmp_path, suffix):
    frame = pd.DataFrame({"text": TEXTS[:3], "tags": [["café", 'a "b", c'], [], ["x"]], "open": [True, False, None]})
    path = tmp_path / f"tickets{suffix}"
    path.write_bytes(
        frame.to_parquet() if suffix == ".parquet" else frame.to_json(orient="records", lines=True).encode()
    )
    table = read_documents(path, keep=["tags", "open"]).table
    assert list(map(json.loads, table["keep:tags"])) == frame["tags"].tolist()
    assert table["keep:open"][:] == ["true", "false", ""]


def test_read_documents_keeps_workbook_booleans_in_lowercase(tmp_path):
    workbook = openpyxl.Workbook()
    for row in ["text", "open"], [TEXTS[0], True], [TEXTS[1], False], [TEXTS[2], "True"]:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert read_documents(tmp_path / "a.xlsx", keep=["open"]).table["keep:open"][:] == ["true", "false", "True"]
