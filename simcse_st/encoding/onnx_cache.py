"""The user's cache of models that were converted to ONNX. Looking a model up imports no torch.

An entry is named after its model's location, files and overrides, so a changed model never finds a stale conversion.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from pydantic import BaseModel

from simcse_st.choices import Similarity
from simcse_st.encoding.onnx_backend import OnnxModel
from simcse_st.models.options import LoadOptions
from simcse_st.models.stored_fingerprint import StoredFingerprint

FORMAT_VERSION = 1
MAX_ENTRY_COUNT = 4
_RECORD_NAME = "entry.json"
_MODEL_SUFFIXES = {".json", ".txt", ".model", ".codes", ".jinja", ".safetensors", ".bin"}
_MODEL_FILE_PATTERNS = ("*", "model/*", "*[0-9]_*/*", "model/*[0-9]_*/*")


class Conversion(BaseModel):
    """What the commands need to know about a converted model.

    Attributes:
        fingerprint: The identity of the PyTorch model.
        probe_texts: The texts of `fingerprint.probe_vectors`.
        prompts: The prompt of each role, as `OnnxModel` takes them.
        similarity: The model's similarity function.
    """

    fingerprint: StoredFingerprint
    probe_texts: list[str]
    prompts: dict[str, str]
    similarity: Similarity


class EntryRecord(BaseModel):
    """The contents of an entry's entry.json.

    Attributes:
        location: The model's absolute directory, or `id@commit` for a Hub model.
        conversion: None if the model cannot be converted, which is recorded so that it is tried only once.
    """

    location: str
    conversion: Conversion | None


@dataclass(frozen=True)
class CacheEntry:
    """The directory of one conversion, which may not exist yet.

    Attributes:
        directory: The entry's directory.
        location: As in `EntryRecord`.
    """

    directory: Path
    location: str

    @classmethod
    def from_model(cls, location: Path | str, options: LoadOptions) -> Self:
        """Name the entry of a run or model directory (a `Path`), or of a Hub model (`id@commit`)."""
        file_versions = []
        if isinstance(location, Path):
            location = location.resolve()
            file_versions = _list_file_versions(location)
        overrides = [options.pooling, options.query_prompt, options.document_prompt]
        key = hashlib.sha256(json.dumps([FORMAT_VERSION, str(location), file_versions, overrides]).encode())
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return cls(cache_home / "simcse-st" / "onnx" / key.hexdigest()[:32], str(location))

    def read_record(self) -> EntryRecord | None:
        """Return the entry's record, or None if it is missing or corrupt."""
        return _read_record(self.directory)

    def load_model(self, conversion: Conversion) -> OnnxModel | None:
        """Load the converted model. If it does not reproduce the probe embeddings, delete it and return None."""
        with suppress(Exception):  # the errors of ONNX Runtime and tokenizers share no base class
            model = OnnxModel(self.directory / "onnx", conversion.prompts, conversion.similarity)
            embeddings = model.create_encoder(role="default")(conversion.probe_texts, normalize=True)
            if conversion.fingerprint.has_probe_vectors(embeddings):
                with suppress(OSError):
                    os.utime(self.directory)  # eviction starts with the least recently used entry
                return model
        shutil.rmtree(self.directory, ignore_errors=True)
        return None

    @contextmanager
    def stage_entry(self) -> Iterator[Path]:
        """Yield a directory that becomes the entry if the block succeeds, and then evict other entries."""
        cache_directory = self.directory.parent
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # a model can leak its training data
        with TemporaryDirectory(prefix="draft-", dir=cache_directory) as temporary_directory:
            staging_directory = Path(temporary_directory, "entry")
            staging_directory.mkdir()
            yield staging_directory
            if self.read_record() is None:  # otherwise another process has converted the model meanwhile
                shutil.rmtree(self.directory, ignore_errors=True)
                staging_directory.rename(self.directory)
        _evict_entries(cache_directory)

    def write_record(self, staging_directory: Path, conversion: Conversion | None) -> None:
        """Write the entry's record into the directory of `stage_entry`."""
        record = EntryRecord(location=self.location, conversion=conversion)
        (staging_directory / _RECORD_NAME).write_text(record.model_dump_json(), encoding="utf-8")


def _list_file_versions(directory: Path) -> list[tuple[str, int, int, int]]:
    """Identify the model's files by their metadata, since hashing the weights would take longer than a query."""
    versions = []
    for path in sorted(path for pattern in _MODEL_FILE_PATTERNS for path in directory.glob(pattern)):
        if path.suffix in _MODEL_SUFFIXES and path.name != "run.json":  # `evaluate --record` rewrites run.json
            status = path.stat()
            versions.append((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return versions


def _read_record(entry_directory: Path) -> EntryRecord | None:
    try:
        return EntryRecord.model_validate_json((entry_directory / _RECORD_NAME).read_bytes())
    except (OSError, ValueError):
        return None


def _evict_entries(cache_directory: Path) -> None:
    """Delete the least recently used entries, including killed conversions, and those whose model was deleted."""
    entry_directories = sorted(cache_directory.iterdir(), key=lambda path: path.stat().st_mtime_ns, reverse=True)
    for rank, entry_directory in enumerate(entry_directories):
        record = _read_record(entry_directory)
        is_orphan = record is not None and Path(record.location).is_absolute() and not Path(record.location).exists()
        if is_orphan or rank >= MAX_ENTRY_COUNT:
            shutil.rmtree(entry_directory, ignore_errors=True)
