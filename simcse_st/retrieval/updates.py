"""Synchronize an index with documents: find the new, changed and missing ones, and encode only new passages."""

import logging
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, repeat
from pathlib import Path

import numpy as np

from simcse_st.errors import SimCSEError, escape_control_characters
from simcse_st.retrieval.documents import Documents
from simcse_st.retrieval.long_documents import (
    LONG_TEXT_LENGTH,
    MAX_LONG_TEXT_SHARE,
    count_long_texts,
    require_short_texts,
)
from simcse_st.retrieval.sources import SourceCatalog, SourceRequest
from simcse_st.retrieval.store.database import (
    NO_SOURCE,
    UNKNOWN_SOURCE,
    DocumentKey,
    DocumentRecord,
    SourceRecord,
    Span,
    hash_content,
)
from simcse_st.retrieval.store.writer import IndexWriter

logger = logging.getLogger(__name__)

PassageEncoder = Callable[[Sequence[str]], Iterator[np.ndarray]]  # texts or image paths -> chunks of embeddings
DocumentSplitter = Callable[[str], Sequence[Span]]

_EMBEDDING_CHUNK_SIZE = 8192
_NO_FIELDS: Mapping[str, str] = {}
_ID_COLUMN_HINT = "specify the id column with --columns ID TEXT"


@dataclass(frozen=True)
class ChangeSummary:
    """The ids that one addition affected. `kept_missing_ids` are no longer in their source, but stay in the index."""

    added_ids: Sequence[str] = ()
    changed_ids: Sequence[str] = ()
    removed_ids: Sequence[str] = ()
    kept_missing_ids: Sequence[str] = ()


@dataclass
class _PlannedChanges:
    added: list[DocumentRecord] = field(default_factory=list)  # including the new versions of `replaced`
    replaced: list[DocumentRecord] = field(default_factory=list)
    removed: list[DocumentRecord] = field(default_factory=list)
    unchanged_numbers: set[int] = field(default_factory=set)
    kept_missing_ids: list[str] = field(default_factory=list)


