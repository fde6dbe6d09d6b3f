"""Infer a column's kind and possible roles from its name and its first cells."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from simcse_st.data.schema import column_names
from simcse_st.data.schema.cells import has_image_suffix, is_blank, is_passage, parse_number

TEXT_KINDS = ("prose", "words")
VALUE_KINDS = ("number", "value", "code")
SENTENCE_TERMINATORS = (".", "!", "?", "。", "！", "？")
_UNSPACED_SCRIPT_REGEX = "[\u0e00-\u0eff\u3040-\u9fff]"  # Thai, Lao, Japanese and Chinese
_DATE_REGEX = (
    r"\d+[-/.年]\w{1,3}[-/.月]\d+|\d\d?\w{0,2}\.? (de )?\w+\.?,? (de )?\d{4}|\w+\.? +\d\d?\w{0,2},? \d\d[\d:]\d"
)
_EXTENSION_REGEX = (
    "pdf|docx?|xlsx?|pptx?|txt|csv|md|html?|eml|msg|zip|json|xml|wav|mp[34]|png|jpe?g|gif|webp|avif|tiff?|bmp"
)
_VALUE_PATTERN = re.compile(
    rf"(\w+,? )?({_DATE_REGEX})[\d\W_A-Z日apmt]*(\(.*\))?"  # a date
    r"|(?=.*\d)[\d\W]+([AaPp][Mm])?"  # a time, a price or a telephone number
    r"|(\w+://|www\.)\S+|(.{0,40}<)?\S+@\S+([,;] .*)?"  # a URL or an email address
    rf"|(?i:(\S+ ){{0,5}}\S+\.({_EXTENSION_REGEX}))"  # a file name
)
_CODE_PATTERN = re.compile(r"(?=.*\d)[!-~]+|\{\".*")


def infer_cell_kind(cell: Any) -> str:
    """Classify a cell by its content. A list of strings has the kind of its first item.

    Returns:
        "prose" for a sentence; "words" for text that is short enough to be a name; "number"; "value" for a date,
        price, URL or file name; "code" for an alphanumeric identifier or serialized JSON; "vector"; or "object".
    """
    if isinstance(cell, list):
        return infer_cell_kind(cell[0]) if cell and isinstance(cell[0], str) else "vector"
    if isinstance(cell, dict | bytes):
        return "object"
    text = str(cell).strip()[:200]
    if parse_number(text) is not None and not text[0].isalpha():  # No and Duplicate are also column names
        return "number"
    if _VALUE_PATTERN.fullmatch(text):
        return "value"
    if _CODE_PATTERN.fullmatch(text):
        return "code"
    is_long = len(text.split()) > 3 or len(re.findall(_UNSPACED_SCRIPT_REGEX, text)) > 5
    return "prose" if is_long or text.endswith(SENTENCE_TERMINATORS) else "words"


class Column:
    """A column's name, and statistics of its first cells.

    Args:
        index: The column's 0-based index in its table.
        name: The column's name.
        head_cells: Its cells in the first records, including blank ones.

    Attributes:
        distinct_values: The nonblank cells as lowercase strings.
        distinct_numbers: Those of them that are numbers.
        kind: The predominant result of `infer_cell_kind`, or "empty".
        is_unique: Whether no value occurs twice.
        has_only_integers: Whether all of `distinct_numbers` are integers. True if there are none.
        has_frequent_repeats: Whether at least a fifth of the cells repeat an earlier value.
        is_categorical: Whether it has at most 20 values, and at least twice as many cells.
        is_multiword: Whether it is prose, or most values contain a space.
        is_metadata: Whether it names a person, an origin or an id, and so is neither a text nor a label.
    """

    def __init__(self, index: int, name: str, head_cells: Sequence[Any]) -> None:
        self.index = index
        self.name = name
        self.normalized_name = column_names.normalize_column_name(name)
        self.head_cells = head_cells
        self.nonblank_cells = [cell for cell in head_cells if not is_blank(cell)]
        strings = [str(cell).strip()[:1000] for cell in self.nonblank_cells]
        self.distinct_values = set(map(str.lower, strings))
        self.distinct_numbers = {number for number in map(parse_number, self.distinct_values) if number is not None}
        self.kind = self._infer_kind()

        value_count = len(self.distinct_values)
        self.is_unique = len(set(strings)) == len(strings)
        self.has_only_integers = all(map(float.is_integer, self.distinct_numbers))
        self.has_frequent_repeats = 0 < value_count <= 0.8 * len(strings)
        self.is_categorical = 0 < value_count <= min(len(strings) / 2, 20)
        has_polar_nli_label = not self.distinct_values.isdisjoint(("entailment", "contradiction"))
        self.has_nli_labels = has_polar_nli_label or self.distinct_values == {"neutral"}
        multiword_count = sum(" " in value for value in self.distinct_values)
        self.is_multiword = self.kind == "prose" or 2 * multiword_count > value_count

        self.has_class_name = any(self.normalized_name in names for names in column_names.CLASS_NAMES_BY_PRIORITY)
        self.has_id_name = bool(re.search(r"([\W_]|^)(id|Id|ID)$|[a-z](Id|ID)$|^qid", name))
        metadata_names = column_names.ORIGIN_NAMES + column_names.PERSON_NAMES
        has_metadata_name = self.normalized_name in metadata_names or self.normalized_name.endswith("name")
        self.is_metadata = self.kind != "prose" and (has_metadata_name or self.has_id_name)

    def _infer_kind(self) -> str:
        kind_counts = Counter(map(infer_cell_kind, self.nonblank_cells))
        if not kind_counts:
            return "empty"
        if None not in map(parse_number, self.distinct_values):
            return "number"
        text_count = kind_counts["prose"] + kind_counts["words"]
        if 2 * text_count >= kind_counts.total():
            return "prose" if 3 * kind_counts["prose"] >= text_count else "words"
        return max(kind_counts, key=kind_counts.__getitem__)

    def may_be_text(self) -> bool:
        """Return whether the content is acceptable as text, provided that the name indicates text."""
        return self.kind in (*TEXT_KINDS, "code", "empty")

    def is_text(self) -> bool:
        """Return whether the content is text, even if the name does not indicate it."""
        has_content_name = self.normalized_name in column_names.CONTENT_NAMES
        if self.kind == "words" and not has_content_name and (self.is_metadata or self.may_be_class_label()):
            return False
        return self.kind in TEXT_KINDS and not self.is_categorical and not self.has_nli_labels

    def contains_images(self) -> bool:
        """Return whether the cells are embedded images, or mostly image paths."""
        binary_cells = [cell for cell in self.nonblank_cells if isinstance(cell, bytes | dict)]
        if binary_cells:
            return isinstance(binary_cells[0], bytes) or "bytes" in binary_cells[0]
        return 2 * sum(map(has_image_suffix, self.nonblank_cells)) > len(self.nonblank_cells)

    def contains_passages(self) -> bool:
        """Return whether a cell is a passage object, or a list of them."""
        return any(is_passage(cell[0] if isinstance(cell, list) else cell) for cell in self.nonblank_cells)

    def may_be_id(self, has_header: bool = True) -> bool:
        """Return whether the column may identify the record, even with some duplicates.

        The id of a customer or an agent does not qualify.

        Args:
            has_header: Whether the table has a header. Without one, only the first column qualifies.
        """
        value_count = len(self.distinct_values)
        cell_count = len(self.nonblank_cells)
        identifies_person = self.normalized_name.removesuffix("id").endswith(column_names.PERSON_NAMES)
        is_mostly_unique = self.is_unique or 2 * value_count >= cell_count
        if identifies_person or not is_mostly_unique:
            return False
        if self.index == 0 and not has_header:
            if self.kind == "words":  # slugs are nearly unique, whereas labels repeat
                has_spaces = any(" " in value for value in self.distinct_values)
                return value_count >= max(5, 0.8 * cell_count) and not has_spaces
            if self.kind == "number":
                return self.has_only_integers and (self.is_unique or value_count > 2)
        has_id_name = self.has_id_name or self.normalized_name in column_names.SECONDARY_ID_NAMES or self.name == "#"
        is_leading_code = self.index == 0 and self.kind == "code" and (self.is_unique or not self.has_class_name)
        return (has_id_name or is_leading_code) and self.kind in ("number", "code")

    def may_be_class_label(self) -> bool:
        """Return whether the column may contain class labels, by its name or because its short values repeat."""
        if self.kind == "prose":
            return self.has_class_name and not self.is_unique
        has_label_type = self.has_only_integers and (self.may_be_text() or self.kind == "number")
        return has_label_type and (self.has_class_name or (self.has_frequent_repeats and not self.is_metadata))

    def may_be_pair_label(self) -> bool:
        """Return whether the column may state how well the two texts of a pair match."""
        name = self.normalized_name
        if name in column_names.PAIR_LABEL_NAMES or self.has_nli_labels:
            return True
        if self.is_metadata or name in column_names.TOPIC_NAMES or not self.name:
            return False
        if self.kind != "prose" and re.search("score|grade|rating|match|relevan|simil|duplicate", name):
            return True
        if self.kind == "number":
            is_counter = max(self.distinct_numbers) > 100 or (self.index == 0 and len(self.distinct_numbers) > 2)
            return not (is_counter and self.is_unique and self.has_only_integers)
        has_few_words = self.kind == "words" and len(self.distinct_values) <= 10
        return self.may_be_text() and (self.is_categorical or has_few_words)
