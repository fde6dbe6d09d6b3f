"""Crash-safe replacement of a command's output files, which never overwrites a file of another origin."""

import glob
import itertools
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from simcse_st.errors import SimCSEError
from simcse_st.storage.files import LOCK_NAME, fsync_file, hash_file, lock_directory, read_record, write_json

log = logging.getLogger(__name__)

type FileDigests = dict[str, str | None]  # relative path -> SHA-256, or None for a file that is modified in place

METADATA_DIRECTORY_NAME = ".simcse-st"
FORMAT_VERSION = 1


class _OutputManifest(BaseModel, extra="forbid"):
    """The schema of ledger.json. It is a write-ahead record, so it also describes the state after a crash.

    Attributes:
        format_version: The version of this schema.
        kind: The `ManagedOutput.kind` that wrote the files.
        files: The files that simcse_st has written.
        draft: The name of the staging directory, while a write is in progress.
        incoming: The value of `files` after the swap, in write order. It is set when staging is complete.
        last: The marker patterns of the pending swap.
    """

    format_version: int
    kind: str = ""
    files: FileDigests = {}
    draft: Annotated[str, Field(pattern=r"^draft-[0-9a-f]+$")] | None = None
    incoming: FileDigests | None = None
    last: list[str] = []


@dataclass(frozen=True)
class ManagedOutput:
    """A set of files under `directory` that is staged and then replaced as a unit.

    simcse_st owns a file if the output's hidden ledger contains its digest. Other files, modified files and symbolic
    links are never replaced or removed. One that conflicts with the output stops the command before it starts work,
    and one that appears during the work is renamed to NAME.kept.

    Args:
        directory: The output directory. All file names are POSIX paths relative to it.
        patterns: Glob patterns of the files that the output may write, and of those that a reader would mistake for
            a part of it.
        marker_patterns: Patterns of the files that a reader requires. They are removed first and written last, so no
            reader sees a mix of old and new files. After a crash between those renames, the output is unreadable
            until the next write or `recover_output` completes the swap. Without markers no file is ever missing: each
            is replaced atomically, those of `patterns` last and in that order, and stale files are removed afterward.
        inputs: The command's inputs, which it must not overwrite. Values that are not local paths are ignored.
        recognize_files: Identifies files by their contents: those of an output without a ledger, and those that match
            `mutable_patterns`. It maps a name to True for an intact file of simcse_st, and to False for one that may
            be corrupt or edited. The latter does not stop the command, and is renamed to NAME.kept.
        mutable_patterns: Patterns of files that are modified in place, so that a digest cannot verify them. They
            count as corrupt unless `recognize_files` identifies them.
        kind: The output type, such as "a run". It is stored in the ledger, and one kind never replaces another.
        label: Distinguishes the ledgers of outputs that share a directory.

    >>> output = ManagedOutput.from_files("embeddings.npy", "embeddings.ids.jsonl", inputs=["texts.txt"])
    >>> with output.stage_files() as staging_directory:
    ...     _ = (staging_directory / "embeddings.npy").write_bytes(b"...")
    ...     _ = (staging_directory / "embeddings.ids.jsonl").write_text("...")
    """

    directory: Path
    patterns: Sequence[str]
    marker_patterns: Sequence[str] = ()
    inputs: Iterable[Any] = ()
    recognize_files: Callable[[], Mapping[str, bool]] = dict
    mutable_patterns: Sequence[str] = ()
    kind: str = ""
    label: str = ""

    @classmethod
    def from_files(cls, path: str | Path, *sidecar_paths: str | Path, inputs: Iterable[Any] = ()) -> "ManagedOutput":
        """Create the output for one file and its sidecar files.

        Args:
            path: The main file. It exists only together with the matching version of each sidecar file.
            *sidecar_paths: Other files in the same directory.
            inputs: The command's inputs, which it must not overwrite.

        Returns:
            An output with a separate ledger, named after `path`.
        """
        path = Path(path)
        patterns = [glob.escape(Path(file_path).name) for file_path in (path, *sidecar_paths)]
        marker_patterns = patterns[:1] if sidecar_paths else ()
        return cls(path.parent, patterns, marker_patterns, list(inputs), label=path.name)

    @property
    def metadata_directory(self) -> Path:
        """The hidden directory that contains the ledger, the lock file and the staging directories."""
        return self.directory / (f".{self.label}{METADATA_DIRECTORY_NAME}" if self.label else METADATA_DIRECTORY_NAME)

    @property
    def _ledger_path(self) -> Path:
        return self.metadata_directory / "ledger.json"

    def require_writable_output(self) -> None:
        """Check the output directory for conflicts, without modifying it.

        Raises:
            SimCSEError: A write would replace an input, another kind of output, or a file that simcse_st does not own.
        """
        ledger = self._read_ledger()
        if ledger.kind != self.kind and (ledger.files or ledger.incoming):
            existing_kind = ledger.kind or "the output of another command"
            raise SimCSEError(f"output directory {self.directory} contains {existing_kind}; change --out")
        known_files = self._classify_files(ledger)
        existing_names: set[str] = set()
        for pattern in self.patterns:
            matches = glob.glob(pattern, root_dir=self.directory)  # noqa: PTH207 - Path.glob skips dangling links
            existing_names.update(Path(match).as_posix() for match in matches)
        self._require_no_inputs({*existing_names, *known_files})
        for name in sorted({*existing_names, *self.patterns, *ledger.files} - set(known_files)):
            if conflict_path := self.find_conflict(name):
                is_modified = name in ledger.files and conflict_path == self.directory / name
                reason = "was modified after simcse_st wrote it" if is_modified else "was not written by simcse_st"
                raise SimCSEError(f"output path {conflict_path} exists and {reason}; move it or change --out")

    def find_conflict(self, name: str) -> Path | None:
        """Find the existing path that prevents a file from being created.

        Args:
            name: The file's path relative to `directory`.

        Returns:
            The outermost parent that is a symbolic link or a file, else the path itself if it exists, else None.
        """
        for parent in reversed(Path(name).parents[:-1]):
            parent_path = self.directory / parent
            if parent_path.is_symlink() or parent_path.is_file():
                return parent_path
        return self.directory / name if os.path.lexists(self.directory / name) else None

    def list_owned_files(self) -> set[str]:
        """Return the names of the files that simcse_st wrote and that are unmodified."""
        return {name for name, is_intact in self._classify_files(self._read_ledger()).items() if is_intact}

    @contextmanager
    def stage_files(self, *, partial: bool = False, check_conflicts: bool = True) -> Iterator[Path]:
        """Collect new files in a staging directory, and swap them in if the `with` block succeeds.

        Conflicts are checked on entry, so expensive work belongs inside the block.

        Args:
            partial: Replace only the files of the same names, and not the whole previous output. This skips the check.
            check_conflicts: Whether a conflict raises an error. Pass False if the expensive work is already done:
                conflicting files are then renamed to NAME.kept.

        Yields:
            An empty staging directory.
        """
        if check_conflicts and not partial:
            self.require_writable_output()
        with self._lock_and_recover_output() as ledger:
            ledger.kind = self.kind
            ledger.draft = f"draft-{secrets.token_hex(8)}"
            self._write_ledger(ledger)
            staging_directory = self.metadata_directory / ledger.draft
            staging_directory.mkdir()
            yield staging_directory
            staged_digests = self._sync_and_hash_files(staging_directory)
            # `recognize_files` may not identify a file halfway through the swap, so its digest is recorded now.
            for name, is_intact in self._list_recognized_files(ledger).items():
                ledger.files[name] = hash_file(self.directory / name) if is_intact else None
            retained_digests = {
                name: None if self._is_mutable(name) else digest
                for name, digest in ledger.files.items()
                if partial and name not in staged_digests
            }
            ledger.incoming = retained_digests | staged_digests
            ledger.last = [] if partial else list(self.marker_patterns)
            self._write_ledger(ledger)

    def finish_pending_swap(self) -> None:
        """Complete an interrupted swap, if there is one."""
        if self._read_ledger().incoming is not None:
            with self._lock_and_recover_output():
                pass

    def discard_staged_files(self) -> None:
        """Complete an interrupted swap, or delete the incomplete staging directory of a killed writer.

        Call this only before a write: it fails if another writer is still staging files.
        """
        if self._read_ledger().draft is not None:
            with self._lock_and_recover_output():
                pass

    def _read_ledger(self) -> _OutputManifest:
        if self.directory.exists() and not self.directory.is_dir():
            raise SimCSEError(f"output path {self.directory} is a file, not a directory; change --out")
        if self.metadata_directory.is_symlink() or self.metadata_directory.is_file():
            raise SimCSEError(
                f"metadata path {self.metadata_directory} is a file or a symbolic link; move it or change --out"
            )
        if not os.path.lexists(self._ledger_path):
            return _OutputManifest(format_version=FORMAT_VERSION)
        return read_record(self._ledger_path, _OutputManifest, FORMAT_VERSION)

    def _write_ledger(self, ledger: _OutputManifest) -> None:
        write_json(self._ledger_path, ledger.model_dump())

    def _sync_and_hash_files(self, staging_directory: Path) -> FileDigests:
        """Flush the staged files to disk, and return their digests in write order."""
        staged_paths = {
            path.relative_to(staging_directory).as_posix(): path
            for path in staging_directory.rglob("*")
            if path.is_file()
        }
        for path in staged_paths.values():
            fsync_file(path)

        def get_write_order(name: str) -> tuple[int, int]:
            return _find_pattern_rank(name, self.marker_patterns), _find_pattern_rank(name, self.patterns)

        ordered_names = sorted(staged_paths, key=get_write_order)
        return {name: None if self._is_mutable(name) else hash_file(staged_paths[name]) for name in ordered_names}

    @contextmanager
    def _lock_and_recover_output(self) -> Iterator[_OutputManifest]:
        """Lock the output, and resolve any pending write on entry and on exit.

        If the output then has no files, its metadata and the directories that this call created are removed.
        """
        missing_parents = [parent for parent in self.metadata_directory.parents if not parent.exists()]
        with lock_directory(self.metadata_directory, self.directory / self.label):
            self._resolve_pending_write()
            try:
                yield self._read_ledger()
            finally:
                self._resolve_pending_write()
                if not self._read_ledger().files:
                    with suppress(OSError):
                        self._ledger_path.unlink(missing_ok=True)
                        (self.metadata_directory / LOCK_NAME).unlink(missing_ok=True)
                        for directory in (self.metadata_directory, *missing_parents):
                            directory.rmdir()

    def _resolve_pending_write(self) -> None:
        """Swap in a complete staging directory, or delete an incomplete one. Every step is idempotent."""
        ledger = self._read_ledger()
        if ledger.draft is None:
            return
        staging_directory = self.metadata_directory / ledger.draft
        if ledger.incoming is not None:
            self._swap_files(ledger, ledger.incoming, staging_directory)
        shutil.rmtree(staging_directory, ignore_errors=True)
        digests = ledger.files if ledger.incoming is None else ledger.incoming
        self._write_ledger(_OutputManifest(format_version=FORMAT_VERSION, kind=ledger.kind, files=digests))

    def _swap_files(self, ledger: _OutputManifest, new_digests: FileDigests, staging_directory: Path) -> None:
        staged_names = {path.relative_to(staging_directory).as_posix() for path in staging_directory.rglob("*")}
        pending_names = [name for name in new_digests if name in staged_names]
        stale_names = [name for name in ledger.files if name not in new_digests and self._is_regular_file(name)]
        affected_names = [*pending_names, *stale_names]
        # All hashing precedes the first rename, to minimize the time for which the output is unreadable.
        owned_names = {name for name in affected_names if self._has_digest(name, ledger.files.get(name))}

        def remove_or_back_up_file(name: str) -> None:
            if name in owned_names:
                (self.directory / name).unlink(missing_ok=True)
            elif conflict_path := self.find_conflict(name):
                _rename_to_backup(conflict_path)

        if ledger.last:
            for name in sorted(affected_names, key=lambda name: -_find_pattern_rank(name, ledger.last)):
                remove_or_back_up_file(name)
        for name in pending_names:
            if name not in owned_names:
                remove_or_back_up_file(name)
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / name).replace(self.directory / name)
        for name in stale_names:
            remove_or_back_up_file(name)
        for name in ledger.files.keys() - new_digests.keys():
            with suppress(OSError):  # rmdir removes only empty directories
                for parent in Path(name).parents[:-1]:
                    (self.directory / parent).rmdir()

    def _classify_files(self, ledger: _OutputManifest) -> dict[str, bool]:
        """Map each existing file that does not block a write to whether it is verified as intact."""
        known_files: dict[str, bool] = {}
        for name, digest in itertools.chain(ledger.files.items(), (ledger.incoming or {}).items()):
            if not self._is_regular_file(name) or known_files.get(name):
                continue
            if digest is None or self._has_digest(name, digest):
                known_files[name] = digest is not None
        return known_files | self._list_recognized_files(ledger)

    def _list_recognized_files(self, ledger: _OutputManifest) -> dict[str, bool]:
        """Call `recognize_files`. If a ledger exists, it is authoritative for all but the mutable files."""
        patterns = self.mutable_patterns if ledger.files or ledger.incoming else ["*"]
        if not patterns:
            return {}
        return {
            name: is_intact
            for name, is_intact in self.recognize_files().items()
            if _find_pattern_rank(name, patterns) and self._is_regular_file(name)
        }

    def _is_mutable(self, name: str) -> bool:
        return _find_pattern_rank(name, self.mutable_patterns) > 0

    def _has_digest(self, name: str, digest: str | None) -> bool:
        return digest is not None and self._is_regular_file(name) and hash_file(self.directory / name) == digest

    def _is_regular_file(self, name: str) -> bool:
        """Return whether `name` is a file inside `directory` with no symbolic link in its relative path."""
        root = self.directory.resolve()
        path = root / name
        return path.is_file() and path.resolve() == path and path.is_relative_to(root)

    def _require_no_inputs(self, names: Iterable[str]) -> None:
        root = self.directory.resolve()
        output_paths = [root / name for name in names]
        for source in self.inputs:
            expanded_source = os.path.expanduser(source) if isinstance(source, str | Path) else ""  # noqa: PTH111
            if not os.path.lexists(expanded_source):
                continue
            input_path = Path(expanded_source).resolve()
            contains_output = root in input_path.parents and any(
                output_path.resolve().is_relative_to(input_path) for output_path in output_paths
            )
            if contains_output or (input_path == root and not self.label):
                raise SimCSEError(f"the output would replace {source}, which is an input; change --out")


def recover_output(directory: Path) -> None:
    """Complete an interrupted swap in `directory`, if possible. Readers call this before they open an output."""
    with suppress(SimCSEError, OSError):  # the writer still holds the lock, or the directory is read-only
        ManagedOutput(directory, ()).finish_pending_swap()


def _find_pattern_rank(name: str, patterns: Sequence[str]) -> int:
    """Return the 1-based index of the last pattern that matches `name`, or 0 if none does."""
    return max((rank for rank, pattern in enumerate(patterns, 1) if fnmatchcase(name, pattern)), default=0)


def _rename_to_backup(path: Path) -> None:
    backup_path = f"{path}.kept"
    backup_number = 1
    while os.path.lexists(backup_path):
        backup_number += 1
        backup_path = f"{path}.kept-{backup_number}"
    path.rename(backup_path)
    log.warning("Renamed %s to %s, because it may contain data that simcse_st did not write.", path, backup_path)
