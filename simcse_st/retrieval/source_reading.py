"""Read a source with the columns, encoding and metadata columns that its index has recorded."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from simcse_st.data.rows import TableScanner
from simcse_st.data.tables import ReadOptions
from simcse_st.errors import SimCSEError, escape_control_characters
from simcse_st.retrieval.document_loading import ModelLoader, load_documents
from simcse_st.retrieval.documents import Documents
from simcse_st.retrieval.sources import SourceCatalog, SourceRequest
from simcse_st.retrieval.store.database import SourceRecord, hash_content
from simcse_st.storage.paths import expand_path

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceReader:
    """Reads one table or directory for an index.

    Args:
        location: The source, as the user passed it.
        catalog: The index's sources, which is empty for a new index.
        load_model: Loads the index's model. It is called only for a directory with images.
        keep: The columns that the user asked to keep, or None.
        stored_keep: The columns that the index keeps already.
        overwrite: Whether the source replaces the whole index.
    """

    location: str | Path
    catalog: SourceCatalog
    load_model: ModelLoader
    keep: Sequence[str] | None
    stored_keep: Sequence[str]
    overwrite: bool

    def read_source(self, request: SourceRequest, update: bool) -> tuple[Documents, SourceRequest]:
        """Read the documents. An option in the request overrides the recorded one.

        Args:
            request: The source, with the `columns` and `encoding` that the user passed.
            update: Whether the index is to mirror the source.

        Returns:
            The documents, and the request with the options that were used.
        """
        requested = request.source
        if recorded_source := self.catalog.find_named_source(request):
            documents, source = self._read_documents_with_defaults(requested, recorded_source)
        else:
            documents, source = self._read_unrecorded_source(requested, update or self.overwrite)
        if documents.are_images:
            documents, source = self._split_image_prefix(documents, source)
        return documents, replace(request, source=source)

    def _read_unrecorded_source(self, requested: SourceRecord, update: bool) -> tuple[Documents, SourceRecord]:
        """A new export has a new file name, so the options of earlier tables are tried on it."""
        if requested.is_directory:
            return self._read_documents(requested)
        tables = [source for source in self.catalog.sources if not source.is_directory]
        tables_by_options = {
            (*source.columns, source.encoding): source for source in tables if source.columns or source.encoding
        }
        for recorded_source in reversed(tables_by_options.values()):
            if not self._has_columns(_apply_defaults(requested, recorded_source)):
                continue
            documents, source = self._read_documents_with_defaults(requested, recorded_source)
            # Column names either fit a file or fail. Column numbers and an encoding also fit unrelated files.
            has_column_names = bool(source.columns) and not any(name.isdigit() for name in source.columns)
            if source.encoding == requested.encoding and (has_column_names or source.columns == requested.columns):
                return documents, source
            digests = dict(zip(documents.ids[:], map(hash_content, documents.texts[:]), strict=True))
            if self.catalog.find_previous_export(source, digests, update):
                return documents, source
            source_with_columns = requested.model_copy(update={"columns": source.columns})
            if has_column_names and self._has_columns(source_with_columns):
                return self._read_documents(source_with_columns)
        return self._read_documents(requested)

    def _read_documents_with_defaults(
        self, requested: SourceRecord, recorded_source: SourceRecord
    ) -> tuple[Documents, SourceRecord]:
        source = _apply_defaults(requested, recorded_source)
        if self.overwrite and not source.is_directory and not self._has_columns(source):
            return self._read_documents(requested)
        documents, source = self._read_documents(source)
        if source.encoding and not requested.encoding and _is_mojibake(documents, source.encoding):
            return self._read_documents(source.model_copy(update={"encoding": None}))
        return documents, source

    def _read_documents(self, source: SourceRecord) -> tuple[Documents, SourceRecord]:
        keep = self._select_metadata_columns(source)
        documents = load_documents(self.location, self.load_model, source.columns, source.encoding, keep)
        return documents, source.model_copy(update={"numbered": documents.numbered})

    def _select_metadata_columns(self, source: SourceRecord) -> Sequence[str]:
        if source.is_directory or (self.overwrite and self.keep is not None):
            return self.keep or ()
        if self.keep is None and not self.overwrite:
            return self.stored_keep
        # A stored column that `keep` omits is still read, or an update would leave its old values.
        keep = list(self.keep or ())
        for name in self.stored_keep:
            if name not in keep and self._has_columns(source, name):
                keep.append(name)
            elif name not in keep and self.overwrite:
                logger.warning(
                    escape_control_characters(
                        f"{self.location} has no column {name!r}, so the index no longer keeps it."
                    )
                )
        return keep

    def _has_columns(self, source: SourceRecord, *metadata_names: str) -> bool:
        try:
            scanner = TableScanner(self.location, ReadOptions(source.columns, source.encoding), "documents", "")
            for name in metadata_names:
                scanner.find_column(name)
        except SimCSEError:  # an error with another cause is raised again when the documents are read
            return False
        return True

    def _split_image_prefix(self, documents: Documents, source: SourceRecord) -> tuple[Documents, SourceRecord]:
        """An image's id starts with the directory path that was first passed, even if later calls use an alias."""
        directory = expand_path(self.location)
        ids = [Path(image_id).relative_to(directory).as_posix() for image_id in documents.ids]
        prefix = documents.ids[0].removesuffix(ids[0]).encode(errors="backslashreplace").decode()
        return replace(documents, ids=ids), source.model_copy(update={"id_prefix": prefix})


def _apply_defaults(requested: SourceRecord, recorded_source: SourceRecord) -> SourceRecord:
    options = {
        "columns": requested.columns or recorded_source.columns,
        "encoding": requested.encoding or recorded_source.encoding,
    }
    return requested.model_copy(update=options)


def _is_mojibake(documents: Documents, encoding: str) -> bool:
    """Whether the file has been saved as UTF-8 since `encoding` was recorded. Legacy code pages accept any bytes."""
    texts = [text for text in documents.texts[:] if not text.isascii()]
    try:
        utf8_texts = [text.encode(encoding).decode("utf-8") for text in texts]
    except UnicodeError:
        return False
    return utf8_texts != texts
