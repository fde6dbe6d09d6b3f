"""The readers through which every command loads its data.

A `source` is a local file or directory, a Hub dataset as `owner/name[:config][:split]`, or a file in a Hub dataset as
`owner/name/file`. A reader raises `SimCSEError` if the source is invalid or the roles of its columns are ambiguous.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from datasets import Image, List, Value

from simcse_st.data.rows import Field, ReadResult, Row, TableScanner
from simcse_st.data.schema import cells
from simcse_st.data.schema.class_names import ClassNameResolver
from simcse_st.data.schema.columns import SENTENCE_TERMINATORS, Column
from simcse_st.data.schema.roles import PairColumns
from simcse_st.data.sources import has_data_suffix
from simcse_st.data.tables import IMAGE_BATCH_SIZE, ReadOptions
from simcse_st.errors import SimCSEError, escape_control_characters
from simcse_st.storage.paths import expand_path, is_local_path

logger = logging.getLogger(__name__)
_STRING = Value("string")
_PAIR_FEATURES = {"sentence1": _STRING, "sentence2": _STRING}


def read_sentences(source: str | Path, **options: Any) -> ReadResult:
    """Read each record's text, or every text of each pair or triplet.

    Args:
        source: The file, directory or Hub dataset.
        **options: Fields of `ReadOptions`.

    Returns:
        The column `text`, deduplicated, in order of first occurrence.
    """
    scanner = TableScanner(source, ReadOptions(**options), "lines", "TEXT [TEXT ...]")
    text_columns = scanner.requested_columns
    if not text_columns and not scanner.find_pair_by_name():
        text_columns = scanner.find_text_columns()
    if not text_columns:
        return _read_sentences_from_pairs(scanner)
    is_plain_text = len(scanner.columns) == 1 and not scanner.table.has_header
    if is_plain_text and _is_hard_wrapped(text_columns[0].head_cells):
        problem = "the file appears to be hard-wrapped, but each line is read as one text"
        logger.warning(f"{scanner.table.source_name}: {problem}: join the lines of each sentence")
    has_lists = any(isinstance(cell, list) for cell in text_columns[-1].nonblank_cells)
    if len(scanner.requested_columns) > 1 or has_lists:
        rows = _iter_sentences(scanner, text_columns, nli_column=None)
    else:
        rows = _iter_text_rows(scanner, text_columns)
    return scanner.build_result("sentences", scanner.store_rows(rows, {"text": _STRING}))


def read_documents(source: str | Path, *, keep: Sequence[str] = (), **options: Any) -> ReadResult:
    """Read all documents with their ids, in the source's order and including duplicates.

    Args:
        source: The file, directory or Hub dataset.
        keep: The names of additional columns to return as strings.
        **options: Fields of `ReadOptions`, except `records`.

    Returns:
        The columns `id`, `text`, and `keep:NAME` for each name in `keep`. Without an id column, the id is the
        record's 1-based position, counting blank records. The ids of records with a blank text are in `blank_ids`.
    """
    read_options = ReadOptions(**options, records=None)
    scanner = TableScanner(source, read_options, "documents", "[ID [TITLE]] TEXT", column_counts=(1, 2, 3))
    id_column: Column | None
    if len(scanner.requested_columns) > 1 and not scanner.uses_row_numbers:
        id_column, *text_columns = scanner.requested_columns
    else:
        text_columns = scanner.requested_columns or scanner.find_faq_columns() or scanner.find_text_columns()
        if not text_columns:
            raise scanner.create_column_error("cannot detect the text column")
        id_column = None if scanner.uses_row_numbers else scanner.find_id_column(text_columns)

    missing_id_error = cells.InvalidCellError(f"the id is missing: add it, or use {scanner.row_number_remedy}")
    fields = {
        "id": Field([id_column], if_blank=missing_id_error) if id_column else Field([], str),
        "text": Field(text_columns, if_blank="blank"),
    }
    for name in keep:
        fields[f"keep:{name}"] = Field([scanner.find_column(name)], cells.format_metadata_cell)
    skipped_ids: list[str] = []
    scanner.on_skip = lambda values: skipped_ids.append(values[0])
    rows = scanner.iter_rows(*fields.values(), required_columns=_get_required_columns(text_columns))
    table = scanner.store_rows(rows, dict.fromkeys(fields, _STRING), hash_row=None)
    documents = scanner.build_result("documents", table, has_ids=id_column is not None)
    return replace(documents, blank_ids=tuple(filter(None, skipped_ids)), unreadable_ids=scanner.table.unreadable_ids)


def read_labeled_texts(source: str | Path, **options: Any) -> ReadResult:
    """Read texts with class labels. Records without a label are skipped and counted.

    Args:
        source: The file or Hub dataset. It must have at least two classes.
        **options: Fields of `ReadOptions`.

    Returns:
        The string columns `text` and `label`, deduplicated. Each label is the first spelling of its class.
    """
    scanner = TableScanner(source, ReadOptions(**options), "lines", "TEXT LABEL", column_counts=(2,))
    text_columns = scanner.requested_columns[:1] or scanner.find_text_columns()
    label_columns = scanner.requested_columns[1:] or scanner.find_class_columns()
    if not text_columns or len(label_columns) != 1 or label_columns[0] in text_columns:
        raise scanner.create_column_error("cannot detect the text and label columns")
    label_column = label_columns[0]
    class_resolver = ClassNameResolver(scanner.read_distinct_values(label_column))
    label_field = Field([label_column], class_resolver.parse_label, if_blank="without a label")
    rows = _iter_text_rows(scanner, text_columns, label_field)
    resolved_rows = ((text, class_resolver.resolve_name(label)) for text, label in rows)
    table = scanner.store_rows(resolved_rows, {"text": _STRING, "label": _STRING})
    if len(class_resolver.spellings) < 2:
        problem = f"label column {label_column.name!r} has class_count=1, but at least two classes are required"
        raise scanner.create_column_error(problem)
    scanner.log_suffix = _describe_classes(class_resolver)
    if class_resolver.compound_labels:
        label_list = ", ".join(map(repr, class_resolver.compound_labels[:10]))
        message = f"{scanner.table.source_name}: each of these labels is read as one class: {label_list}"
        logger.warning(escape_control_characters(message))
    return scanner.build_result("labelled", table)


def has_class_labels(source: str | Path, **options: Any) -> bool:
    """Return whether the source is a table of single texts with class labels, and not a table of pairs.

    Args:
        source: The file, directory or Hub dataset.
        **options: Fields of `ReadOptions`.
    """
    if expand_path(source).is_dir():
        return False
    scanner = TableScanner(source, ReadOptions(**options), "lines", "TEXT LABEL, or the columns of the pairs")
    if scanner.requested_columns:
        last_column = scanner.requested_columns[-1]
        has_repeated_values = last_column.has_frequent_repeats and last_column.kind != "prose"
        is_label = last_column.may_be_class_label() or has_repeated_values
        return len(scanner.requested_columns) == 2 and is_label and last_column not in scanner.find_pair_by_name()
    class_columns = scanner.find_class_columns()
    if not class_columns or scanner.find_pair_columns():
        return False
    return class_columns[0].has_class_name or bool(scanner.find_text_columns())


def read_pairs(source: str | Path, **options: Any) -> ReadResult:
    """Read positive pairs with optional hard negatives. In NLI data, those are entailments and contradictions.

    Args:
        source: The file or Hub dataset.
        **options: Fields of `ReadOptions`.

    Returns:
        The columns `anchor`, `positive` and `negative` ("" where there is none), deduplicated.
    """
    usage = "ANCHOR POSITIVE [NEGATIVE or JUDGEMENT]"
    scanner = TableScanner(source, ReadOptions(**options), "pairs", usage, column_counts=(2, 3))
    pair = _require_pair_columns(scanner)
    scanner.extra_columns = scanner.find_extra_columns([pair.first, pair.second, pair.negative])
    rows = _iter_nli_triplets(scanner, pair, pair.nli_label) if pair.nli_label else _iter_triplets(scanner, pair)
    table = scanner.store_rows(rows, {"anchor": _STRING, "positive": _STRING, "negative": _STRING})
    return scanner.build_result("nli" if pair.nli_label else "pairs", table)


def read_labeled_pairs(source: str | Path, **options: Any) -> ReadResult:
    """Read pairs with similarity scores or NLI labels. From a source with both, such as SICK, read the scores.

    Args:
        source: The file or Hub dataset.
        **options: Fields of `ReadOptions`.

    Returns:
        The columns `sentence1`, `sentence2` and `label`, deduplicated. If `info.kind` is "nli", the label is 0, 1 or
        2 (entailment, neutral, contradiction). If it is "scored", the label is a score in [0, 1].
    """
    scanner = TableScanner(source, ReadOptions(**options), "pairs", "SENTENCE1 SENTENCE2 JUDGEMENT", (2, 3))
    pair = _require_pair_columns(scanner)
    if pair.score:
        return _read_pairs_with_scores(scanner, pair, pair.score, output_name="label", deduplicate=True)
    if not pair.nli_label:
        raise _create_pair_label_error(scanner, pair.ambiguous_label, "found no column of NLI labels or scores")
    rows = _iter_pair_rows(scanner, pair, _create_nli_field(pair.nli_label))
    return scanner.build_result("nli", scanner.store_rows(rows, _PAIR_FEATURES | {"label": Value("int64")}))


def read_scored_pairs(source: str | Path, **options: Any) -> ReadResult:
    """Read pairs with similarity scores for evaluation. Duplicates are kept, because published results count them.

    Args:
        source: The file or Hub dataset.
        **options: Fields of `ReadOptions`.

    Returns:
        The columns `sentence1`, `sentence2` and `score`, which is in [0, 1].
    """
    scanner = TableScanner(source, ReadOptions(**options), "pairs", "SENTENCE1 SENTENCE2 SCORE", column_counts=(2, 3))
    pair = _require_pair_columns(scanner)
    score_column = scanner.requested_columns[2] if len(scanner.requested_columns) > 2 else pair.score
    if score_column is None:
        nli_clause = "NLI labels, but " if pair.nli_label else ""
        raise scanner.create_column_error(f"found {nli_clause}no column of similarity scores")
    return _read_pairs_with_scores(scanner, pair, score_column, output_name="score", deduplicate=False)


def read_tower_pairs(source: str | Path, **options: Any) -> ReadResult:
    """Read the paired inputs of a two-tower model.

    Args:
        source: The file or Hub dataset, or a directory of images with one captions.* or metadata.* file.
        **options: Fields of `ReadOptions`.

    Returns:
        The columns `left` and `right`, deduplicated: an image and its caption, or a text or a vector in each.
    """
    source_path = expand_path(source)
    if source_path.is_dir():
        source = _find_captions_file(source_path)
    scanner = TableScanner(source, ReadOptions(**options), "pairs", "LEFT RIGHT (or IMAGE CAPTION)", column_counts=(2,))
    columns, has_images = scanner.find_tower_columns()
    if has_images:
        image_directory = expand_path(source).absolute().parent if is_local_path(source) else None
        return _read_captioned_images(scanner, columns, image_directory)
    fields = []
    features = {}
    for name, column in zip(("left", "right"), columns, strict=True):
        if column.kind == "vector":
            parser = partial(cells.parse_vector, dimension=len(column.nonblank_cells[0]))
            fields.append(Field([column], parser, if_blank="incomplete"))
            features[name] = List(Value("float32"))
        else:
            fields.append(Field([column], if_blank="incomplete"))
            features[name] = _STRING
    rows = scanner.iter_rows(*fields, required_columns=columns)
    table = scanner.store_rows(rows, features, hash_row=lambda row: hash(repr(row)))  # a list is not hashable
    return scanner.build_result("pairs", table)


def _find_captions_file(directory: Path) -> Path:
    paths = [
        path
        for path in directory.glob("*.*")
        if path.name.lower().startswith(("captions.", "metadata.")) and has_data_suffix(path)
    ]
    if len(paths) != 1:
        problem = f"has {len(paths)} files named captions.* or metadata.*"
        raise SimCSEError(f"{directory} {problem}: pass the path of the file to read")
    return paths[0]


def _read_captioned_images(
    scanner: TableScanner, columns: Sequence[Column], image_directory: Path | None
) -> ReadResult:
    scanner.batch_size = IMAGE_BATCH_SIZE
    image_field = Field(columns[:1], partial(cells.parse_image, directory=image_directory), if_blank="incomplete")
    caption_field = Field(columns[1:], cells.parse_texts, if_blank="incomplete")
    images = scanner.iter_rows(image_field, caption_field, required_columns=columns)
    rows = ((image, digest, caption) for (image, digest), captions in images for caption in captions)
    # Deduplication and the content hash use the digest, so that they do not depend on the image's path.
    features = {"left": Image(), "digest": _STRING, "right": _STRING}
    table = scanner.store_rows(rows, features, hash_row=lambda row: hash(row[1:]))
    return scanner.build_result("captions", table.drop_columns("digest"), table_to_hash=table.drop_columns("left"))


def _read_sentences_from_pairs(scanner: TableScanner) -> ReadResult:
    pair = scanner.find_pair_columns()
    if not pair or (scanner.table.has_header and not scanner.find_pair_by_name() and not pair.nli_label):
        raise scanner.create_column_error("cannot detect the text column")
    text_columns = [column for column in (pair.first, pair.second, pair.negative) if column]
    extra_columns = scanner.find_extra_columns(text_columns)
    scanner.extra_columns = {column: reason for column, reason in extra_columns.items() if reason != "scores"}
    table = scanner.store_rows(_iter_sentences(scanner, text_columns, pair.nli_label), {"text": _STRING})
    if pair.nli_label:
        return scanner.build_result("nli", table)
    return scanner.build_result("scored" if pair.score else "pairs", table)


def _get_required_columns(text_columns: Sequence[Column]) -> Sequence[Column]:
    """Return the columns that every record must have. Of a title and a body, either may be absent."""
    return text_columns if len(text_columns) == 1 else []


def _iter_text_rows(scanner: TableScanner, text_columns: Sequence[Column], *other_fields: Field) -> Iterator[Row]:
    text_field = Field(text_columns, if_blank="blank")
    return scanner.iter_rows(text_field, *other_fields, required_columns=_get_required_columns(text_columns))


def _iter_sentences(scanner: TableScanner, text_columns: Sequence[Column], nli_column: Column | None) -> Iterator[Row]:
    """Yield each text of each column as its own row. `nli_column` only excludes records without consensus."""
    fields = [Field([column], cells.parse_text_list) for column in text_columns]
    if nli_column:
        fields.append(_create_nli_field(nli_column))
    for row in scanner.iter_rows(*fields, required_columns=text_columns[:1]):
        text_lists = row[: len(text_columns)]
        scanner.skipped["blank"] += not any(text_lists)
        yield from zip(chain(*text_lists))


def _is_hard_wrapped(head_cells: Sequence[Any]) -> bool:
    """Return whether many lines end near the same width, in the middle of a sentence."""
    lines = [cell.strip() if isinstance(cell, str) else "" for cell in head_cells]
    max_length = max(map(len, lines))
    if not 40 < max_length <= 132:
        return False
    wrapped_count = sum(
        len(line) > 0.8 * max_length and next_line != "" and not line.endswith(SENTENCE_TERMINATORS)
        for line, next_line in pairwise(lines)
    )
    nonblank_count = sum(map(bool, lines))
    return wrapped_count >= max(2, 0.4 * nonblank_count) and any(". " in line for line in lines)


def _describe_classes(class_resolver: ClassNameResolver) -> str:
    description = f"{len(class_resolver.spellings):,} classes"
    merged_spellings = [
        " = ".join(map(repr, spellings[:5])) for spellings in class_resolver.spellings.values() if len(spellings) > 1
    ]
    if merged_spellings:
        description += f", {len(merged_spellings):,} with merged spellings ({'; '.join(merged_spellings[:10])})"
    return description


def _require_pair_columns(scanner: TableScanner) -> PairColumns:
    if pair := scanner.find_pair_columns():
        return pair
    problem = "cannot detect the pair columns" if len(scanner.columns) > 1 else "it has one column"
    raise scanner.create_column_error(problem)


def _create_pair_label_error(scanner: TableScanner, label_column: Column | None, problem: str) -> SimCSEError:
    if label_column and label_column.nonblank_cells:
        problem += f", and {label_column.name!r} has labels such as {str(label_column.nonblank_cells[0])[:30]!r}"
    if label_column and label_column.kind == "number":
        problem += " (give it as the third column: NAME:score if higher is more similar"
        problem += ", or NAME:nli if 0 is entailment)"
    return scanner.create_column_error(problem)


def _create_nli_field(column: Column) -> Field:
    return Field([column], cells.parse_nli_label, if_blank="without consensus")


def _create_first_text_parser(scanner: TableScanner, column: Column, skip_reason: str) -> Callable[[Any], str]:
    """Return a parser that takes the first text of a list, and counts the other texts under `skip_reason`."""

    def parse_first_text(cell: Any) -> str:
        texts = cells.parse_text_list(cell)
        scanner.skipped[skip_reason] += len(texts[1:])
        return texts[0] if texts else ""

    has_lists = any(str(cell).startswith("[") for cell in column.head_cells)
    if has_lists or column.contains_passages() or not column.nonblank_cells:
        return parse_first_text
    return cells.parse_text  # the scanner has a fast path for this parser


def _iter_pair_rows(scanner: TableScanner, pair: PairColumns, third_field: Field) -> Iterator[Row]:
    first_field = Field([pair.first], if_blank="incomplete")
    second_parser = _create_first_text_parser(scanner, pair.second, "positives after the first")
    second_field = Field([pair.second], second_parser, if_blank="incomplete")
    return scanner.iter_rows(first_field, second_field, third_field, required_columns=[pair.first, pair.second])


def _iter_triplets(scanner: TableScanner, pair: PairColumns) -> Iterator[Row]:
    """Return (anchor, positive, negative) for each matching pair of a table without NLI labels."""
    if pair.negative:
        negative_parser = _create_first_text_parser(scanner, pair.negative, "negatives after the first")
        return _iter_pair_rows(scanner, pair, Field([pair.negative], negative_parser))
    if pair.score and len(scanner.requested_columns) > 2:
        distinct_scores = scanner.read_distinct_numbers(pair.score)
        if len(distinct_scores) == 2:
            return _iter_pairs_with_score(scanner, pair, pair.score, max(distinct_scores))
    label_column = pair.score or pair.ambiguous_label
    if label_column and len(scanner.requested_columns) != 2:
        remedy = "the sbert recipe reads scores, and selecting only two columns uses every pair"
        raise _create_pair_label_error(scanner, label_column, f"the source may contain negative pairs ({remedy})")
    return _iter_pair_rows(scanner, pair, Field([], lambda _: ""))


def _iter_pairs_with_score(
    scanner: TableScanner, pair: PairColumns, score_column: Column, positive_score: float
) -> Iterator[Row]:
    def parse_match(cell: Any) -> bool | None:
        return True if cells.parse_score(cell) == positive_score else None  # None is blank, so the record is skipped

    rows = _iter_pair_rows(scanner, pair, Field([score_column], parse_match, if_blank="not matching"))
    return ((anchor, positive, "") for anchor, positive, _ in rows)


def _iter_nli_triplets(scanner: TableScanner, pair: PairColumns, nli_column: Column) -> Iterator[Row]:
    """Return (premise, entailed hypothesis, first contradiction of that premise) for each entailment."""
    rows = list(_iter_pair_rows(scanner, pair, _create_nli_field(nli_column)))
    contradictions: dict[str, str] = {}
    for premise, hypothesis, label in rows:
        if label == cells.CONTRADICTION:
            contradictions.setdefault(_normalize_premise(premise), hypothesis)
    scanner.skipped["not entailment"] = sum(label != cells.ENTAILMENT for _, _, label in rows)
    return (
        (premise, hypothesis, contradictions.get(_normalize_premise(premise), ""))
        for premise, hypothesis, label in rows
        if label == cells.ENTAILMENT
    )


def _normalize_premise(premise: str) -> str:
    # Some premises occur twice in SNLI, differing only in letter case and the final period.
    return premise.casefold().rstrip(". ")


def _read_pairs_with_scores(
    scanner: TableScanner, pair: PairColumns, score_column: Column, output_name: str, deduplicate: bool
) -> ReadResult:
    rows = _iter_pair_rows(scanner, pair, Field([score_column], cells.parse_score, if_blank="without a score"))
    features = _PAIR_FEATURES | {output_name: Value("float64")}
    table = scanner.store_rows(rows, features, hash_row=hash if deduplicate else None)
    scores = table[output_name].to_numpy()
    if scores.min() == scores.max():
        problem = f"every score is {scores[0]:g}, so the pairs cannot be ranked"
        remedy = "pass pairs with different scores (a test split may have placeholder scores)"
        raise SimCSEError(f"{scanner.table.source_name}: {problem}: {remedy}")
    table = table.set_column(2, output_name, [cells.scale_to_unit_interval(scores)])
    return scanner.build_result("scored", table)
