"""Assign roles to columns. Both a column's name and its content must fit the role, and ambiguity is an error."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from simcse_st.data.formats.nested_fields import add_nested_fields
from simcse_st.data.schema import column_names
from simcse_st.data.schema.cells import is_blank, parse_number
from simcse_st.data.schema.columns import TEXT_KINDS, Column
from simcse_st.data.tables import HEAD_ROW_COUNT, JSON_KEY_PREFIX, NO_ID_COLUMN, SHEET_PREFIX, ReadOptions, Table
from simcse_st.errors import SimCSEError

_NLI_LABEL_NUMBERS = {-1, 0, 1, 2}
# By skip reason. The names are those of mine_hard_negatives, FlagEmbedding and DPR.
_EXTRA_COLUMN_PATTERNS = {
    "negatives after the first": re.compile(r"(hard)?neg(ative)?s?(\d*|passages|ctxs)"),
    "positives after the first": re.compile(r"pos(itive)?s?\d*"),
    "scores": re.compile(r"(pos|neg|positive|negative|teacher)?scores?\d*"),
}


@dataclass
class PairColumns:
    """The columns of a table of text pairs.

    Attributes:
        first: The anchor, premise or first sentence.
        second: The positive, hypothesis or second sentence.
        negative: The hard negative.
        nli_label: The NLI label.
        score: The similarity score.
        ambiguous_label: A column that may state which pairs match, in an encoding that cannot be inferred.
    """

    first: Column
    second: Column
    negative: Column | None = None
    nli_label: Column | None = None
    score: Column | None = None
    ambiguous_label: Column | None = None


class ColumnResolver:
    """Finds the columns of a table that have each role.

    Args:
        table: The table.
        options: The reader's options.
        usage: The arguments of `options.flag`, as error messages show them, such as "TEXT LABEL".
        column_counts: The valid numbers of columns in `options.columns`. Empty allows any number.

    Attributes:
        columns: The candidates for the roles. Nested fields are included if the top-level columns have no content.
        requested_columns: The columns that `options.columns` names, in that order.
        uses_row_numbers: Whether `options.columns` selects record numbers as ids.
    """

    def __init__(self, table: Table, options: ReadOptions, usage: str, column_counts: Sequence[int]) -> None:
        self.usage = f"{options.flag} {usage}"
        self.row_number_remedy = f"{options.flag} {NO_ID_COLUMN} TEXT to number the rows"
        self.columns = _profile_columns(table)
        self.table, self._nested_columns = add_nested_fields(table, self.columns)
        if self._nested_columns and not self._has_top_level_content():
            self.columns += self._nested_columns

        names = [name for name in options.columns if not name.startswith((SHEET_PREFIX, JSON_KEY_PREFIX))]
        argument_count = len(names)
        may_have_id = usage.startswith("[ID") and argument_count > 1
        self.uses_row_numbers = may_have_id and names[0] == NO_ID_COLUMN and not self._filter_by_name([NO_ID_COLUMN])
        if self.uses_row_numbers:
            names = names[1:]
        self._requested_role = ""
        if len(names) > 2 and names[2].endswith((":nli", ":score")):
            names[2], role_suffix = names[2].rsplit(":", 1)
            self._requested_role = "nli_label" if role_suffix == "nli" else "score"
        self.requested_columns = [self.find_column(name) for name in names]
        if names and column_counts and argument_count not in column_counts:
            raise self.create_column_error(f"{options.flag} names {len(names)} column(s)")

    def create_column_error(self, problem: str) -> SimCSEError:
        """Return an error that states `problem`, lists the columns with a sample cell, and shows the flag's usage."""
        column_list = ", ".join(map(_describe_column, self.columns[:60]))
        if not self.table.has_header:
            column_list += " (it has no header)"
        return SimCSEError(f"{self.table.source_name}: {problem}; its columns are {column_list}: use {self.usage}")

    def find_column(self, name: str) -> Column:
        """Return the column with an exact name, a dotted path, a normalized name or a 1-based number.

        Raises:
            SimCSEError: No column matches `name`, or several do.
        """
        matches = (
            [column for column in self.columns if column.name == name]
            or [column for column in self._nested_columns if column.name == name]
            or self._filter_by_name([column_names.normalize_column_name(name)])
            or [column for column in self.columns if str(column.index + 1) == name]
        )
        if len(matches) != 1:
            problem = "several columns are named" if matches else "there is no column"
            raise self.create_column_error(f"{problem} {name!r} (1-based column numbers are also accepted)")
        return matches[0]

    def find_text_columns(self) -> list[Column]:
        """Return the columns that are joined into a record's text: any title, then the body. Empty if ambiguous."""
        if len(self.columns) == 1 and (self.columns[0].kind not in ("number", "value") or not self.table.has_header):
            return self.columns
        title_columns = [column for column in self._filter_by_name(column_names.TITLE_NAMES) if column.may_be_text()]
        text_columns = [column for column in self.columns if column.is_text() and column not in title_columns]
        prose_columns = [column for column in text_columns if column.kind == "prose"]

        # A column named "text" may be repetitive, provided that no other column contains prose.
        candidates = [
            column
            for column in self._filter_by_name(column_names.TEXT_NAMES)
            if column in text_columns or (column.nonblank_cells and column.may_be_text() and not prose_columns)
        ]
        if len(candidates) > 1:
            return []
        if candidates:
            title_columns = [column for column in title_columns if column.normalized_name != "summary"]
            return title_columns[:1] + candidates

        title_columns = [column for column in title_columns if column.is_text()][:1]
        named_body_columns = self._filter_by_name(column_names.BODY_NAMES)
        body_columns = [column for column in named_body_columns if column in text_columns]
        comment_columns = [
            column for column in self._filter_by_name(column_names.COMMENT_NAMES) if column in text_columns
        ]
        candidates = body_columns or comment_columns
        if len(candidates) > 1:
            return []
        if candidates:
            body = candidates[0]
            alternatives = [column for column in prose_columns if column is not body]
            is_weak_match = body not in prose_columns or body not in body_columns
            is_sparse = any(len(column.nonblank_cells) > 1.2 * len(body.nonblank_cells) for column in alternatives)
            if (alternatives and is_weak_match) or (is_sparse and not title_columns):
                return []
            return [*title_columns, body]
        if any(column.kind == "prose" for column in named_body_columns):
            return []  # for example, a survey's repeated question beside answers in a column with an unknown name

        multiword_columns = [column for column in text_columns if column.is_multiword]
        if title_columns:
            # The body may be empty in all of the first rows.
            empty_body_columns = [column for column in named_body_columns if not column.nonblank_cells]
            return [] if multiword_columns else title_columns + empty_body_columns[:1]
        candidates = multiword_columns or text_columns
        return candidates if len(candidates) == 1 else []

    def find_faq_columns(self) -> list[Column]:
        """Return the question and answer columns of a FAQ, which are both searched. Empty for any other table."""
        columns = self._filter_by_name(("question", "answer"))
        is_faq = [column.normalized_name for column in columns if column.is_text()] == ["question", "answer"]
        return columns if is_faq and set(self.find_text_columns()) <= set(columns) else []

    def find_id_column(self, text_columns: Sequence[Column]) -> Column | None:
        """Find the column that identifies each record.

        Duplicates and blanks do not disqualify a column, because record numbers would then silently replace its ids.

        Args:
            text_columns: The columns of the record's text.

        Returns:
            The id column, or None if the table has none.

        Raises:
            SimCSEError: The id column is ambiguous, or gives one id to different texts.
        """
        named_columns = [
            column for column in self._filter_by_name(column_names.PRIMARY_ID_NAMES) if column not in text_columns
        ]
        for column in named_columns:
            if column.is_unique:
                return column
        for column in named_columns:
            if not _find_conflicting_id(column, text_columns):
                return column

        text_count = len(text_columns[-1].nonblank_cells)
        other_columns = [
            column
            for column in self.columns
            if column not in text_columns and 2 * len(column.nonblank_cells) >= text_count
        ]
        candidates = [column for column in other_columns if column.may_be_id(self.table.has_header)]
        candidates = _select_by_priority(candidates, column_names.ID_NAMES_BY_PRIORITY)
        complete_candidates = [
            column for column in candidates if column.is_unique and len(column.nonblank_cells) >= text_count
        ]
        candidates = complete_candidates or candidates
        if len(candidates) > 1:
            name_list = " and ".join(repr(column.name) for column in candidates)
            raise self._create_id_error(f"the id column is ambiguous (candidates: {name_list})")
        if not candidates and not self.requested_columns:
            candidates = named_columns
        if candidates:
            id_column = candidates[0]
            if conflicting_id := _find_conflicting_id(id_column, text_columns):
                problem = f"the values of {id_column.name!r} repeat, so it cannot be the id"
                raise self._create_id_error(f"{problem} ({conflicting_id[:30]!r} has different texts)")
            return id_column

        if not self.table.has_header and len(self.columns) == 2:
            for column in other_columns:
                is_nearly_unique = len(column.distinct_values) > max(4, text_count - 2)
                if column.kind in ("number", "code") and column.has_only_integers and is_nearly_unique:
                    raise self._create_id_error(f"the id column is ambiguous (candidate: {column.name})")
        return None

    def find_class_columns(self) -> list[Column]:
        """Return the best candidates for the column of class labels."""
        candidates = [
            column
            for column in self.columns
            if column.may_be_class_label() and column.normalized_name not in column_names.CONTENT_NAMES
        ]
        if self.table.has_header:
            # Among the many columns of an export, one with repeated values is as likely to be a status.
            candidates = [
                column
                for column in candidates
                if column.has_class_name or (len(column.distinct_values) > 1 and len(self.columns) == 2)
            ]
        named_candidates = [column for column in candidates if column.nonblank_cells and column.has_class_name]
        return _select_by_priority(named_candidates or candidates, column_names.CLASS_NAMES_BY_PRIORITY)

    def find_pair_by_name(self) -> list[Column]:
        """Return the two text columns with a known pair of names, such as anchor and positive, or an empty list."""
        for pair_names in column_names.PAIR_NAMES:
            columns = [
                column
                for column in self._filter_by_name(pair_names)
                if column.may_be_text() or column.contains_passages()
            ]
            is_survey = any(column.normalized_name == "question" and column.is_categorical for column in columns)
            if [column.normalized_name for column in columns] == pair_names and not is_survey:
                return columns
        return []

    def find_pair_columns(self) -> PairColumns | None:
        """Return two text columns with any negative, NLI label and score, or None if the table has no pairs."""
        selected_columns = self.requested_columns or self.find_pair_by_name() or self._find_pair_by_content()
        if not selected_columns:
            return None
        # Of several label columns, such as those of SNLI's five annotators, one with a standard name takes
        # precedence. Of DPR's two lists of negatives, the hard negatives do.
        preferred_columns = self._filter_by_name((*column_names.PAIR_LABEL_NAMES, "hardnegativectxs"))
        ranked_columns = dict.fromkeys(preferred_columns + self.columns)
        other_columns = selected_columns[2:] or [column for column in ranked_columns if column not in selected_columns]
        roles = [self._requested_role or self._infer_pair_role(column, selected_columns) for column in other_columns]
        columns_by_role = {role: other_columns[roles.index(role)] for role in roles if role}
        if roles.count("score") > 1 and not self.table.has_header:
            columns_by_role = {"ambiguous_label": columns_by_role["score"]}
        return PairColumns(selected_columns[0], selected_columns[1], **columns_by_role)

    def find_extra_columns(self, used_columns: Sequence[Column | None]) -> dict[Column, str]:
        """Return the skip reason of each column of negatives, positives or scores that is not in `used_columns`."""
        if self.requested_columns:
            return {}
        skip_reasons = {}
        for column in self.columns:
            for reason, pattern in _EXTRA_COLUMN_PATTERNS.items():
                if column not in used_columns and pattern.fullmatch(column.normalized_name):
                    skip_reasons[column] = reason
        return skip_reasons

    def find_tower_columns(self) -> tuple[list[Column], bool]:
        """Return the input columns of two towers, with any image column first, and whether there is one."""
        named_image_columns = self._filter_by_name(column_names.IMAGE_NAMES)
        image_columns = [column for column in named_image_columns + self.columns if column.contains_images()]
        image_columns += [column for column in named_image_columns if column.kind != "vector"]
        if self.requested_columns:
            tower_columns = self.requested_columns
        elif image_columns:
            tower_columns = image_columns[:1] + self._filter_by_name(column_names.CAPTION_NAMES)[:1]
        else:
            tower_columns = self.find_pair_by_name()
        if len(tower_columns) != 2:
            tower_columns = [
                column
                for column in self.columns
                if not (column.has_id_name or column.normalized_name in column_names.PAIR_LABEL_NAMES)
                and (column in image_columns or column.kind in (*TEXT_KINDS, "vector"))
            ]
        if len(tower_columns) != 2:
            raise self.create_column_error("cannot detect the two pair columns")
        has_pair_labels = any(column.may_be_pair_label() for column in self.columns if column not in tower_columns)
        if has_pair_labels and not (self.requested_columns or image_columns):
            problem = "the source has labels or scores, so it may contain negative pairs (the sbert recipe reads those)"
            raise self.create_column_error(problem)
        tower_columns = sorted(tower_columns, key=lambda column: column not in image_columns)
        return tower_columns, tower_columns[0] in image_columns

    def read_distinct_values(self, column: Column) -> set[str]:
        """Read the column's values from the whole table, since the first rows of a sorted file are a biased sample."""
        return {str(cells[column.index]) for _, cells in self.table.read_records([column.index], ())}

    def read_distinct_numbers(self, column: Column) -> set[float]:
        """Read the column's numeric values from the whole table."""
        return {number for number in map(parse_number, self.read_distinct_values(column)) if number is not None}

    def _filter_by_name(self, normalized_names: Sequence[str]) -> list[Column]:
        """Return the columns that have one of `normalized_names`, in the order of the names."""
        return [column for name in normalized_names for column in self.columns if column.normalized_name == name]

    def _has_top_level_content(self) -> bool:
        """Return whether top-level columns contain texts, images or vectors, so that nested fields are metadata."""
        if any(column.kind != "object" for column in self.find_text_columns()) or self.find_pair_by_name():
            return True
        return any(column.kind in ("prose", "vector") or column.contains_images() for column in self.columns)

    def _create_id_error(self, problem: str) -> SimCSEError:
        return SimCSEError(f"{self.create_column_error(problem)}, or {self.row_number_remedy}")

    def _find_pair_by_content(self) -> list[Column]:
        text_columns = [
            column for column in self.columns if column.kind == "prose" or (column.kind == "words" and column.is_text())
        ]
        text_columns = [column for column in text_columns if column.is_multiword] or text_columns
        if not self.table.has_header:
            return text_columns if len(text_columns) in (2, 3) else []
        # Without a label, two text columns with unknown names could equally be a customer and a complaint.
        has_pair_labels = any(
            column.has_nli_labels
            or (column.kind == "number" and column.normalized_name in column_names.PAIR_LABEL_NAMES)
            for column in self.columns
        )
        prose_columns = [
            column
            for column in text_columns
            if column.kind == "prose"
            and not (column.is_categorical or column.has_class_name)
            and column.normalized_name not in column_names.TITLE_NAMES
        ]
        return prose_columns if has_pair_labels and len(prose_columns) == 2 else []

    def _infer_pair_role(self, column: Column, selected_columns: Sequence[Column]) -> str:
        """Return the field of `PairColumns` for a column other than the two texts, or "" if it has no role."""
        is_third_column = column in selected_columns
        if column.normalized_name in column_names.NEGATIVE_NAMES:
            return "negative"
        is_third_nontext_column = is_third_column and column.kind not in (*TEXT_KINDS, "empty")
        if not (column.may_be_pair_label() or is_third_nontext_column):
            return "negative" if is_third_column else ""
        if column.normalized_name in column_names.SCORE_NAMES:
            return "score"
        if column.has_nli_labels:
            return "nli_label"
        is_explicit_label = is_third_column or column.normalized_name in column_names.PAIR_LABEL_NAMES
        if column.kind != "number":
            if is_explicit_label or len(column.distinct_values) > 1 or len(self.read_distinct_values(column)) > 1:
                return "ambiguous_label"
            return ""  # a constant column is not a label
        if self.table.has_header and not is_explicit_label:
            return "ambiguous_label"
        if not column.distinct_numbers <= _NLI_LABEL_NUMBERS:
            return "score"
        if selected_columns[0].normalized_name == "premise" and "label" in column.normalized_name:
            return "nli_label"
        # 0, 1 and 2 are either NLI classes, where 0 is the match, or relevance grades, where 2 is.
        numbers = self.read_distinct_numbers(column)
        return "ambiguous_label" if 2 in numbers and numbers <= _NLI_LABEL_NUMBERS else "score"


