"""The directory of an index: locking, migration, compaction and atomic replacement."""

import logging
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from simcse_st.errors import DISK_FULL_ERRNOS, SimCSEError
from simcse_st.retrieval.store import version_1
from simcse_st.retrieval.store.database import (
    APPLICATION_ID,
    EMBEDDING_FILE_HEADER,
    DocumentRecord,
    IndexDatabase,
    IndexState,
)
from simcse_st.retrieval.store.manifest import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    CorruptIndexError,
    DiskFullError,
    EmbeddingConfig,
    Manifest,
    StorePaths,
)
from simcse_st.retrieval.store.reader import IndexReader
from simcse_st.retrieval.store.version_1 import ManifestV1
from simcse_st.retrieval.store.writer import IndexWriter, open_store_writer
from simcse_st.storage import ManagedOutput, lock_directory, read_json, read_record, write_json

logger = logging.getLogger(__name__)

_LOCK_TIMEOUT_SECONDS = 10
_COMPACTION_THRESHOLD = 1000  # an index with no more removed passages than this is never compacted
_COPY_CHUNK_SIZE = 8192
_APPLICATION_ID_OFFSET = 68
_STORE_FILE_PATTERN = re.compile(r"store-[0-9a-f]{16}\.(sqlite|sqlite-journal|f32)")


