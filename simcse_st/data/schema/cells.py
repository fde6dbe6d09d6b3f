"""Parse a cell, of any type that a file format returns, as text, a score, a label, a vector or an image."""

import ast
import hashlib
import io
import json
import math
import re
import reprlib
import warnings
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from simcse_st.errors import summarize_error

MAX_CHARACTERS = 1_000_000
ENTAILMENT = 0
NEUTRAL = 1
CONTRADICTION = 2
NLI_LABELS = {"entailment": ENTAILMENT, "neutral": NEUTRAL, "contradiction": CONTRADICTION}
_BOOLEAN_SCORES = dict.fromkeys(("yes", "y", "true", "duplicate", "equivalent"), 1.0)
_BOOLEAN_SCORES |= dict.fromkeys(("no", "n", "false", "not_duplicate", "not_equivalent"), 0.0)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_STRING_LITERAL_REGEX = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_LIST_LITERAL_PATTERN = re.compile(rf"\[(?:(?:{_STRING_LITERAL_REGEX}),?\s*)*+\]")


class InvalidCellError(ValueError):
    """A cell cannot be parsed. The caller adds the source's name and the record's number to the message."""


class ErrorCell(str):
    """A workbook cell whose formula failed. As a string it is empty.

    Attributes:
        code: The spreadsheet error, such as #NAME?.
    """

    code: str

    def __new__(cls, code: str) -> Self:
        """Create an empty string that carries `code`."""
        cell = super().__new__(cls, "")
        cell.code = code
        return cell


class BooleanCell(str):
    """A workbook's boolean, as the text True or False."""