def _profile_columns(table: Table) -> list[Column]:
    records = table.read_records(range(len(table.column_names)), ())
    head_rows = [cells for _, cells in islice(records, HEAD_ROW_COUNT)]
    columns = []
    for index, name in enumerate(table.column_names):
        columns.append(Column(index, name, [row[index] for row in head_rows]))
    if len(head_rows) < HEAD_ROW_COUNT and not any(column.nonblank_cells for column in columns):
        raise SimCSEError(f"{table.source_name} is empty: pass a source with at least one row")
    return columns


def _describe_column(column: Column) -> str:
    sample = repr(str(column.nonblank_cells[0])[:30]) if column.nonblank_cells else "empty"
    return f"{column.name[:40]!r} ({sample})"


def _find_conflicting_id(id_column: Column, text_columns: Sequence[Column]) -> str:
    """Return an id that the first rows give to different texts, or "" if there is none."""
    texts_by_id: dict[str, list[str]] = {}
    for row_index, id_cell in enumerate(id_column.head_cells):
        if is_blank(id_cell):
            continue
        record_id = str(id_cell).strip()
        text_cells = [column.head_cells[row_index] for column in text_columns]
        texts = ["" if is_blank(cell) else str(cell).strip() for cell in text_cells]
        if texts_by_id.setdefault(record_id, texts) != texts:
            return record_id
    return ""


def _select_by_priority(columns: list[Column], names_by_priority: Sequence[Sequence[str]]) -> list[Column]:
    """Return the columns whose names are in the first group that matches any column, or else all columns."""
    for names in names_by_priority:
        if matches := [column for column in columns if column.normalized_name in names]:
            return matches
    return columns
