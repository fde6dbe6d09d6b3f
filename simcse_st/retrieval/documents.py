"""Texts or images with their ids and metadata, ready to be encoded or indexed."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from simcse_st.encoding.protocol import Encoder
from simcse_st.errors import SimCSEError
from simcse_st.retrieval.store.database import DocumentRecord

Fields = Sequence[Mapping[str, Any]]

_SURROGATE_PATTERN = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class Documents:
    """A collection of documents, stored by column.

    Attributes:
        ids: The id of each document.
        texts: The text of each document, or the path of each image.
        numbered: Whether the ids are only record numbers, counted from 1.
        are_images: Whether `texts` are image paths.
        columns: The metadata columns (--keep), by name.
        blank_ids: The ids of the source's records that have no text.
        unreadable_ids: The ids of the source's files that could not be read.
        source_keys: The source key of each document, if they were read from an index.
    """

    ids: Sequence[str]
    texts: Sequence[str]
    numbered: bool
    are_images: bool = False
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    blank_ids: Sequence[str] = ()
    unreadable_ids: Sequence[str] = ()
    source_keys: Sequence[int] = ()

    @classmethod
    def from_texts(cls, texts: Sequence[str], ids: Sequence[str] | None = None, fields: Fields | None = None) -> Self:
        """Validate the documents that a program passes.

        Args:
            texts: The texts.
            ids: One id for each text. The default is their numbers, from 1.
            fields: One metadata dictionary for each text.

        Returns:
            The documents, with ids and metadata values converted to strings.
        """
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise SimCSEError("texts must be a list of strings, not a single string or a list with other types")
        for parameter_name, values in (("ids", ids), ("fields", fields)):
            if values is not None and (isinstance(values, str | Mapping) or len(values) != len(texts)):
                raise SimCSEError(f"{parameter_name} must be a list of length {len(texts)}, one item for each text")
        for text in texts:
            if not text.isascii() and _SURROGATE_PATTERN.search(text):
                raise SimCSEError(f"the text {text[:60]!r} is not valid Unicode: check its encoding")
        document_ids = range(1, len(texts) + 1) if ids is None else ids
        columns = convert_fields_to_columns(fields or ())
        return cls(list(map(str, document_ids)), list(texts), numbered=ids is None, columns=columns)

    @classmethod
    def from_records(cls, records: Sequence[DocumentRecord], *, numbered: bool, are_images: bool) -> Self:
        """Convert the stored documents of an index, so that they can be embedded again."""
        return cls(
            ids=[record.id for record in records],
            texts=[record.text for record in records],
            numbered=numbered,
            are_images=are_images,
            columns=convert_fields_to_columns([record.fields for record in records]),
            source_keys=[record.source for record in records],
        )

    def iter_embeddings(self, encoder: Encoder, *, normalize: bool) -> Iterator[np.ndarray]:
        """Encode the documents in order.

        Args:
            encoder: An encoder of images if `are_images`, and otherwise of texts.
            normalize: Whether to scale each embedding to unit length.

        Returns:
            An iterator of float32 chunks of shape [chunk_size, dimension].
        """
        if not self.are_images:
            return encoder.stream(self.texts, normalize=normalize)
        from simcse_st.retrieval.images import ImageFiles  # it imports Pillow, which keyword search does not need

        return encoder.stream(ImageFiles([Path(text) for text in self.texts]), normalize=normalize)


def convert_fields_to_columns(fields: Fields) -> dict[str, list[str]]:
    """Transpose one dictionary per document to one list of strings per name. A missing value becomes ""."""
    names = dict.fromkeys(name for row in fields for name in row)
    columns = {}
    for name in names:
        columns[str(name)] = [_format_field(row.get(name)) for row in fields]
    return columns


def _format_field(value: Any) -> str:
    """Format a value as the file readers do, so that one condition matches rows from either."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "bUO":
        value = value.tolist()
    if value is None:
        return ""
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
