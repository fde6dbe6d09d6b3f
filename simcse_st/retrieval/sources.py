"""Identify which recorded source a table or directory is, including after a move or under a new file name."""

import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from simcse_st.errors import SimCSEError, escape_control_characters
from simcse_st.retrieval.store.database import NO_SOURCE, UNKNOWN_SOURCE, DocumentKey, SourceRecord
from simcse_st.storage.paths import expand_path, is_local_path

MissingPolicy = Literal["default", "remove", "keep"]


@dataclass(frozen=True)
class SourceRequest:
    """A source that is being added.

    Args:
        source: Its location and reading options. `SourceCatalog.resolve_source` assigns its key.
        previous_source: The recorded source of which it is a moved copy or a newer export.
        missing_policy: What an update does with the documents that the source no longer has.
    """

    source: SourceRecord
    previous_source: str | Path | None = None
    missing_policy: MissingPolicy = "default"


def describe_location(location: str | Path, index_directory: Path) -> SourceRecord:
    """Build a source record that has only a location.

    Args:
        location: A local path or a Hub dataset id.
        index_directory: The directory to which the record's relative path refers.

    Returns:
        The record, with no key.
    """
    if not is_local_path(location):
        return SourceRecord(location=_to_unicode(location))
    path = _make_absolute(location)
    relative_path = os.path.relpath(path, _make_absolute(index_directory))
    return SourceRecord(
        location=_to_unicode(path), location_from_index=_to_unicode(relative_path), is_directory=path.is_dir()
    )


def list_source_paths(source: SourceRecord, index_directory: Path) -> list[Path]:
    """List the candidate paths of a local source: the recorded one, and the one if it moved with the index."""
    if source.location_from_index is None:
        return []
    return [Path(source.location), _make_absolute(index_directory / source.location_from_index)]


def relocate_source(source: SourceRecord, old_index_directory: Path, new_index_directory: Path) -> SourceRecord:
    """Copy a source record for an index in another directory."""
    for path in list_source_paths(source, old_index_directory):
        if is_local_path(path):
            relocated_source = describe_location(path, new_index_directory)
            return source.model_copy(update=relocated_source.model_dump(include={"location", "location_from_index"}))
    return source


