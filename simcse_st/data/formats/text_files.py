"""Decompress and decode a file into bytes, lines or text."""

import bz2
import gzip
import io
import logging
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path, PurePath
from typing import IO, Any

import chardet

from simcse_st.data.schema.cells import MAX_CHARACTERS
from simcse_st.errors import SimCSEError, summarize_error

logger = logging.getLogger(__name__)
_READ_ERRORS: tuple[Any, ...] = (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
_ENCODING_ERAS = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO | chardet.EncodingEra.LEGACY_MAC
_DETECTION_BYTE_COUNT = 8 << 20


def _open_single_zip_member(path: Path) -> IO[bytes]:
    archive = zipfile.ZipFile(path)
    # Ignore directories, and the hidden files that macOS adds.
    member_names = [name for name in archive.namelist() if name.rpartition("/")[2][:1] not in ("", ".")]
    if len(member_names) != 1:
        raise SimCSEError(
            f"{path.name} contains {len(member_names)} files, expected 1: extract the archive and pass one file's path"
        )
    return archive.open(member_names[0])


DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_single_zip_member}


class LineTooLongError(SimCSEError):
    """A line exceeds the `max_characters` of `DataFile.iter_lines`."""


class DataFile:
    """A local file, possibly compressed, that can be read any number of times.

    Args:
        path: The file's path.
        source_name: The file's name in messages.
        encoding: The text encoding, or None to detect it.

    Attributes:
        suffix: The lowercase extension of the format, without that of the compression: ".csv" for `a.csv.gz`.
    """

    def __init__(self, path: Path, source_name: str, encoding: str | None = None) -> None:
        self.path = path
        self.source_name = source_name
        self._requested_encoding = encoding
        self.suffix = path.suffix.lower()
        if self.suffix in DECOMPRESSORS:
            with self.open_stream() as stream:
                inner_name = stream.name if self.suffix == ".zip" else path.stem
            self.suffix = PurePath(inner_name).suffix.lower()

    @contextmanager
    def open_stream(self, *format_errors: type[Exception]) -> Iterator[IO[bytes]]:
        """Yield the decompressed bytes as a stream, and convert I/O and decompression errors to `SimCSEError`.

        Args:
            *format_errors: Additional exception types to convert, such as those of the caller's parser.
        """
        decompressor = DECOMPRESSORS.get(self.path.suffix.lower())
        try:
            with decompressor(self.path) if decompressor else self.path.open("rb") as stream:
                yield stream
        except _READ_ERRORS + format_errors as error:
            remedy = "check that it is readable, complete, and in the format of its extension"
            raise SimCSEError(f"{self.source_name} cannot be read ({summarize_error(error)}): {remedy}") from error

    def read_prefix(self, byte_count: int) -> bytes:
        """Return the first `byte_count` decompressed bytes."""
        with self.open_stream() as stream:
            return stream.read(byte_count)

    def read_ascii_prefix(self) -> str:
        """Return the ASCII characters at the start of the file, in any encoding, for recognizing its syntax."""
        return self.read_prefix(1024).replace(b"\0", b"").decode("ascii", "ignore").lstrip()

    @cached_property
    def encoding(self) -> str:
        """The requested encoding, or else the one detected from the start of the file."""
        if self._requested_encoding:
            return self._requested_encoding
        prefix = self.read_prefix(_DETECTION_BYTE_COUNT)
        # chardet rejects UTF-8 at a single invalid byte, and the code page that it returns corrupts the whole text.
        multibyte_character_count = len(prefix.decode("utf-8", "ignore")) - len(prefix.decode("ascii", "ignore"))
        invalid_sequence_count = prefix.decode("utf-8", "replace").count("\ufffd")
        if multibyte_character_count >= invalid_sequence_count:
            return "utf-8"
        detection = chardet.detect(prefix, encoding_era=_ENCODING_ERAS, max_bytes=len(prefix), prefer_superset=True)
        encoding = detection["encoding"] or "utf-8"
        if not encoding.lower().startswith("utf"):
            logger.warning(f"{self.source_name} is decoded as {encoding}: to override this, pass --encoding")
        return encoding

    def iter_lines(self, max_characters: int = MAX_CHARACTERS, remedy: str = "split it") -> Iterator[str]:
        r"""Iterate over the decoded lines.

        Args:
            max_characters: The maximum length of a line. A longer one raises `LineTooLongError`.
            remedy: What that error tells the user to do.

        Returns:
            The lines, with LF, CRLF and CR translated to "\n", and without the byte-order marks of concatenated files.
        """
        return chain.from_iterable(self._iter_line_blocks(max_characters, remedy))

    def read_text(self, max_characters: int, remedy: str) -> str:
        """Return the whole decoded text, normalized as by `iter_lines`.

        Args:
            max_characters: The maximum length of the text. A longer one raises `SimCSEError`.
            remedy: What that error tells the user to do.
        """
        if self._exceeds_length_limit(max_characters):
            problem = f"is longer than the limit of {max_characters:,} characters"
            raise SimCSEError(f"{self.source_name} {problem}: {remedy}")
        buffer = io.StringIO()
        buffer.writelines(self.iter_lines(max_characters + 1))  # a byte-order mark may precede the longest line
        return buffer.getvalue()

    def _iter_line_blocks(self, max_characters: int, remedy: str) -> Iterator[list[str]]:
        line_count = 0
        with self.open_stream() as stream:
            try:
                text_stream = io.TextIOWrapper(stream, self.encoding, errors="surrogateescape")
                while block := text_stream.read(1 << 16) + text_stream.readline(max_characters + 1):
                    # Check the length before copying the block, which may be as long as `max_characters`.
                    last_line_end = len(block) - block.endswith("\n")
                    last_line_start = block.rfind("\n", 0, last_line_end) + 1
                    if last_line_end - last_line_start > max_characters:
                        line_number = line_count + block.count("\n", 0, last_line_end) + 1
                        problem = f"longer than the limit of {max_characters:,} characters: {remedy}"
                        raise LineTooLongError(f"{self.source_name}, line {line_number}: {problem}")
                    block.replace("\0", "\udc00").encode()  # raises at a NUL, or at a byte that was not decoded
                    block = block.removeprefix("\ufeff").replace("\n\ufeff", "\n")
                    lines = io.StringIO(block).readlines() or [""]
                    line_count += len(lines)
                    yield lines
            except UnicodeError as error:
                if isinstance(error, UnicodeEncodeError):
                    line_count += block.count("\n", 0, error.start)
                problem = f"binary data, or bytes that are not {self.encoding} text: correct it, or use --encoding"
                raise SimCSEError(f"{self.source_name}, line {line_count + 1}: {problem}") from error
            except LookupError as error:
                raise SimCSEError(f"--encoding {self.encoding!r} is unknown: use a name such as cp1252") from error

    def _exceeds_length_limit(self, max_characters: int) -> bool:
        """Return whether the file has more than `max_characters` characters, counted in constant memory."""
        character_count = 0
        with self.open_stream() as stream, suppress(LookupError, UnicodeError):  # `iter_lines` reports these errors
            text_stream = io.TextIOWrapper(stream, self.encoding, errors="surrogateescape")
            while character_count <= max_characters and (block := text_stream.read(1 << 20)):
                character_count += len(block) - block.startswith("\ufeff")
        return character_count > max_characters
