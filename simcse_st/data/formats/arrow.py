"""Read Arrow data, from a Parquet file or a Hub dataset, as a table."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice, repeat
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Features, Image

from simcse_st.data.formats.text_files import DataFile
from simcse_st.data.tables import IMAGE_BATCH_SIZE, Record, Table

_ARROW_BATCH_SIZE = 1000


def create_arrow_table(
    source_name: str, features: Features, iter_batches: Callable[[list[str], int], Iterable[Any]]
) -> Table:
    """Wrap Arrow batches as a table.

    Args:
        source_name: The source's name in messages.
        features: The type of each column.
        iter_batches: `iter_batches(column_names, batch_size)` starts a new pass over those columns.

    Returns:
        The table. The cells of a `ClassLabel` column are class names.
    """
    column_names = list(features)

    def get_cells(batch: Any, name: str) -> list[Any]:
        cells = batch[name].to_pylist()
        if isinstance(features[name], ClassLabel):  # datasets number the same classes in different orders
            class_names = dict(enumerate(features[name].names))
            return list(map(class_names.get, cells))
        return cells

    def read_records(indices: Sequence[int], required_indices: Sequence[int]) -> Iterator[Record]:
        selected_names = [column_names[index] for index in indices]
        has_images = any(isinstance(features[name], Image) for name in selected_names)
        row_numbers = count(1)
        for batch in iter_batches(selected_names, IMAGE_BATCH_SIZE if has_images else _ARROW_BATCH_SIZE):
            columns = [get_cells(batch, name) if name in selected_names else repeat(None) for name in column_names]
            rows = zip(*columns, strict=False)
            yield from zip(islice(row_numbers, len(batch)), rows, strict=False)

    return Table(source_name, column_names, read_records, record_unit="row")


def read_parquet(file: DataFile) -> Table:
    """Return a table that streams the rows of a Parquet file."""

    def iter_batches(column_names: list[str], batch_size: int) -> Iterator[pa.RecordBatch]:
        with file.open_stream(pa.ArrowException) as stream:
            yield from pq.ParquetFile(stream).iter_batches(batch_size, columns=column_names)

    with file.open_stream(pa.ArrowException, ValueError) as stream:
        features = Features.from_arrow_schema(pq.read_schema(stream))
    return create_arrow_table(file.source_name, features, iter_batches)