class ChangePlan:
    """The difference between an index and some documents. Planning writes nothing, so an error changes nothing.

    Args:
        writer: The index.
        documents: The documents to add.
        request: Their source, or None if a program passed them in a list.
        update: Replace changed documents and, if there is a source, remove those that it no longer has.
    """

    def __init__(self, writer: IndexWriter, documents: Documents, request: SourceRequest | None, update: bool) -> None:
        self._writer = writer
        self._documents = documents
        self._update = update
        self._changes = _PlannedChanges()
        self._catalog = SourceCatalog(writer.database.directory, writer.state.sources, writer.database.list_documents)
        self._source: SourceRecord | None = None
        self._source_keys: set[int] = set()
        records = list(_build_records(documents))
        if request:
            digests = {record.id: record.digest for record in records}
            source, self._source_keys = self._catalog.resolve_source(request, digests, update)
            self._source = source
            records = [record._replace(id=source.id_prefix + record.id, source=source.key) for record in records]
        if documents.numbered and not documents.source_keys:
            self._match_by_content(records)
        else:
            self._match_by_id(records)
        if request and update:
            self._plan_missing_documents(request, {record.digest for record in records})

    def require_short_texts(self) -> None:
        """Raise SimCSEError if long texts would exceed `MAX_LONG_TEXT_SHARE` of the index."""
        added_texts = [record.text for record in self._changes.added]
        long_count = count_long_texts(added_texts)
        if long_count <= MAX_LONG_TEXT_SHARE * len(added_texts):
            return
        erased_texts = [record.text for record in self._changes.replaced + self._changes.removed]
        query = "SELECT count(*) FROM documents WHERE length(CAST(text AS TEXT)) > ?"
        long_count += self._writer.database.fetch_value(query, LONG_TEXT_LENGTH) - count_long_texts(erased_texts)
        require_short_texts(long_count, self._writer.state.documents + len(added_texts) - len(erased_texts))

    def commit_changes(self, split_document: DocumentSplitter, encode_passages: PassageEncoder) -> ChangeSummary:
        """Encode the new passages, and apply the plan in one transaction.

        Args:
            split_document: Returns the passage offsets of a text.
            encode_passages: Yields the embeddings of passages, in chunks of shape [chunk_size, dimension].

        Returns:
            The ids that were affected.
        """
        changes = self._changes
        state = self._writer.state
        if skipped_count := len(self._documents.ids) - len(changes.added):
            logger.info("Skipped %d rows that the index contains already.", skipped_count)
        if not changes.added and self._source is None:
            return ChangeSummary()
        added = [record._replace(spans=split_document(record.text)) for record in changes.added]
        if passage_counts := [len(record.spans) for record in added if len(record.spans) > 1]:
            logger.info("Split %d long texts into %d passages.", len(passage_counts), sum(passage_counts))
        if added:
            state.columns = list(dict.fromkeys([*state.columns, *self._documents.columns]))
            state.has_ids |= not self._documents.numbered
        erased = changes.replaced + changes.removed
        reusable = [] if self._documents.are_images else erased
        new_sources = self._record_source()
        embedding_chunks = _iter_passage_embeddings(self._writer, added, reusable, encode_passages)
        self._writer.commit_changes(added, embedding_chunks, erased, new_sources)
        changed_ids = dict.fromkeys(record.id for record in changes.replaced)
        return ChangeSummary(
            added_ids=[record.id for record in added if record.id not in changed_ids],
            changed_ids=list(changed_ids),
            removed_ids=[record.id for record in changes.removed],
            kept_missing_ids=changes.kept_missing_ids,
        )

    def _record_source(self) -> dict[int, int]:
        """Store the source's record, and return the reassignments: a document belongs to its most recent source."""
        if self._source is None:
            return {}
        other_sources = [source for source in self._catalog.sources if source.key not in self._source_keys]
        self._writer.state.sources = [*other_sources, self._source]
        return {
            document.number: self._source.key
            for document in self._catalog.documents
            if document.source != self._source.key
            and (document.number in self._changes.unchanged_numbers or document.source in self._source_keys)
        }

    def _match_by_id(self, records: Sequence[DocumentRecord]) -> None:
        records_by_id: dict[str, DocumentRecord] = {}
        for record in records:
            first_record = records_by_id.setdefault(record.id, record)
            if first_record is not record:
                if first_record != record:
                    difference = "texts" if first_record.text != record.text else "rows"
                    raise SimCSEError(
                        f"the id {record.id!r} is assigned to two different {difference}: change one of them"
                    )
            elif stored := self._writer.find_document(record.id):
                self._compare_records(record, stored)
            else:
                self._changes.added.append(record)
        prefix = self._source.id_prefix if self._source else ""
        for blank_id in dict.fromkeys(prefix + row_id for row_id in self._documents.blank_ids):
            if blank_id in records_by_id:
                continue
            if stored := self._writer.find_document(blank_id):
                self._require_ownership(stored)
                if not self._update:
                    raise SimCSEError(
                        f"document id {blank_id!r} is now blank in the source: to remove it, add --update"
                    )
                self._changes.removed.append(stored)

    def _compare_records(self, record: DocumentRecord, stored: DocumentRecord) -> None:
        record = record._replace(fields={**stored.fields, **record.fields})
        # A migrated index has no digests of its images' files, so they are compared only in an update.
        ignores_digest = self._documents.are_images and not self._update
        same_content = record.text == stored.text and (record.digest == stored.digest or ignores_digest)
        if same_content and _drop_empty_fields(record.fields) == _drop_empty_fields(stored.fields):
            self._changes.unchanged_numbers.add(stored.number)
            return
        if not same_content:
            self._require_ownership(stored)
        if not self._update:
            difference = "sets of kept fields" if same_content else "texts"
            raise SimCSEError(
                f"the id {record.id!r} is assigned to two different {difference}: to replace it, add --update"
            )
        self._changes.added.append(record if self._source else record._replace(source=stored.source))
        self._changes.replaced.append(stored)

    def _require_ownership(self, stored: DocumentRecord) -> None:
        """Two tables may use one id for different things, so a source cannot replace another's text."""
        if self._source and not self._writer.state.has_ids:
            raise SimCSEError(
                f"the id {stored.id!r} is the line number of another text in the index, which was built without ids: "
                "rebuild it with --overwrite"
            )
        if self._source is None or stored.source in (NO_SOURCE, UNKNOWN_SOURCE, *self._source_keys):
            return
        owner = next(source for source in self._catalog.sources if source.key == stored.source)
        remedy = "change the id, `simcse-st remove` it, or choose another --out"
        if owner.is_directory == self._source.is_directory:
            flags = f"--update --previous-source {shlex.quote(owner.location)}"
            remedy = f"if this source is a newer version of that one, use {flags}; otherwise {remedy}"
        raise SimCSEError(
            escape_control_characters(
                f"the id {stored.id!r} is assigned to two different texts, in {owner.location} and in "
                f"{self._source.location}: {remedy}"
            )
        )

    def _match_by_content(self, records: Sequence[DocumentRecord]) -> None:
        """Rows without ids are identified by their text and fields. A new row gets a number that was never used."""
        state = self._writer.state
        changes = self._changes
        if state.has_ids:
            raise SimCSEError(f"the index has ids, and these texts have none: {_ID_COLUMN_HINT}")
        if state.documents and not set(self._documents.columns) <= set(state.columns):
            raise SimCSEError(f"--keep cannot add a column to rows without ids: add --overwrite, or {_ID_COLUMN_HINT}")

        @cache  # a text may have thousands of duplicates
        def match_duplicates(digest: int, fields: frozenset[tuple[str, str]]) -> bool:
            numbers = [number for number, stored in find_duplicates(digest) if fields <= stored.items()]
            changes.unchanged_numbers.update(numbers)
            return bool(numbers)

        find_duplicates = cache(self._writer.find_duplicates)
        new_records = list(records)
        if state.documents:
            new_records = [
                record
                for record in records
                if not match_duplicates(record.digest, frozenset(_drop_empty_fields(record.fields).items()))
            ]
        if self._update and self._source is None and len(changes.unchanged_numbers) < state.documents:
            raise SimCSEError(
                f"without ids, --update cannot identify the changed rows: add --overwrite, or {_ID_COLUMN_HINT}"
            )
        offset = state.last_number
        if self._source:
            is_recorded = any(source.key == self._source.key for source in self._catalog.sources)
            last_offset = self._source.number_offset if is_recorded else offset
            # Lines that were appended to a file keep its numbering, unless another file has continued it.
            if all(last_offset + int(record.id) > offset for record in new_records):
                offset = last_offset
            self._source.number_offset = offset
        changes.added = [record._replace(id=str(offset + int(record.id))) for record in new_records]
        state.last_number = max([state.last_number, *(offset + int(record.id) for record in records)])

    def _plan_missing_documents(self, request: SourceRequest, digests: set[int]) -> None:
        """Plan the removal or retention of the stored documents that the source no longer has."""
        source = self._source
        assert source is not None
        changes = self._changes
        source_keys = self._source_keys if source.has_resolved_unknown_rows else {UNKNOWN_SOURCE, *self._source_keys}
        source_documents = [document for document in self._catalog.documents if document.source in source_keys]
        matched_numbers = changes.unchanged_numbers | {record.number for record in changes.replaced + changes.removed}
        missing = [document for document in source_documents if document.number not in matched_numbers]
        if request.missing_policy != "remove":  # a damaged file, or a missing converter, must not erase a document
            unreadable_ids = {source.id_prefix + file_id for file_id in self._documents.unreadable_ids}
            changes.kept_missing_ids = [document.id for document in missing if document.id in unreadable_ids]
            missing = [document for document in missing if document.id not in unreadable_ids]
        if missing and request.missing_policy == "default":
            _require_unambiguous_removal(source, missing, len(source_documents), digests)
        source.has_resolved_unknown_rows = True
        if request.missing_policy == "keep":
            changes.kept_missing_ids += [document.id for document in missing]
            return
        for document in missing:
            changes.removed.extend(self._writer.database.iter_documents("number = ?", document.number))


