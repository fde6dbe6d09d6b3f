"""Merged cells, spreadsheet errors, wrong extensions and the size limits of workbooks."""

import logging
import zipfile
from pathlib import Path

import openpyxl
import pytest

from simcse_st.data.formats import workbook_limits
from simcse_st.data.readers import read_documents, read_labeled_texts, read_pairs, read_sentences
from simcse_st.errors import SimCSEError

CASES_DIRECTORY = Path(__file__).parents[2] / "fixtures/cases"
TEXTS = [f"This is the customer message number {number}." for number in range(6)]
ODS_MIMETYPE = "application/vnd.oasis.opendocument.spreadsheet"


def write_xlsx(directory, rows, merged_ranges=(), **cells):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    for reference, value in cells.items():
        workbook.active[reference] = value
    workbook.save(directory / "book.xlsx")
    return directory / "book.xlsx"


def write_ods(directory, rows):
    """Write an ODS file from `rows`, which contains the XML attributes and the cells' XML of each row."""
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    body = "".join(f"<table:table-row {attributes}>{cells}</table:table-row>" for attributes, cells in rows)
    body = f'<office:spreadsheet><table:table table:name="Data">{body}</table:table></office:spreadsheet>'
    content = f"<office:document-content {namespaces}><office:body>{body}</office:body></office:document-content>"
    with zipfile.ZipFile(directory / "book.ods", "w") as archive:
        archive.writestr("mimetype", ODS_MIMETYPE)
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", content)
    return directory / "book.ods"


def format_ods_cell(text, attributes=""):
    return f'<table:table-cell office:value-type="string" {attributes}><text:p>{text}</text:p></table:table-cell>'


def test_read_labeled_texts_fills_merged_labels():
    table = read_labeled_texts(CASES_DIRECTORY / "merged.xlsx").table
    assert table["text"][:] == TEXTS
    assert table["label"][:] == ["delivery"] * 3 + ["billing"] * 3


def test_read_labeled_texts_fills_merged_labels_in_ods(tmp_path):
    rows = [("", format_ods_cell("label") + format_ods_cell("text"))]
    for label, first_text, second_text in ("delivery", *TEXTS[:2]), ("billing", *TEXTS[2:4]):
        rows.append(("", format_ods_cell(label, 'table:number-rows-spanned="2"') + format_ods_cell(first_text)))
        rows.append(("", "<table:covered-table-cell/>" + format_ods_cell(second_text)))
    # LibreOffice pads a formatted sheet with empty cells, which do not count toward the limit.
    rows.append(('table:number-rows-repeated="1048000"', '<table:table-cell table:number-columns-repeated="1024"/>'))
    assert read_labeled_texts(write_ods(tmp_path, rows)).table["label"][:] == ["delivery"] * 2 + ["billing"] * 2


def test_read_pairs_fills_merged_anchor_under_merged_title(tmp_path):
    rows = [["Questions"], ["anchor", "positive"], TEXTS[:2], [None, TEXTS[2]]]
    table = read_pairs(write_xlsx(tmp_path, rows, ["A1:B1", "A3:A4"])).table
    assert table["anchor"][:] == [TEXTS[0], TEXTS[0]]
    assert table["positive"][:] == TEXTS[1:3]


def test_read_documents_does_not_repeat_merged_header_or_record(tmp_path):
    rows = [["id", "text", "note"], [], [1, TEXTS[0], "called"], [None, None, "called again"], [2, TEXTS[1]]]
    path = write_xlsx(tmp_path, rows, ["A1:A2", "B1:B2", "A3:A4", "B3:B4"])
    assert read_documents(path).table.to_list() == [{"id": "1", "text": TEXTS[0]}, {"id": "2", "text": TEXTS[1]}]


def test_read_documents_reports_spreadsheet_error_code(caplog):
    with caplog.at_level(logging.INFO):
        documents = read_documents(CASES_DIRECTORY / "err.xlsx")
    assert documents.table["id"][:] == ["1001", "1003", "1004"]
    assert documents.info.skipped == {"cells with the spreadsheet error #NAME?": 1}
    assert documents.blank_ids == ()  # the text was not erased, so an index must not drop it
    assert "#NAME? (first at row 3)" in caplog.text


def test_read_labeled_texts_counts_errors_only_in_used_columns(tmp_path):
    rows = [["text", "label", "ratio"], [TEXTS[0], "a", "#DIV/0!"], [TEXTS[1], "#N/A", 1], [TEXTS[2], "b", 2]]
    assert read_labeled_texts(write_xlsx(tmp_path, rows)).info.skipped == {"cells with the spreadsheet error #N/A": 1}


@pytest.mark.parametrize("name", ["t.xls", "t.xlsm"])
def test_read_documents_parses_xls_and_xlsm(name):
    documents = read_documents(CASES_DIRECTORY / name)
    assert documents.table["id"][:] == ["1001", "1002", "1003", "1004"]
    assert documents.table["text"][1] == "Ich wurde zweimal belastet, größer."


def test_read_documents_parses_delimited_text_with_workbook_extension(tmp_path):
    (tmp_path / "utf16.xls").write_text((CASES_DIRECTORY / "tsv.xls").read_text(), "utf-16")
    (tmp_path / "commas.xlsx").write_text((CASES_DIRECTORY / "tsv.xls").read_text().replace("\t", ","))
    for path in CASES_DIRECTORY / "tsv.xls", *tmp_path.iterdir():
        assert read_documents(path).table["text"][:] == ["My card is late today.", "My card was lost today."]


def test_read_documents_rejects_markup_with_workbook_extension(tmp_path):
    (tmp_path / "utf16.xls").write_text((CASES_DIRECTORY / "html.xls").read_text(), "utf-16")
    (tmp_path / "xml.xls").write_text('\n<?xml version="1.0"?><Workbook/>', "utf-8-sig")
    for path in CASES_DIRECTORY / "html.xls", *tmp_path.iterdir():
        with pytest.raises(SimCSEError, match=r"is HTML or XML .* save it as \.xlsx or \.csv"):
            read_documents(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("shared.xlsx", "limit of 200,000,000 characters"),
        ("stray_col.xlsx", "row 3,001, column 16,384 .* limit of 10,000,000 cells"),
    ],
)
def test_read_sentences_rejects_workbook_above_limit(name, message):
    with pytest.raises(SimCSEError, match=message):
        read_sentences(CASES_DIRECTORY / name)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (format_ods_cell("a", 'table:number-columns-repeated="100"'), "10,000,000 cells"),
        (format_ods_cell("a" * 1000), "200,000,000 characters"),
    ],
    ids=["cells", "characters"],
)
def test_read_sentences_rejects_ods_repeats_above_limit(tmp_path, cell, message):
    with pytest.raises(SimCSEError, match=f"limit of {message}"):
        read_sentences(write_ods(tmp_path, [('table:number-rows-repeated="500000"', cell)]))


def test_read_sentences_rejects_xml_above_limit(monkeypatch):
    monkeypatch.setattr(workbook_limits, "MAX_XML_BYTES", 1000)
    with pytest.raises(SimCSEError, match="bytes of XML, above the limit of 1,000"):
        read_sentences(CASES_DIRECTORY / "merged.xlsx")


def test_read_sentences_ignores_distant_cell_within_limit(tmp_path):
    texts = [f"This is message {number}." for number in range(210)]
    path = write_xlsx(tmp_path, [["text"], *zip(texts)], ZZ300="stray")
    assert read_sentences(path).table["text"][:] == texts
