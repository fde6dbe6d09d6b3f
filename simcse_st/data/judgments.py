"""Read queries with their relevant documents, from the tables that people and retrieval libraries write."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import List, Value

from simcse_st.data.rows import Field, ReadResult, Row, TableScanner
from simcse_st.data.schema import cells
from simcse_st.data.schema.columns import Column
from simcse_st.data.tables import ReadOptions

# Patterns of normalized column names, in order of precedence.
_QUERY_PATTERNS = ("query(text)?", "questions?", "anchor", "queries", "userinput")
_ID_PATTERNS = (
    "(pos(itive)?|relevant|gold|expected)?(doc(ument)?|corpus|passage|article)ids?",
    "(pos(itive)?|relevant)ids?",
    "(source)?file(name|path)?s?|path",
)
_TEXT_PATTERNS = (
    r"pos(itive)?s?\d*(passages|ctxs)?",
    "(relevant)?(doc(ument)?|passage|(reference)?context)s?",
    "answers?|response",
    "text|content|body",
)
_NEGATIVE_PATTERN = r"(hard)?neg(ative)?s?(\d*|passages|ctxs|(doc(ument)?)?ids?)"
_GRADE_PATTERNS = ("labels?|relevance|relevant|isrelevant|grade|rating|match|ismatch",)
_SCORE_PATTERNS = ("(teacher)?scores?",)
_FEATURES = {
    "query": Value("string"),
    "documents": List(Value("string")),
    "grades": List(Value("float64")),
    "scores": List(Value("float64")),
}


@dataclass(frozen=True)
class Judgments:
    """The rows of a table of queries.

    Attributes:
        rows: The columns `query`, `documents` (texts or ids), `grades` and `scores`. The last two are empty or have a
            value for each document. Grade 0 marks a negative, and the scores are a teacher's.
        id_column_name: The name of the documents' column, if that name says that it holds ids.
        has_unjudged_documents: Whether `read_documents` finds further documents in the same source.
    """

    rows: ReadResult
    id_column_name: str | None
    has_unjudged_documents: bool


@dataclass(frozen=True)
class _JudgmentColumns:
    query: Column
    positives: Sequence[Column]
    negatives: Sequence[Column]
    grades: Sequence[Column]  # at most one
    scores: Sequence[Column]  # their values, concatenated, follow the order of the positives and the negatives


def read_judgments(source: str | Path, *, has_corpus: bool, **options: Any) -> Judgments | None:
    """Read (query, document) pairs, or rows with lists of positives, negatives, grades and teacher scores.

    Args:
        source: The file or Hub dataset.
        has_corpus: Whether ids can be resolved. A column of document ids then takes precedence over one of texts.
        **options: Fields of `ReadOptions`.

    Returns:
        The rows, or None if the table has no column of queries.
    """
    scanner = TableScanner(source, ReadOptions(**options), "pairs", "QUERY DOCUMENT [NEGATIVE or GRADE ...]")
    columns = _find_columns(scanner, has_corpus)
    if columns is None:
        return None
    table = scanner.store_rows(_iter_rows(scanner, columns), _FEATURES, hash_row=lambda row: hash(repr(row)))
    # The content hash supports no list of strings.
    serialized_rows = table.from_pydict({"row": [json.dumps(row) for row in table.to_pylist()]})
    id_columns = _find_by_name(columns.positives, _ID_PATTERNS)
    return Judgments(
        scanner.build_result("pairs", table, table_to_hash=serialized_rows),
        id_column_name=id_columns[0].name if id_columns else None,
        has_unjudged_documents=scanner.table.skipped["documents without a query"] > 0,
    )


def _find_by_name(columns: Sequence[Column], patterns: Sequence[str]) -> list[Column]:
    """Return the columns that match the first of `patterns` that matches any."""
    for pattern in patterns:
        if matches := [column for column in columns if re.fullmatch(pattern, column.normalized_name)]:
            return matches
    return []


def _find_columns(scanner: TableScanner, has_corpus: bool) -> _JudgmentColumns | None:
    if scanner.requested_columns:
        return _assign_columns_by_position(scanner.requested_columns)
    columns = scanner.columns
    if not scanner.table.has_header:
        return _assign_columns_by_position(columns) if scanner.find_pair_columns() else None
    queries = _find_by_name(columns, _QUERY_PATTERNS)
    patterns = _ID_PATTERNS + _TEXT_PATTERNS if has_corpus else _TEXT_PATTERNS + _ID_PATTERNS
    positives = _find_by_name(columns, patterns)
    if not (queries and positives):
        pair = scanner.find_pair_by_name()
        if queries and not pair:
            raise scanner.create_column_error(f"no column names the relevant document of each {queries[0].name!r}")
        if not pair and has_corpus and len(columns) > 1:  # reading it as further documents would discard its labels
            raise scanner.create_column_error("cannot detect the query column")
        if not pair:
            return None
        queries = pair[:1]
        positives = pair[1:]
    scores = _find_by_name(columns, ["pos(itive)?scores?"]) + _find_by_name(columns, ["neg(ative)?scores?"])
    return _JudgmentColumns(
        queries[0],
        positives,
        negatives=_find_by_name(columns, [_NEGATIVE_PATTERN]),
        grades=_find_by_name(columns, _GRADE_PATTERNS)[:1],
        scores=scores or _find_by_name(columns, _SCORE_PATTERNS)[:1],
    )


def _assign_columns_by_position(columns: Sequence[Column]) -> _JudgmentColumns | None:
    if len(columns) < 2:
        return None
    query, positive, *others = columns
    scores = _find_by_name(others, [".*scores?"])
    others = [column for column in others if column not in scores]
    id_negatives = _find_by_name(others, [_NEGATIVE_PATTERN])
    grades = _find_by_name(others, _GRADE_PATTERNS) or [
        column for column in others if column.kind == "number" and column not in id_negatives
    ]
    negatives = [column for column in others if column not in grades]
    return _JudgmentColumns(query, [positive], negatives, grades[:1], scores)


def _parse_numbers(cell: Any) -> list[float]:
    """Parse a number or a list of numbers, which Python or NumPy may have serialized as a string."""
    if isinstance(cell, str) and cell.strip().startswith("["):
        cell = cell.strip().strip("[]").replace(",", " ").split()
    values = map(cells.parse_score, cell if isinstance(cell, list) else [cell])
    return [value for value in values if value is not None]


def _iter_rows(scanner: TableScanner, columns: _JudgmentColumns) -> Iterator[Row]:
    column_groups = (columns.positives, columns.negatives, columns.grades, columns.scores)
    parsers = (cells.parse_text_list, cells.parse_text_list, _parse_numbers, _parse_numbers)
    fields = [Field([columns.query], if_blank="incomplete")]
    for group, parser in zip(column_groups, parsers, strict=True):
        fields += [Field([column], parser) for column in group]
    for query, *cell_values in scanner.iter_rows(*fields, required_columns=[columns.query]):
        remaining_values = iter(cell_values)
        positives, negatives, grades, scores = (
            [value for _ in group for value in next(remaining_values)] for group in column_groups
        )
        documents = positives + negatives
        if not documents or (columns.grades and not grades):
            scanner.skipped["incomplete"] += 1
            continue
        if len(grades) == 1:
            grades *= len(positives)
        for name, values, expected_count in (("grades", grades, len(positives)), ("scores", scores, len(documents))):
            if values and len(values) != expected_count:
                problem = f"the query {query[:40]!r} has {len(values)} {name} for {expected_count} documents"
                raise scanner.create_column_error(problem)
        # Without a column of grades or negatives, only the scores tell which documents are relevant.
        if grades or columns.negatives or not scores:
            grades = (grades or [1.0] * len(positives)) + [0.0] * len(negatives)
        yield query, documents, [max(0.0, grade) for grade in grades], scores