class SourceCatalog:
    """The sources of one index.

    Args:
        index_directory: The index's directory.
        sources: Its source records, the most recently added last.
        list_documents: Lists its documents. It scans the index, so it is called at most once.
    """

    def __init__(
        self, index_directory: Path, sources: Sequence[SourceRecord], list_documents: Callable[[], list[DocumentKey]]
    ) -> None:
        self.index_directory = index_directory
        self.sources = sources
        self._list_documents = list_documents

    @cached_property
    def documents(self) -> list[DocumentKey]:
        """The keys of all stored documents."""
        return self._list_documents()

    def find_by_location(self, location: str | Path) -> SourceRecord | None:
        """Find the source that was recorded at a path or Hub id. The path need not exist any more."""
        real_path = os.path.realpath(_to_unicode(_make_absolute(location)))
        matches = []
        for source in self.sources:
            for priority, path in enumerate(list_source_paths(source, self.index_directory)):
                if os.path.realpath(path) == real_path:
                    matches.append((priority, source))
        matches += [(0, source) for source in self.sources if source.location == str(location)]
        if not matches:
            return None
        _, best_source = min(matches, key=lambda match: match[0])
        return best_source

    def find_named_source(self, request: SourceRequest) -> SourceRecord | None:
        """Find the source that `previous_source` names, or else the one at the request's location."""
        if request.previous_source is None:
            return self._find_at_requested_location(request.source)
        previous_record = self.find_by_location(request.previous_source)
        # A repeated command names a location that its first run has replaced.
        previous_record = previous_record or self._find_at_requested_location(request.source)
        if previous_record is None or previous_record.is_directory != request.source.is_directory:
            locations = ", ".join(source.location for source in self._list_sources_of_kind(request.source)) or "none"
            raise SimCSEError(
                escape_control_characters(
                    f"--previous-source {request.previous_source} is not a recorded source of {self.index_directory} "
                    f"(candidates: {locations}): correct it or omit it"
                )
            )
        return previous_record

    def find_previous_export(
        self, requested: SourceRecord, digests: Mapping[str, int], update: bool
    ) -> SourceRecord | None:
        """Find the table of which a table at a new location is another export.

        Args:
            requested: The new table.
            digests: The digest of each of its texts, by id.
            update: Without an update, a table that still exists remains a source of its own.

        Returns:
            The most recent table that has largely the same rows, if there is one.
        """
        for source in reversed(self._list_sources_of_kind(requested)):
            if source.numbered == requested.numbered and (update or not self._is_source_present(source)):
                stored_digests = self._get_digests(source)
                if _is_same_table(stored_digests, digests, requested.numbered):
                    return source
        return None

    def resolve_source(
        self, request: SourceRequest, digests: Mapping[str, int], update: bool
    ) -> tuple[SourceRecord, set[int]]:
        """Decide which source a request continues, or allocate a new one.

        Args:
            request: The source that is being added.
            digests: The digest of each of its documents, by id without a prefix.
            update: Whether the index is to mirror it.

        Returns:
            The record to store, and the keys of the records that it replaces, including its own.
        """
        requested = request.source
        recorded_source = self.find_named_source(request)
        if recorded_source is None and requested.is_directory:
            recorded_source = self._find_moved_directory(requested, digests, update)
        elif recorded_source is None:
            recorded_source = self.find_previous_export(requested, digests, update)
        if recorded_source is None:
            key = max((source.key for source in self.sources), default=NO_SOURCE) + 1
            prefix = self._choose_id_prefix(requested, digests, key) if requested.is_directory else ""
            return requested.model_copy(update={"key": key, "id_prefix": prefix}), {key}
        if recorded_source.numbered and not requested.numbered:
            raise SimCSEError(
                escape_control_characters(
                    f"{requested.location} now has ids, but its rows in {self.index_directory} are identified by "
                    "line number: rebuild the index with --overwrite"
                )
            )
        retained_fields = recorded_source.model_dump(
            include={"key", "id_prefix", "number_offset", "has_resolved_unknown_rows"}
        )
        superseded_source = self._find_at_requested_location(requested) or recorded_source
        return requested.model_copy(update=retained_fields), {recorded_source.key, superseded_source.key}

    def _list_sources_of_kind(self, requested: SourceRecord) -> list[SourceRecord]:
        return [source for source in self.sources if source.is_directory == requested.is_directory]

    def _find_at_requested_location(self, requested: SourceRecord) -> SourceRecord | None:
        source = self.find_by_location(requested.location)
        return source if source and source.is_directory == requested.is_directory else None

    def _is_source_present(self, source: SourceRecord) -> bool:
        paths = list_source_paths(source, self.index_directory)
        return not paths or any(map(is_local_path, paths))

    @cached_property
    def _documents_by_source(self) -> dict[int, list[DocumentKey]]:
        groups = defaultdict(list)
        for document in self.documents:
            groups[document.source].append(document)
        return groups

    def _get_digests(self, source: SourceRecord) -> dict[str, int]:
        source_documents = self._documents_by_source.get(source.key, [])
        return {document.id.removeprefix(source.id_prefix): document.digest for document in source_documents}

    def _find_moved_directory(
        self, requested: SourceRecord, digests: Mapping[str, int], update: bool
    ) -> SourceRecord | None:
        """Unrelated directories share names such as README.md, so only a close match counts as a move."""
        ambiguous_source = None
        for source in self._list_sources_of_kind(requested):
            source_paths = list_source_paths(source, self.index_directory)
            if any(path in Path(requested.location).parents for path in source_paths):
                raise SimCSEError(
                    escape_control_characters(
                        f"{requested.location} is inside {source.location}, which {self.index_directory} already "
                        "contains: pass that directory as the source, with --update"
                    )
                )
            stored_digests = self._get_digests(source)
            shared_ids = stored_digests.keys() & digests.keys()
            identical_count = len(stored_digests.items() & digests.items())
            is_similar = 2 * identical_count >= len(stored_digests) and 2 * len(shared_ids) >= len(digests)
            is_present = self._is_source_present(source)
            if is_similar and not is_present:
                return source
            has_shared_content = not set(stored_digests.values()).isdisjoint(digests.values())
            if is_similar or (not is_present and (shared_ids or has_shared_content)):
                ambiguous_source = source
        if ambiguous_source and update:
            raise SimCSEError(
                escape_control_characters(
                    f"{requested.location} is not a source of {self.index_directory}, but resembles "
                    f"{ambiguous_source.location}: add --previous-source {shlex.quote(ambiguous_source.location)} "
                    "if it replaces that directory, or omit --update to add it separately"
                )
            )
        return None

    def _choose_id_prefix(self, requested: SourceRecord, digests: Mapping[str, int], key: int) -> str:
        """The first directory keeps its default prefix. A later one gets the shortest unused suffix of its path."""
        default_digests = {requested.id_prefix + document_id: digest for document_id, digest in digests.items()}
        unowned_digests = {row.id: row.digest for row in self.documents if row.source in (NO_SOURCE, UNKNOWN_SOURCE)}
        if unowned_digests and (
            unowned_digests.keys() <= default_digests.keys()
            or _is_same_table(unowned_digests, default_digests, numbered=False)
        ):
            return requested.id_prefix  # an earlier release indexed this directory
        used_prefixes = {source.id_prefix for source in self._list_sources_of_kind(requested)}
        stored_ids = {document.id for document in self.documents}
        if requested.id_prefix not in used_prefixes and stored_ids.isdisjoint(default_digests):
            return requested.id_prefix
        parts = Path(requested.location).parts[1:]
        for part_count in range(1, len(parts) + 1):
            prefix = "/".join(parts[-part_count:]) + "/"
            if prefix not in used_prefixes and not any(document_id.startswith(prefix) for document_id in stored_ids):
                return prefix
        return f"source-{key}/"


def _is_same_table(stored_digests: Mapping[str, int], digests: Mapping[str, int], numbered: bool) -> bool:
    """Unrelated tables share ids such as 1, 2 and 3, so a third of the shared ids must also have the same text."""
    if numbered:
        identical_count = len({*stored_digests.values()} & {*digests.values()})
        shared_count = identical_count
    else:
        identical_count = len(stored_digests.items() & digests.items())
        shared_count = len(stored_digests.keys() & digests.keys())
    has_overlap = 2 * shared_count >= min(len(stored_digests), len(digests))
    return identical_count > 0 and has_overlap and 3 * identical_count >= shared_count


def _make_absolute(location: str | Path) -> Path:
    """Symbolic links stay unresolved, since a link such as latest.csv names one source as its target changes."""
    return Path(os.path.abspath(expand_path(location)))  # noqa: PTH100


def _to_unicode(location: str | Path) -> str:
    """A file name need not be valid Unicode, which JSON requires."""
    return os.fsencode(location).decode(errors="backslashreplace")