def _require_unambiguous_removal(
    source: SourceRecord, missing: Sequence[DocumentKey], stored_count: int, digests: set[int]
) -> None:
    """A file missing from a directory was deleted or renamed. A row missing from a table may be just unexported."""
    if any(document.source == UNKNOWN_SOURCE for document in missing):
        ambiguity = "this index predates recorded sources, so they may have been deleted or come from another source"
    elif not source.is_directory:
        ambiguity = "they may have been deleted, or only left out of this export"
    elif 2 * sum(document.digest not in digests for document in missing) > stored_count:
        ambiguity = "that is most of the directory, which may be incomplete"
    else:
        return
    example_ids = ", ".join(repr(document.id) for document in missing[:3])
    if len(missing) > 3:
        example_ids += ", ..."
    raise SimCSEError(
        escape_control_characters(
            f"{source.location} lacks {len(missing):,} of {stored_count:,} indexed documents ({example_ids}); "
            f"{ambiguity}. Nothing was changed: add --remove-missing to remove them, or --keep-missing to keep them"
        )
    )


def _build_records(documents: Documents) -> Iterator[DocumentRecord]:
    column_names = list(documents.columns)
    field_rows = zip(*(column[:] for column in documents.columns.values()), strict=True) if column_names else repeat(())
    source_keys = documents.source_keys or repeat(NO_SOURCE)
    for row_id, text, row, source_key in zip(
        documents.ids[:], documents.texts[:], field_rows, source_keys, strict=False
    ):
        digest = hash_content(Path(text).read_bytes() if documents.are_images else text)
        fields = dict(zip(column_names, row, strict=True)) if column_names else _NO_FIELDS
        yield DocumentRecord(row_id, text, fields, digest, source=source_key)


def _drop_empty_fields(fields: Mapping[str, str]) -> dict[str, str]:
    return {name: cell for name, cell in fields.items() if cell}


def _iter_passage_embeddings(
    writer: IndexWriter,
    added: Sequence[DocumentRecord],
    reusable: Sequence[DocumentRecord],
    encode_passages: PassageEncoder,
) -> Iterator[np.ndarray]:
    """Yield the embeddings of the added passages in chunks. A passage that is also in `reusable` is not encoded."""
    stored_rows = {}
    for record in reusable:
        for row, (start, stop) in enumerate(record.spans, record.number):
            stored_rows[record.text[start:stop]] = row
    passages = [record.text[start:stop] for record in added for start, stop in record.spans]
    new_passages = [passage for passage in passages if passage not in stored_rows]
    new_embeddings = chain.from_iterable(encode_passages(new_passages) if new_passages else ())
    for chunk_start in range(0, len(passages), _EMBEDDING_CHUNK_SIZE):
        embeddings = [
            writer.embeddings[stored_rows[passage]] if passage in stored_rows else next(new_embeddings)
            for passage in passages[chunk_start : chunk_start + _EMBEDDING_CHUNK_SIZE]
        ]
        yield np.array(embeddings)