class IndexDirectory:
    """Opens readers and writers of the index at `path`. Threads may share it.

    Args:
        path: The directory, which need not exist yet.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._write_lock = threading.Lock()
        self._reader_lock = threading.Lock()
        self._reader: IndexReader | None = None
        self._reader_manifest_bytes: bytes | None = None  # index.json when `_reader` was opened
        self._temporary_copy: TemporaryDirectory[str] | None = None

    def contains_index(self) -> bool:
        """Return whether any index file exists, even if others are missing."""
        return (self.path / MANIFEST_NAME).is_file() or bool(self._list_store_files())

    def get_reader(self) -> IndexReader:
        """Return the cached reader, or a new one if the index has been replaced."""
        with self._reader_lock:
            reader = self._reader  # `replace_index` may reset the attribute from another thread
            while True:
                manifest_bytes = self._read_manifest_bytes()
                if reader is not None and manifest_bytes == self._reader_manifest_bytes:
                    return reader
                try:
                    reader = self._open_reader()
                    self._reader = reader
                    self._reader_manifest_bytes = manifest_bytes
                except (SimCSEError, OSError):
                    if self._read_manifest_bytes() == manifest_bytes:  # otherwise it was just replaced, so retry
                        raise

    def read_documents(self) -> tuple[list[DocumentRecord], EmbeddingConfig, IndexState]:
        """Read everything except the embeddings, which may be corrupt. An earlier version is not migrated."""
        manifest, state = self.read_settings()
        if isinstance(manifest, ManifestV1):
            return list(manifest.iter_documents(self.path)), manifest, state
        with _open_read_transaction(self.path, manifest) as database:
            return list(database.iter_documents()), manifest, database.read_state()

    def read_settings(self) -> tuple[Manifest | ManifestV1, IndexState]:
        """Read the manifest and the state, without migrating the index or opening its embeddings."""
        manifest = self._read_manifest()
        if isinstance(manifest, ManifestV1):
            return manifest, IndexState(last_number=manifest.last_number, has_ids=manifest.has_ids)
        with _open_read_transaction(self.path, manifest) as database:
            return manifest, database.read_state()

    def save_model_location(self, manifest: Manifest, location: dict[str, Any]) -> None:
        """Record the new location of the model, unless the index has been replaced since `manifest` was read.

        Args:
            manifest: The manifest against which the model was verified.
            location: The new values of its location fields.
        """
        updated_manifest = manifest.model_copy(update={"model_from_index": None, "model_revision": None} | location)
        if updated_manifest == manifest:
            return
        # The location is only a hint, so a read-only or locked index is still searched.
        with suppress(OSError, SimCSEError), self._write_lock, lock_directory(self.path):
            if self._read_manifest() == manifest:
                write_json(self.path / MANIFEST_NAME, updated_manifest.model_dump())

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Exclude other writers, as `load_current_manifest`, `open_writer` and `replace_index` require."""
        visible_names = [path.name for path in self.path.glob("*") if not path.name.startswith(".")]
        if visible_names and not self.contains_index():
            raise SimCSEError(f"--out {self.path} is not an index, and contains {min(visible_names)}: change --out")
        with self._translate_disk_full(), self._write_lock, lock_directory(self.path, timeout=_LOCK_TIMEOUT_SECONDS):
            self._create_managed_output().discard_staged_files()  # a draft would retain texts that are removed later
            yield

    def load_current_manifest(self) -> Manifest:
        """Return the manifest, after migrating an index of an earlier version."""
        manifest = self._read_manifest()
        if isinstance(manifest, Manifest) and manifest.is_current():
            return manifest
        logger.info("Migrating %s to format version %d. Its embeddings are unchanged.", self.path, FORMAT_VERSION)
        with self.replace_index(manifest) as writer:
            self._copy_documents(manifest, writer)
        return self.load_current_manifest()

    @contextmanager
    def open_writer(self) -> Iterator[IndexWriter]:
        """Yield a writer that changes the index in place. Afterwards, compact it if most rows are removed."""
        manifest = self.load_current_manifest()
        with open_store_writer(self._require_store_files(manifest), manifest.images) as writer:
            yield writer
            state = writer.state
        if state.removals > max(_COMPACTION_THRESHOLD, state.passages // 2):
            # The change is committed, so it must not be reported as failed. The next write compacts instead.
            with suppress(DiskFullError), self.replace_index(manifest) as compaction_writer:
                self._copy_documents(manifest, compaction_writer)

    @contextmanager
    def replace_index(self, config: EmbeddingConfig, inputs: Iterable[Any] = ()) -> Iterator[IndexWriter]:
        """Build a new index, which atomically replaces any existing one when the block ends.

        Args:
            config: The model and settings of the new index.
            inputs: The command's inputs, which must not be overwritten.

        Yields:
            A writer of the empty index.
        """
        with self._translate_disk_full(), self._create_managed_output(inputs).stage_files() as staging_directory:
            with _create_index(staging_directory, config) as writer:
                yield writer
            self._reader = None  # close the old files, which Windows could otherwise not delete

    @contextmanager
    def _translate_disk_full(self) -> Iterator[None]:
        try:
            yield
        except DiskFullError as error:  # it may name a staging directory
            raise DiskFullError(self.path) from error
        except OSError as error:
            if error.errno in DISK_FULL_ERRNOS:
                raise DiskFullError(self.path) from error
            raise

    def _open_reader(self) -> IndexReader:
        manifest = self._read_manifest()
        if isinstance(manifest, Manifest) and manifest.is_current():
            self._require_store_files(manifest)
            return IndexReader(self.path, manifest)
        try:
            with self.acquire_write_lock():
                return IndexReader(self.path, self.load_current_manifest())
        except (OSError, SimCSEError) as error:
            temporary_copy = TemporaryDirectory()
            copy_path = Path(temporary_copy.name)
            with _create_index(copy_path, manifest) as writer:
                self._copy_documents(manifest, writer)
            logger.info("Searching a temporary copy of %s, which cannot be migrated in place: %s", self.path, error)
            self._temporary_copy = temporary_copy
            return IndexDirectory(copy_path).get_reader()

    def _copy_documents(self, manifest: Manifest | ManifestV1, writer: IndexWriter) -> None:
        """Copy the live documents and their embeddings, without writing to the old files.

        The keywords are recomputed from the texts, since each format version has its own terms.
        """
        if isinstance(manifest, ManifestV1):
            manifest.copy_documents(self.path, writer)
            return
        paths = self._require_store_files(manifest)
        with _open_read_transaction(self.path, manifest) as database, paths.embeddings.open("rb") as embedding_file:
            state = database.read_state()
            embeddings = database.map_embeddings(embedding_file, state)
            live_rows = np.delete(np.arange(state.passages), database.fetch_integers("row", "removals"))
            chunk_starts = range(0, len(live_rows), _COPY_CHUNK_SIZE)
            chunks = (embeddings[live_rows[start : start + _COPY_CHUNK_SIZE]] for start in chunk_starts)
            writer.state = state.model_copy(update={"documents": 0, "passages": 0, "removals": 0, "erased": 0})
            writer.commit_changes(database.iter_documents(), chunks)

    def _read_manifest_bytes(self) -> bytes | None:
        path = self.path / MANIFEST_NAME
        return path.read_bytes() if path.is_file() else None

    def _read_manifest(self) -> Manifest | ManifestV1:
        if not self.contains_index():
            raise SimCSEError(f"{self.path} is not an index: create one with `simcse-st index MODEL SRC --out INDEX`")
        path = self.path / MANIFEST_NAME
        try:
            record = read_json(path)
        except (SimCSEError, FileNotFoundError) as error:
            raise CorruptIndexError(self.path, f"{MANIFEST_NAME} cannot be read") from error
        if isinstance(record, dict) and record.get("format_version") == 1:
            return read_record(path, ManifestV1, 1)
        return read_record(path, Manifest, FORMAT_VERSION)

    def _require_store_files(self, manifest: Manifest) -> StorePaths:
        paths = manifest.get_store_paths(self.path)
        for path in paths:
            if not path.is_file():
                raise CorruptIndexError(self.path, f"{path.name} is missing")
        return paths

    def _list_store_files(self) -> list[Path]:
        candidates = self.path.glob("store-*")
        return [path for path in candidates if _STORE_FILE_PATTERN.fullmatch(path.name) and path.is_file()]

    def _create_managed_output(self, inputs: Iterable[Any] = ()) -> ManagedOutput:
        return ManagedOutput(
            self.path,
            [MANIFEST_NAME],
            inputs=inputs,
            recognize_files=self._recognize_files,
            mutable_patterns=[MANIFEST_NAME, "store-*"],
            kind="an index",
        )

    def _recognize_files(self) -> dict[str, bool]:
        """Return, by file name, whether simcse_st certainly wrote each index file.

        When the index is replaced, the uncertain files are renamed instead of deleted.
        """
        is_verified = {path.name: _has_store_signature(path) for path in self._list_store_files()}
        try:
            manifest = self._read_manifest()
        except SimCSEError:
            for path in self.path.glob("rows-*.i64"):
                file_names = version_1.get_file_names(path.stem.removeprefix("rows-"))
                if all((self.path / name).is_file() for name in file_names):
                    is_verified |= dict.fromkeys(file_names, False)
            if is_verified:
                is_verified[MANIFEST_NAME] = False
            return is_verified
        if isinstance(manifest, ManifestV1):
            is_verified |= manifest.check_file_sizes(self.path)
        is_verified[MANIFEST_NAME] = True
        return is_verified


def _has_store_signature(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(_APPLICATION_ID_OFFSET + len(APPLICATION_ID))
    return (
        path.suffix == ".sqlite-journal"
        or header.startswith(EMBEDDING_FILE_HEADER)
        or header[_APPLICATION_ID_OFFSET:] == APPLICATION_ID
    )


@contextmanager
def _create_index(index_directory: Path, config: EmbeddingConfig) -> Iterator[IndexWriter]:
    manifest = Manifest.from_config(config)
    write_json(index_directory / MANIFEST_NAME, manifest.model_dump())
    with open_store_writer(manifest.get_store_paths(index_directory), manifest.images, create=True) as writer:
        yield writer


@contextmanager
def _open_read_transaction(index_directory: Path, manifest: Manifest) -> Iterator[IndexDatabase]:
    database_path = manifest.get_store_paths(index_directory).database
    if not database_path.is_file():
        raise CorruptIndexError(index_directory, f"{database_path.name} is missing")
    database = IndexDatabase(database_path, has_sources=manifest.format_version >= 3)
    with closing(database.connection), database.open_transaction():
        yield database
