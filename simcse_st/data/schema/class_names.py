"""Map the cells of a label column to class names, handling spelling variants, placeholders and multiple labels."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from simcse_st.data.schema.cells import InvalidCellError, parse_text_list, parse_texts

_PLACEHOLDER_PATTERN = re.compile(
    r"[?？–—-]*|\[\]|n/a|n\.a|na|nan|null|<na>|\\n|#(n/a|name\?|ref!|value!|div/0!|num!|null!)"
)
_LIST_SEPARATOR_PATTERN = re.compile(r"[,;|\n，；、]")
_ANY_SEPARATOR_PATTERN = re.compile(r"[,;|\n，；、/+]")


def normalize_label(label: str) -> str:
    """Return the key that all spellings of a class share.

    Signs and digits are significant: A- differs from A, and 1.10 from 1.1.
    """
    key = unicodedata.normalize("NFKC", label).casefold().strip().removesuffix(".")
    key = "".join(character for character in key if unicodedata.category(character) != "Cf")  # zero-width marks
    key = re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])", "", key)
    key = re.sub(r"[\s_]+", " ", key).strip()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", key)


class ClassNameResolver:
    """Maps each cell of a label column to its class, which is named by its first spelling.

    Args:
        labels: The column's distinct values, which determine whether `NA` is a class and whether `a, b` is two.

    Attributes:
        spellings: The spellings that `resolve_name` has seen, by normalized label, in order of appearance.
        compound_labels: The labels that contain a list separator but are read as one class.
    """

    def __init__(self, labels: Iterable[str]) -> None:
        self.spellings: dict[str, list[str]] = {}
        self.compound_labels: list[str] = []
        keys_by_label = {label.strip(): normalize_label(label) for label in labels if label != "None"}
        class_labels = {label for label, key in keys_by_label.items() if not _PLACEHOLDER_PATTERN.fullmatch(key)}
        self._class_keys = {keys_by_label[label] for label in class_labels}
        self._first_part_keys = {normalize_label(_LIST_SEPARATOR_PATTERN.split(label)[0]) for label in class_labels}
        # Among region codes, NA is North America. Among ISO 639-3 codes, nan is Min Nan.
        if all(name.isupper() and len(name) <= 5 for name in class_labels):
            self._class_keys.add("na")
        if len(class_labels) > 20 and all(len(name) == 3 and name.isalpha() for name in class_labels):
            self._class_keys.add("nan")
        if "+" in class_labels:
            self._class_keys.add("-")
        self._parsed_labels: dict[str, str] = {}

    def parse_label(self, cell: Any) -> str:
        """Return the cell's label, or "" if it is blank or a placeholder such as N/A.

        Raises:
            InvalidCellError: The cell contains several labels.
        """
        labels = parse_texts(cell)
        label = labels[0] if len(labels) == 1 else str(labels)
        if label not in self._parsed_labels:
            key = normalize_label(label)
            is_placeholder = key not in self._class_keys and _PLACEHOLDER_PATTERN.fullmatch(key)
            if not is_placeholder and self._has_several_labels(label):
                remedy = "keep one label in each row, or rename the class without the separator if it is one class"
                raise InvalidCellError(f"{label[:80]!r} contains several labels, but a text has one class: {remedy}")
            self._parsed_labels[label] = "" if is_placeholder else label
        return self._parsed_labels[label]

    def resolve_name(self, label: str) -> str:
        """Record the label's spelling, and return the first spelling of its class."""
        spellings = self.spellings.setdefault(normalize_label(label), [])
        if not spellings and _LIST_SEPARATOR_PATTERN.search(label):
            self.compound_labels.append(label)
        if label not in spellings:
            spellings.append(label)
        return spellings[0]

    def _has_several_labels(self, label: str) -> bool:
        parts = [normalize_label(part) for part in _LIST_SEPARATOR_PATTERN.split(label) if part.strip()]
        if len(parts) > 1 and (parts[0] in self._class_keys or not self._first_part_keys.isdisjoint(parts[1:])):
            return True
        # A slash or a plus is common within one name, as in Hardware/Printer, so every part must be a class.
        parts = [normalize_label(part) for part in _ANY_SEPARATOR_PATTERN.split(label) if part.strip()]
        return len(parse_text_list(label)) > 1 or (len(parts) > 1 and self._class_keys.issuperset(parts))