def is_blank(cell: Any) -> bool:
    """Return whether the cell is whitespace, None, an empty list, or NaN, which pandas writes for a missing value."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def parse_text(cell: Any) -> str:
    """Return a scalar cell as text without surrounding whitespace, or "" if it is blank.

    Raises:
        InvalidCellError: The cell is not a scalar, exceeds MAX_CHARACTERS, or is not valid Unicode.
    """
    if isinstance(cell, str):
        if len(cell) > MAX_CHARACTERS:
            raise InvalidCellError(f"a text is longer than the limit of {MAX_CHARACTERS:,} characters: split it")
        if not cell.isascii() and re.search("[\ud800-\udfff]", cell):
            raise InvalidCellError("a text contains an unpaired Unicode surrogate: correct or remove it")
        return cell.strip().lstrip("\ufeff").lstrip()  # concatenated files keep their byte-order marks
    if is_blank(cell):
        return ""
    if isinstance(cell, list | dict | bytes):
        raise InvalidCellError(f"expected text but found {reprlib.repr(cell)}: correct it, or select another column")
    if isinstance(cell, date):
        return cell.isoformat()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell)


def parse_texts(cell: Any) -> list[str]:
    """Return the nonblank texts of a cell that contains one text or passage, or a list of them."""
    items = cell if isinstance(cell, list) else [cell]
    return [text for text in map(_parse_passage_text, items) if text]


def parse_text_list(cell: Any) -> list[str]:
    """Like `parse_texts`, but also parse a list that Python or NumPy (without commas) serialized as a string."""
    if isinstance(cell, str) and _LIST_LITERAL_PATTERN.fullmatch(cell.strip()):
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            cell = list(map(ast.literal_eval, re.findall(_STRING_LITERAL_REGEX, cell)))
    return parse_texts(cell)


def is_passage(cell: Any) -> bool:
    """Return whether the cell is a passage object of Tevatron or DPR: a text with an optional title and id."""
    return isinstance(cell, dict) and "text" in cell


def _parse_passage_text(cell: Any) -> str:
    if is_passage(cell):
        return f"{parse_text(cell.get('title'))} {parse_text(cell['text'])}".strip()
    return parse_text(cell)


def format_metadata_cell(cell: Any) -> str:
    """Return a cell of a `keep` column as text: a list or an object as JSON, and a boolean as true or false."""
    if isinstance(cell, bool | BooleanCell):
        return str(cell).lower()
    if isinstance(cell, list | dict):
        cell = json.dumps(cell, ensure_ascii=False, default=parse_text)
    return parse_text(cell)


def count_values(cell: Any) -> int:
    """Count the texts or numbers in a cell, including those of a list that is serialized as a string."""
    if isinstance(cell, str):
        if re.fullmatch(r"\[[\d\s.,e+-]*\]", cell):
            return len(cell[1:-1].replace(",", " ").split())
        return len(parse_text_list(cell))
    items = cell if isinstance(cell, list) else [cell]
    return sum(not is_blank(item) for item in items)


def parse_number(cell: Any) -> float | None:
    """Return a finite number, a percentage or a word such as yes or no as a float, and anything else as None.

    A comma is a decimal separator, because scores have no thousands separators.
    """
    text = str(cell).strip().replace("\N{MINUS SIGN}", "-")
    numeral = text.removesuffix("%").rstrip()
    if len(numeral) > 64 or not _NUMBER_PATTERN.fullmatch(numeral):
        return _BOOLEAN_SCORES.get(text.lower())
    number = float(numeral.replace(",", "."))
    if text.endswith("%"):
        number /= 100
    return number if math.isfinite(number) else None


def parse_score(cell: Any) -> float | None:
    """Return a similarity score, or None if the cell is blank. Any other value raises `InvalidCellError`."""
    score = parse_number(cell)
    if score is None and not is_blank(cell):
        raise InvalidCellError(f"the score {reprlib.repr(cell)} is not a finite number: correct it, or remove the pair")
    return score


def scale_to_unit_interval(scores: ArrayLike) -> np.ndarray:
    """Scale similarity scores to [0, 1].

    Args:
        scores: Scores of shape (pair_count,). If all are in [0, 1] they are unchanged, if all are in the STS range
            [0, 5] they are divided by 5, and otherwise they are min-max scaled.

    Returns:
        A float64 array of the same shape.
    """
    values = np.array(scores, dtype=np.float64)
    if ((values >= 0) & (values <= 5)).all():
        return values / 5 if (values > 1).any() else values
    value_range = np.ptp(values)
    return (values - values.min()) / value_range if value_range else np.ones_like(values)


def parse_nli_label(cell: Any) -> int | None:
    """Return ENTAILMENT, NEUTRAL or CONTRADICTION, or None if the annotators reached no consensus."""
    text = parse_text(cell).lower()
    label = NLI_LABELS.get(text, parse_number(text))
    if text in ("", "-") or label == -1:
        return None
    if label not in (ENTAILMENT, NEUTRAL, CONTRADICTION) or text in _BOOLEAN_SCORES:
        valid_labels = "entailment, neutral or contradiction (or 0, 1, 2), and - or -1 for no consensus"
        raise InvalidCellError(f"{reprlib.repr(cell)} is not an NLI label: use {valid_labels}")
    return int(label)


def parse_vector(cell: Any, dimension: int) -> list[float]:
    """Return a list of `dimension` finite numbers rounded to float32, or an empty list if the cell is blank."""
    if is_blank(cell):
        return []
    if not isinstance(cell, list) or not set(map(type, cell)) <= {int, float}:
        raise InvalidCellError(f"expected a list of numbers but found {reprlib.repr(cell)}: correct or remove it")
    if len(cell) != dimension:
        problem = f"a vector has {len(cell)} numbers but the first has {dimension}"
        raise InvalidCellError(f"{problem}: give all vectors of a column the same dimension")
    if not all(abs(number) <= _FLOAT32_MAX for number in cell):
        problem = "a vector contains NaN, infinity or a number too large for float32"
        raise InvalidCellError(f"{problem}: correct or remove it")
    return np.array(cell, np.float32).tolist()


def has_image_suffix(name: str | Path) -> bool:
    """Return whether a file name has the extension of a supported image format."""
    return str(name).lower().endswith(_IMAGE_SUFFIXES)


def parse_image(cell: Any, directory: Path | None) -> tuple[dict[str, Any], str] | None:
    """Check that a cell's image can be decoded. An image file is referenced, not copied.

    Args:
        cell: A path, the image's bytes, or an object with the key "bytes" or "path".
        directory: The base directory of relative paths, or None if the source is not local.

    Returns:
        The image as `datasets.Image` stores it, and the SHA-256 of its bytes. None if the cell is blank.
    """
    if is_blank(cell):
        return None
    embedded_bytes = None
    if isinstance(cell, bytes):
        embedded_bytes = cell
    elif isinstance(cell, dict):
        embedded_bytes = cell.get("bytes")
    path = None if embedded_bytes else _resolve_image_path(cell, directory)
    try:
        content = path.read_bytes() if path else embedded_bytes or b""
        with Image.open(io.BytesIO(content)) as image:
            image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
            image.load()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else summarize_error(error)
        problem = f"cannot read the image {path or 'in the record'} ({reason})"
        raise InvalidCellError(f"{problem}: replace or remove it") from error
    stored_image = {"bytes": embedded_bytes, "path": str(path) if path else None}
    return stored_image, hashlib.sha256(content).hexdigest()


def _resolve_image_path(cell: Any, directory: Path | None) -> Path:
    name = parse_text(cell.get("path") if isinstance(cell, dict) else cell).replace("\\", "/")
    if "://" in name or (directory is None and not isinstance(cell, dict)):
        remedy = "download the images and list them in a captions file"
        raise InvalidCellError(f"{name[:200]} is not a local image: {remedy}")
    directory = directory or Path()
    for path in (directory / name, directory / "images" / name):
        if len(name) < 255 and path.is_file():
            return path
    remedy = f"specify its path relative to {directory}, or remove the row"
    raise InvalidCellError(f"the image {name[:200]} is missing: {remedy}")
