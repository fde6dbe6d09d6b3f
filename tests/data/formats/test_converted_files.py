"""Directories of HTML, PDF, Word and reStructuredText files, of which some may be unreadable."""

import sys
import zipfile

import pytest

from simcse_st import SimCSEError
from simcse_st.data.formats import converted_files
from simcse_st.data.readers import read_documents

WORD_NAMESPACE = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
RST_TEXT = "Setup\n=====\n\n.. note:: Restart it."


def write_pdf(path, text):
    """Write a page without a cross-reference table, which PDF readers rebuild."""
    content = f"BT /F1 12 Tf 72 700 Td ({text}) Tj ET"
    font = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"<< /Type /Page /MediaBox [0 0 612 792] /Contents 4 0 R /Resources << /Font << /F1 {font} >> >> >>",
        f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
    ]
    body = "".join(f"{number} 0 obj\n{value}\nendobj\n" for number, value in enumerate(objects, 1))
    path.write_text(f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n")


def write_docx(path, heading, text):
    paragraphs = f'<w:p><w:pPr><w:pStyle w:val="Heading1"/></w:pPr><w:r><w:t>{heading}</w:t></w:r></w:p>'
    paragraphs += f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "word/document.xml", f"<w:document {WORD_NAMESPACE}><w:body>{paragraphs}</w:body></w:document>"
        )


@pytest.fixture
def directory(tmp_path):
    html = "<script>run()</script><h2>Café</h2><p>See <a href='https://example.com/'>ERR_RESET</a>.</p>"
    (tmp_path / "a.html").write_text(html, encoding="utf-16")
    write_pdf(tmp_path / "b.PDF", "The card is lost.")
    write_docx(tmp_path / "c.docx", "Refunds", "Quote ERR_PAY.")
    (tmp_path / "d.rst").write_text(RST_TEXT)
    return tmp_path


def test_read_documents_converts_each_format_and_counts_unreadable_files(directory, caplog):
    for name in ("damaged.pdf", "damaged.docx", "binary.md"):
        (directory / name).write_bytes(b"\0\1 not a document")
    write_pdf(directory / "scan.pdf", "")
    rows = read_documents(directory)
    assert dict(zip(rows.table["id"][:], rows.table["text"][:], strict=True)) == {
        "a.html": "## Café\n\nSee ERR_RESET.",
        "b.PDF": "The card is lost.",
        "c.docx": "# Refunds\n\nQuote ERR_PAY.",
        "d.rst": RST_TEXT,
    }
    reasons = [f"unreadable {suffix} files" for suffix in (".pdf", ".docx", ".md")] + [".pdf files without text"]
    assert rows.info.skipped == dict.fromkeys(reasons, 1)
    assert rows.unreadable_ids == ["binary.md", "damaged.docx", "damaged.pdf", "scan.pdf"]
    assert all(name in caplog.text for name in rows.unreadable_ids)


@pytest.mark.parametrize("limit_name", ["MAX_FILE_BYTES", "MAX_CHARACTERS"])
def test_read_documents_skips_files_over_a_limit(directory, monkeypatch, caplog, limit_name):
    monkeypatch.setattr(converted_files, limit_name, 10)
    assert read_documents(directory).table["id"][:] == ["d.rst"]
    assert caplog.text.count("than the limit of 10 ") == 3


def test_read_documents_names_the_missing_extra_once(directory, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "markitdown", None)
    assert read_documents(directory).info.skipped == {".docx files": 1, ".html files": 1, ".pdf files": 1}
    assert caplog.text.count("pip install '.[documents]'") == 1
    (directory / "d.rst").unlink()
    with pytest.raises(SimCSEError, match=r"pip install '\.\[documents\]'"):
        read_documents(directory)
