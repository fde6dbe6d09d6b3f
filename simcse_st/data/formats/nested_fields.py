"""Expose the fields of nested objects as additional columns, such as `fields.summary`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from simcse_st.data.schema.column_names import normalize_column_name
from simcse_st.data.schema.columns import Column
from simcse_st.data.tables import Record, Table

_MAX_DEPTH = 3
_MAX_FIELD_COUNT = 1000
# APIs wrap a record's fields in these objects. A field of any other object, such as `author.id`, is not the record's.
_WRAPPER_NAMES = ("fields", "attributes", "properties", "source", "data", "node", "payload", "record", "row", "doc")

_FieldPath = tuple[int, tuple[str, ...]]  # the index of the top-level column, and the keys within its cells


def add_nested_fields(table: Table, columns: Sequence[Column]) -> tuple[Table, list[Column]]:
    """Append a column for each nested field that the first records have.

    Args:
        table: A table whose cells may be objects.
        columns: Its columns.

    Returns:
        The extended table, and the added columns.
    """
    field_paths = dict(enumerate(_find_field_paths(columns), len(columns)))
    if not field_paths:
        return table, []
    nested_columns = []
    for index, (parent_index, keys) in field_paths.items():
        parent = columns[parent_index]
        head_cells = [_get_field(cell, keys) for cell in parent.head_cells]
        column = Column(index, ".".join([parent.name, *keys]), head_cells)
        if parent.normalized_name in _WRAPPER_NAMES and len(keys) == 1:
            column.normalized_name = normalize_column_name(keys[0])
        else:
            column.has_id_name = False
        nested_columns.append(column)

    def read_records(indices: Sequence[int], required_indices: Sequence[int]) -> Iterator[Record]:
        paths = {index: field_paths.get(index, (index, ())) for index in indices}
        parent_indices = list(dict.fromkeys(parent_index for parent_index, _ in paths.values()))
        required_top_level_indices = [index for index in required_indices if index not in field_paths]
        for record_number, cells in table.read_records(parent_indices, required_top_level_indices):
            fields = {index: _get_field(cells[parent_index], keys) for index, (parent_index, keys) in paths.items()}
            yield record_number, fields

    column_names = [*table.column_names, *(column.name for column in nested_columns)]
    return replace(table, column_names=column_names, read_records=read_records), nested_columns


def _find_field_paths(columns: Sequence[Column]) -> list[_FieldPath]:
    field_paths: dict[_FieldPath, None] = {}  # an ordered set
    for column in columns:
        if column.kind == "object" and not column.contains_images():
            for cell in column.nonblank_cells:
                field_paths |= {(column.index, keys): None for keys in _iter_key_paths(cell)}
    return list(field_paths)[:_MAX_FIELD_COUNT]


def _iter_key_paths(cell: Any, prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if not isinstance(cell, dict):
        if prefix:
            yield prefix
    elif len(prefix) < _MAX_DEPTH:
        for key, value in cell.items():
            yield from _iter_key_paths(value, (*prefix, key))


def _get_field(cell: Any, keys: Sequence[str]) -> Any:
    for key in keys:
        cell = cell.get(key) if isinstance(cell, dict) else None
    return cell
