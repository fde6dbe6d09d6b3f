"""Every format, dialect and encoding gives the same rows, or an error that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from contextlib import suppress

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simcse_st.data.readers import (
    read_documents,
    read_labeled_texts,
    read_pairs,
    read_scored_pairs,
    read_sentences,
    read_tower_pairs,
)
from simcse_st.data.schema.cells import MAX_CHARACTERS
from simcse_st.errors import SimCSEError

HEADER = ["sentence1", "sentence2", "score"]
PAIRS = [
    ["Un café, s’il vous plaît.", "NA", 0.25],
    ["007", 'He said "no";\ntwice.', 1.0],
    ["null", "Größe", 0.5],
]
HYPOTHESIS_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def format_delimited(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return buffer.getvalue()


def create_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def create_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")

    def write_content(name, content):
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return directory / name

    return write_content


def get_row_lists(rows):
    return [list(row.values()) for row in rows.table.to_list()]


REFERENCE_CSV = format_delimited([HEADER, *PAIRS])
DATA_FRAME = pd.DataFrame(PAIRS, columns=HEADER)
DECIMAL_COMMA_PAIRS = [[first, second, str(score).replace(".", ",")] for first, second, score in PAIRS]
EQUIVALENT_FILES = {
    "bom.csv": REFERENCE_CSV.encode("utf-8-sig"),
    "utf16.txt": format_delimited([HEADER, *PAIRS], delimiter="\t").encode("utf-16"),
    "cp1252.csv": REFERENCE_CSV.encode("cp1252"),
    "crlf.csv": REFERENCE_CSV.replace("\n", "\r\n"),
    "cr.csv": REFERENCE_CSV.replace("\n", "\r"),
    "semicolons.csv": format_delimited([HEADER, *DECIMAL_COMMA_PAIRS], delimiter=";"),
    "semicolons-no-header.csv": format_delimited(DECIMAL_COMMA_PAIRS, delimiter=";"),
    "hint.csv": "sep=|\n" + format_delimited([HEADER, *PAIRS], delimiter="|"),
    "title.csv": "Scores, March,\n,,\n" + REFERENCE_CSV + ",,\n\n",
    "quoted.tsv": format_delimited([HEADER, *PAIRS], delimiter="\t", quoting=csv.QUOTE_ALL),
    "spelling.CSV": format_delimited([[" Sentence 1", "SENTENCE_2", "Score "], *PAIRS]),
    "index.csv": DATA_FRAME[HEADER[::-1]].to_csv(),
    "a.csv.gz": gzip.compress(REFERENCE_CSV.encode()),
    "a.csv.bz2": bz2.compress(REFERENCE_CSV.encode()),
    "a.csv.xz": lzma.compress(REFERENCE_CSV.encode()),
    "a.zip": create_zip({"in/a.csv": REFERENCE_CSV, "__MACOSX/in/._a.csv": "x"}),
    "a.jsonl": DATA_FRAME.to_json(orient="records", lines=True),
    "lines.json": DATA_FRAME.to_json(orient="records", lines=True),
    "json.txt": DATA_FRAME.to_json(orient="records", lines=True),
    **{f"{layout}.json": DATA_FRAME.to_json(orient=layout) for layout in ("records", "columns", "split", "values")},
    "table.json": DATA_FRAME.to_json(orient="table", indent=2),
    "a.parquet": DATA_FRAME.to_parquet(),
    "a.xlsx": create_workbook(Notes=[["Made in March."]], Data=[["Scores"], [], HEADER, *PAIRS]),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_read_scored_pairs_returns_same_rows_for_every_format(write_file, name):
    assert get_row_lists(read_scored_pairs(write_file(name, EQUIVALENT_FILES[name]))) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "text\nWell, yes, no.\nFine.\n", ["Well, yes, no.", "Fine."]),
        ("a.csv", "Well, yes.\nOh, no.\n", ["Well, yes.", "Oh, no."]),
        ("a.csv", "Question, then answer.\nFine.\n", ["Question, then answer.", "Fine."]),
        ("a.csv", "text\nYes.\nQuery, answer\nNo.\n", ["Yes.", "Query, answer", "No."]),
        ("a.csv", "NA\nIt is fine.\n", ["NA", "It is fine."]),
        ("a.csv", "ticket_body\nIt broke.\nIt is late, again.\n", ["It broke.", "It is late, again."]),
        ("a.csv", ",note\n0,It broke.\n1,It is late.\n", ["It broke.", "It is late."]),
        ("a.csv", "My export\ntext\nIt broke.\n", ["It broke."]),
        ("a.csv", 'text\n"One,\ntwo."\n"Stop," she said.\n', ["One,\ntwo.", '"Stop," she said.']),
        ("a.txt", '"Quoted."\na\u2028b\x0cc\td\n', ['"Quoted."', "a\u2028b\x0cc\td"]),
        ("a.txt", "It is so.\nTitle, text, and more\nYes.\n", ["It is so.", "Title, text, and more", "Yes."]),
        ("a.txt", "Ça va, señor Åberg?".encode("cp1252"), ["Ça va, señor Åberg?"]),
        ("a.txt", "€5".encode("cp1252"), ["€5"]),
        ("a.csv", "```csv\ntext\nOne.\nTwo.\n```\n", ["One.", "Two."]),
        ("a.csv", "Feedback\nNr,Wording\n1,It broke.\n2,It is late.\n", ["It broke.", "It is late."]),
        ("a.csv", "Customer,Complaint\nAnn Lee,It broke.\nBo Wu,It is late.\n", ["It broke.", "It is late."]),
        ("a.csv", "text,notes\nLate parcel,We sent it again.\nRefund,It was paid.\n", ["Late parcel", "Refund"]),
        ("a.txt", '"Stop it\tx\nGo on.\ty\nWait here.\tx\n', ['"Stop it', "Go on.", "Wait here."]),
        ("a.json", '["One.", "Two."]', ["One.", "Two."]),
    ],
)
def test_read_sentences_detects_text_column_and_delimiter(write_file, name, content, expected):
    assert read_sentences(write_file(name, content)).table["text"][:] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_read_sentences_detects_encoding_after_long_ascii_prefix(write_file, encoding):
    content = ("It is the word. " * 300 + "\n") * 500 + "The café’s menu.\n"
    assert read_sentences(write_file("a.txt", content.encode(encoding))).table[1] == {"text": "The café’s menu."}


def test_read_sentences_requires_encoding_for_code_page_after_detection_window(write_file):
    path = write_file("a.txt", (("It is the word. " * 300 + "\n") * 2000 + "The café.\n").encode("cp1252"))
    with pytest.raises(SimCSEError, match=r"line 2001: .*--encoding"):
        read_sentences(path)
    assert read_sentences(path, encoding="cp1252").table[1] == {"text": "The café."}


def test_read_sentences_logs_detected_encoding_and_prefers_explicit_one(write_file, caplog):
    path = write_file("a.txt", "Привет, мир.".encode("cp1251"))
    assert read_sentences(path).table["text"][:] == ["Привет, мир."]
    assert "decoded as Windows-1251: to override this, pass --encoding" in caplog.text
    assert read_sentences(path, encoding="latin-1").table["text"][:] == ["Ïðèâåò, ìèð."]
    with pytest.raises(SimCSEError, match="--encoding 'klingon' is unknown"):
        read_sentences(path, encoding="klingon")


INVALID_FILES = {
    "empty.txt": ("", "is empty"),
    "header.csv": ("text\n", "is empty"),
    "empty.json": (" ", "is empty"),
    "binary.txt": (bytes(range(256)), "line 1: binary data"),
    "damaged.txt": ("Déjà vu.\n".encode() + b"caf\xe9\n", "line 2: .*not utf-8"),
    "nul.txt": ("One.\nTwo\0\n", "line 2: binary data"),
    "mixed.txt": (("é" * 1000 + "\n").encode() * 600 + b"caf\xe9\n", "line 601: .*not utf-8"),
    "long.txt": ("One.\n" + "a" * (MAX_CHARACTERS + 1), "line 2: longer than the limit"),
    "open.csv": ('id,text\n1,"One.\n2,Two.\n3,"Three."\n', "line 2: a quoted cell has no closing quote"),
    "open-column.csv": ('text\nOne.\n"Two.\nThree.\n', "line 3: a quoted cell has no closing quote"),
    "wide.csv": ('id,text\n1,"One,\ntwo."\n2,Yes, no.\n', "line 4: found 3 cells where the table has 2"),
    "short.csv": ("id,text\n1,One.\nTwo.\n", "line 3: found 1 cells"),
    "twice.csv": ("text,Text\na,b\n", "cannot detect the text column"),
    "cut.jsonl": ('{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
    "key.jsonl": ('{"text": "a"}\n{"txt": "b"}\n', "line 2: the record has no field 'text'"),
    "nested.jsonl": ('{"text": "a"}\n{"text": {"en": "b"}}\n', "line 2: expected text"),
    "surrogate.jsonl": ('{"text": "a"}\n{"text": "\\ud83d"}\n', "line 2: .*surrogate"),
    "cut.txt.gz": (gzip.compress(b"One.\n" * 100)[:-10], "cannot be read"),
    "two.zip": (create_zip({"a.txt": "a", "b.txt": "b"}), "contains 2 files"),
    "text.parquet": ("One.", "cannot be read .*Parquet"),
    "cut.xlsx": (create_workbook(May=[["text"], ["a"]])[:-100], "cannot be read"),
    "sheets.xlsx": (
        create_workbook(May=[["text"], ["a"]], June=[["text"], ["b"]]),
        "sheet among 'May' .*'June' .*--columns sheet:NAME",
    ),
    "a.tar.gz": (gzip.compress(b""), "extract it first"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_read_sentences_error_names_file_and_cause(write_file, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(SimCSEError, match=f"{name}.*{message}"):
        read_sentences(write_file(name, content))


def create_text_strategy(excluded_characters):
    characters = st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff" + excluded_characters)
    return st.text(characters | st.sampled_from(" ,;\t\"'|"), min_size=1, max_size=12).map(str.strip).filter(bool)


@HYPOTHESIS_SETTINGS
@given(st.lists(create_text_strategy("\n"), min_size=1, max_size=8), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_read_sentences_round_trips_arbitrary_lines_without_duplicates(write_file, lines, encoding):
    path = write_file("any.txt", "\r\n".join(lines + lines).encode(encoding))
    rows = read_sentences(path)
    assert rows.table["text"][:] == list(dict.fromkeys(lines))
    assert rows.info.records == rows.info.rows + rows.info.skipped["repeated"]
    assert read_documents(path).table["text"][:] == lines + lines


MULTIWORD_TEXTS = create_text_strategy("\t").map("{} a".format)


@HYPOTHESIS_SETTINGS
@given(st.lists(st.tuples(MULTIWORD_TEXTS, MULTIWORD_TEXTS), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_read_pairs_returns_same_rows_from_csv_and_json(write_file, pairs, delimiter):
    csv_rows = read_pairs(
        write_file("any.csv", format_delimited([("anchor", "positive"), *pairs], delimiter=delimiter))
    )
    records = [{"anchor": anchor, "positive": positive} for anchor, positive in pairs]
    json_rows = read_pairs(write_file("any.json", json.dumps(records)))
    assert get_row_lists(csv_rows) == [[*pair, ""] for pair in dict.fromkeys(pairs)]
    assert csv_rows.info.sha256 == json_rows.info.sha256


SYNTAX_TOKENS = [*',;\t\n\n"[]{}: ', "text", "score", "label", "anchor", "positive", "1", "2.5", "A b.", "é", '"id"']


@HYPOTHESIS_SETTINGS
@given(st.lists(st.sampled_from(SYNTAX_TOKENS), max_size=25), st.sampled_from(["txt", "csv", "json", "jsonl"]))
def test_readers_raise_only_simcse_error_on_arbitrary_content(write_file, tokens, extension):
    path = write_file(f"any.{extension}", "".join(tokens))
    for reader in read_sentences, read_pairs, read_scored_pairs, read_documents, read_labeled_texts, read_tower_pairs:
        with suppress(SimCSEError):
            assert reader(path).info.rows > 0
