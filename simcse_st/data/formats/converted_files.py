"""Conversion of HTML, PDF and Word files to Markdown, by MarkItDown. It needs the `documents` extra."""

import logging
from importlib.util import find_spec

from simcse_st.data.formats.text_files import DataFile
from simcse_st.data.schema.cells import MAX_CHARACTERS
from simcse_st.errors import SimCSEError, format_exception

CONVERTED_SUFFIXES = (".html", ".htm", ".pdf", ".docx")
MISSING_EXTRA_MESSAGE = (
    "HTML, PDF and Word files require the documents extra: pip install '.[documents]' in a checkout of simcse_st"
)
MAX_FILE_BYTES = 100 * 2**20
_MAX_HTML_CHARACTERS = 10 * MAX_CHARACTERS
# Link targets would fill the chunks, and escapes would split keywords such as ERR_RESET.
_MARKDOWN_OPTIONS = {"strip": ["a", "img"], "escape_underscores": False, "escape_asterisks": False}


def has_converter() -> bool:
    """Return whether the `documents` extra is installed."""
    return find_spec("markitdown") is not None


def convert_file(file: DataFile) -> str:
    """Convert a file whose extension is one of `CONVERTED_SUFFIXES`.

    Returns:
        The Markdown, which is blank for a scanned PDF.

    Raises:
        SimCSEError: The file is damaged or encrypted, or exceeds a limit.
    """
    # `MarkItDown.convert` guesses the format, and would return a damaged file's bytes as text.
    from markitdown import StreamInfo
    from markitdown.converters import DocxConverter, HtmlConverter, PdfConverter

    logging.getLogger("pdfminer").setLevel(logging.ERROR)  # it warns of each harmless flaw in a font
    try:
        if file.path.stat().st_size > MAX_FILE_BYTES:
            raise SimCSEError(f"{file.source_name} is larger than the limit of {MAX_FILE_BYTES:,} bytes: split it")
        if file.suffix in (".html", ".htm"):
            html = file.read_text(_MAX_HTML_CHARACTERS, "split it")
            markdown = HtmlConverter().convert_string(html, url=None, **_MARKDOWN_OPTIONS).markdown
        else:
            converter = PdfConverter() if file.suffix == ".pdf" else DocxConverter()
            with file.path.open("rb") as stream:
                markdown = converter.convert(stream, StreamInfo(extension=file.suffix), **_MARKDOWN_OPTIONS).markdown
    except SimCSEError:
        raise
    except Exception as error:  # the parsers' errors share no base class
        raise SimCSEError(f"{file.source_name} cannot be converted ({format_exception(error)})") from error
    if len(markdown) > MAX_CHARACTERS:
        raise SimCSEError(f"{file.source_name} is longer than the limit of {MAX_CHARACTERS:,} characters: split it")
    # A PDF's font can map a glyph to a NUL or a lone surrogate.
    return markdown.encode(errors="replace").decode().replace("\0", "").replace("\f", "\n")
