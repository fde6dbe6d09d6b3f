"""The size limits of lines, cells and JSON documents."""

import json

import pytest

from simcse_st.data.readers import read_documents, read_sentences
from simcse_st.data.schema.cells import MAX_CHARACTERS
from simcse_st.errors import SimCSEError


@pytest.mark.parametrize("short_line_count", [0, 1, 5])
def test_read_sentences_rejects_json_line_above_line_limit(tmp_path, short_line_count):
    records = [{"text": "One."}] * short_line_count + [{"text": "a" * MAX_CHARACTERS}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(SimCSEError, match=f"line {short_line_count + 1}: longer than the limit of 1,000,000 "):
        read_sentences(tmp_path / "a.jsonl")


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_read_documents_oversized_cell_names_limit(tmp_path, name, separator):
    cell = ('He said ""so"". ' * 100 + "\n") * 800
    (tmp_path / name).write_text(f'id{separator}text\n1{separator}One.\n2{separator}"{cell}"\n3{separator}Three.\n')
    with pytest.raises(SimCSEError, match="line 3: a cell is longer than the limit of 1,000,000 characters"):
        read_documents(tmp_path / name)


def test_read_documents_open_quote_in_large_file_names_quote(tmp_path):
    (tmp_path / "a.csv").write_text('id,text\n1,"One.\n' + f"2,{'word ' * 1000}\n" * 250 + '3,"Three."\n')
    with pytest.raises(SimCSEError, match="line 2: a quoted cell has no closing quote"):
        read_documents(tmp_path / "a.csv")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_read_documents_applies_document_limit_to_one_line_json(tmp_path, monkeypatch, name):
    texts = [f"Message {index} {'word ' * 2000}end." for index in range(110)]
    (tmp_path / name).write_text(json.dumps([{"text": text} for text in texts]))
    assert read_documents(tmp_path / name).table["text"][:] == texts
    monkeypatch.setattr("simcse_st.data.formats.json_files._MAX_DOCUMENT_CHARACTERS", 1_050_000)
    with pytest.raises(SimCSEError, match="longer than the limit of 1,050,000 characters: save it as JSON Lines"):
        read_documents(tmp_path / name)
