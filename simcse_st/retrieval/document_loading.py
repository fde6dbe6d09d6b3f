"""Load documents from a list, a table, a Hub dataset, or a directory of texts or images."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from simcse_st.data.readers import read_documents
from simcse_st.data.schema.cells import has_image_suffix
from simcse_st.errors import SimCSEError, escape_control_characters
from simcse_st.retrieval.documents import Documents
from simcse_st.storage.paths import expand_path

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

logger = logging.getLogger(__name__)

type ModelLoader = Callable[[], SentenceTransformer]


def load_documents(
    source: str | Path | Sequence[str],
    load_model: ModelLoader,
    columns: Sequence[str] = (),
    encoding: str | None = None,
    keep: Sequence[str] = (),
) -> Documents:
    """Load the documents of a source.

    Args:
        source: A file, a Hub dataset id, a directory, or a list of texts.
        load_model: Loads the model. It is called only for a directory of both images and other files, whose images
            are the documents if the model accepts images.
        columns: The id and text columns of a table.
        encoding: The character encoding of a file.
        keep: The metadata columns to read from a table.

    Returns:
        The documents, in source order.
    """
    if not isinstance(source, str | Path):
        documents = Documents.from_texts(source)
    elif _is_image_source(expand_path(source), load_model):
        documents = _load_image_documents(expand_path(source))
    else:
        rows = read_documents(source, columns=columns, encoding=encoding, keep=keep)
        metadata_columns = {name: rows.table[f"keep:{name}"] for name in keep}
        return Documents(
            rows.table["id"],
            rows.table["text"],
            numbered=not rows.has_ids,
            columns=metadata_columns,
            blank_ids=rows.blank_ids,
            unreadable_ids=rows.unreadable_ids,
        )
    if keep:
        raise SimCSEError(f"--keep {' '.join(keep)} requires a source that has columns: omit --keep")
    return documents


def load_classification_input(
    value: str | Path, input_number: int, load_model: ModelLoader, columns: Sequence[str], encoding: str | None
) -> Documents:
    """Load one input of `classify`.

    Args:
        value: A string is a text. A `Path` is an image, a file of texts or a directory.
        input_number: The 1-based index of `value` among the inputs, which is the id of a text.
        load_model: As for `load_documents`.
        columns: The id and text columns of a table.
        encoding: The character encoding of a file.

    Returns:
        The documents to classify.
    """
    if isinstance(value, str):
        return Documents.from_texts([value], [str(input_number)])
    if has_image_suffix(value) and expand_path(value).is_file():
        return Documents([str(value)], [str(expand_path(value))], numbered=False, are_images=True)
    return load_documents(value, load_model, columns, encoding)


def _load_image_documents(directory: Path) -> Documents:
    paths = sorted(path for path in directory.rglob("*") if has_image_suffix(path) and not path.name.startswith("."))
    _log_skipped_files(directory, len(paths))
    ids = [path.as_posix() for path in paths]
    absolute_paths = [str(path.absolute()) for path in paths]
    return Documents(ids, absolute_paths, numbered=False, are_images=True)


def _list_visible_files(directory: Path) -> list[Path]:
    visible_files = []
    for path in directory.rglob("[!.]*"):
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(directory).parts):
            visible_files.append(path)
    return visible_files


def _is_image_source(path: Path, load_model: ModelLoader) -> bool:
    """For a text model, images beside other files are illustrations, and the text reader reports those files."""
    files = _list_visible_files(path) if path.is_dir() else []
    if not any(map(has_image_suffix, files)):
        return False
    return all(map(has_image_suffix, files)) or "image" in load_model().modalities


def _log_skipped_files(directory: Path, image_count: int) -> None:
    skipped_paths = (path for path in _list_visible_files(directory) if not has_image_suffix(path))
    extension_counts = Counter(path.suffix.lower() or "without an extension" for path in skipped_paths)
    if extension_counts:
        summary = ", ".join(f"{count:,} {extension}" for extension, count in extension_counts.most_common())
        logger.info(escape_control_characters(f"{directory}: {image_count:,} images; skipped other files: {summary}"))
