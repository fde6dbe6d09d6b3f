"""Find the records within a JSON document."""

from collections import Counter
from typing import Any

from simcse_st.data.formats.table_detection import count_known_names
from simcse_st.data.tables import JSON_KEY_PREFIX, SPLIT_ALIASES, ReadMode, ReadOptions
from simcse_st.errors import SimCSEError

_SPLITS_BY_KEY = {"train": "train", "test": "test"} | dict.fromkeys(("validation", "dev", "val", "valid"), "validation")
_MAX_WRAPPER_DEPTH = 3


class JsonRecordFinder:
    """Finds a document's records, and counts those that it omits in `skipped`.

    Args:
        source_name: The file's name in messages.
        options: The reader's options. `split`, or a `key:NAME` in `columns`, selects one of several lists.
        mode: What the reader builds from the records.
    """

    def __init__(self, source_name: str, options: ReadOptions, mode: ReadMode) -> None:
        self.source_name = source_name
        self.options = options
        self.mode = mode
        self.skipped = Counter[str]()
        self._requested_keys = [
            name.removeprefix(JSON_KEY_PREFIX) for name in options.columns if name.startswith(JSON_KEY_PREFIX)
        ]

    def find_records(self, document: Any) -> list[Any]:
        """Return the records of a parsed document.

        Args:
            document: A list, an API response, a pandas layout, a mapping by id or by class, or a mapping of splits.
                Any other value is one record.
        """
        match document:
            case {"columns": [*names], "data": [[*_], *_] as rows} if all(isinstance(row, list) for row in rows):
                return [dict(zip(map(str, names), row, strict=False)) for row in rows]
            case {"data": list() | dict() as data}:
                return self.find_records(data)
            case {"queries": dict() as queries, "corpus": dict() as corpus, "relevant_docs": dict() as relevant_ids}:
                return self._convert_llama_index_dataset(queries, corpus, relevant_ids)
            case dict() if document:
                return self._find_records_in_object(document)
        return document if isinstance(document, list) else [document]

    def _find_records_in_object(self, document: dict[str, Any]) -> list[Any]:
        splits = {key: document[key] for key in document if key in _SPLITS_BY_KEY}
        if len(splits) > 1 and all(isinstance(split, list | dict) for split in splits.values()):
            return self._select_records(splits, self._find_split_key(splits))
        if record_lists := _find_record_lists(document):
            return self._select_records(record_lists, default_key=None)

        values = list(document.values())
        has_only_lists = all(isinstance(value, list) and value for value in values)
        if has_only_lists and len(set(map(len, values))) == 1:
            return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]

        has_requested_column = not document.keys().isdisjoint(self.options.columns)
        has_column_names = count_known_names(list(document)) > 0 or has_requested_column
        if all(isinstance(value, dict) for value in values):
            has_same_keys = all(value.keys() == values[0].keys() for value in values)
            has_field_names = any(count_known_names(list(value)) for value in values[:10])
            has_numeric_keys = all(all(map(str.isdecimal, value)) for value in values)
            if has_numeric_keys or (has_column_names and has_same_keys and not has_field_names):
                # The layout that pandas writes with orient="columns".
                return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
            if len(values) > 1 and not _find_wrapped_lists(document):
                return [record | {"key" if "id" in record else "id": key} for key, record in document.items()]
        if has_column_names:
            return [document]
        if record_lists := _find_wrapped_lists(document):
            return self._select_records(record_lists, default_key=None)
        if has_only_lists and all(isinstance(text, str) for texts in values for text in texts):
            return [{"text": text, "label": label} for label, texts in document.items() for text in texts]
        has_id_keys = all(any(map(str.isdigit, key)) for key in document)
        if has_id_keys and all(isinstance(value, str) for value in values):
            return [{"id": key, "text": text} for key, text in document.items()]
        return [document]

    def _find_split_key(self, splits: dict[str, Any]) -> str | None:
        if self.mode == "documents":  # the user may not intend to index only the training split
            return None
        split_names = (self.options.split, SPLIT_ALIASES.get(self.options.split))
        return next((key for key in splits if key in split_names or _SPLITS_BY_KEY[key] in split_names), None)

    def _select_records(self, candidates: dict[str, Any], default_key: str | None) -> list[Any]:
        """Return the records under the requested key, the only key, or `default_key`, in that order of precedence."""
        records_by_key = {key: self.find_records(candidate) for key, candidate in candidates.items()}
        selected_key = default_key
        if self._requested_keys:
            selected_key = self._requested_keys[0]
        elif len(candidates) == 1:
            selected_key = next(iter(candidates))
        if selected_key is None or selected_key not in records_by_key:
            descriptions = [f"{key!r} ({len(records):,} items)" for key, records in records_by_key.items()]
            problem = f"contains several lists of records, {', '.join(descriptions[:20])}"
            remedy = f"select one with {self.options.flag} {JSON_KEY_PREFIX}NAME"
            raise SimCSEError(f"{self.source_name} {problem}: {remedy}")
        total_count = sum(map(len, records_by_key.values()))
        self.skipped["under other keys"] += total_count - len(records_by_key[selected_key])
        return records_by_key[selected_key]

    def _convert_llama_index_dataset(
        self, queries: dict[str, Any], corpus: dict[str, Any], relevant_ids: dict[str, Any]
    ) -> list[Any]:
        """Convert an EmbeddingQAFinetuneDataset to its documents, or to each query with its positives."""
        if self.mode == "documents":
            return [{"id": document_id, "text": text} for document_id, text in corpus.items()]
        records = []
        used_ids: set[str] = set()
        for query_id, query in queries.items():
            id_or_ids = relevant_ids.get(query_id, [])
            document_ids = list(map(str, id_or_ids if isinstance(id_or_ids, list) else [id_or_ids]))
            if missing_ids := [document_id for document_id in document_ids if document_id not in corpus]:
                problem = f"relevant_docs lists id {missing_ids[0]!r} for query {query_id!r}, but corpus has no such id"
                raise SimCSEError(f"{self.source_name}: {problem}: add the document, or remove the id")
            records.append({"query": query, "positive": [corpus[document_id] for document_id in document_ids]})
            used_ids.update(document_ids)
        self.skipped["documents without a query"] = len(corpus) - len(used_ids)
        return records


def _find_record_lists(document: dict[str, Any]) -> dict[str, Any]:
    """Return the object's lists of objects, unless the object is itself one record with lists of passages."""
    if any(key.endswith(("_passages", "_ctxs")) for key in document):
        return {}
    return {
        key: value
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and key not in ("errors", "warnings")
    }


def _find_wrapped_lists(document: dict[str, Any], depth: int = 1) -> dict[str, Any]:
    """Return the lists of objects within wrapper objects, as in {"hits": {"hits": [...]}}, by dotted key.

    An object with a known column name among its keys is a record, not a wrapper.
    """
    record_lists: dict[str, Any] = {}
    for key, value in document.items():
        if isinstance(value, dict) and depth <= _MAX_WRAPPER_DEPTH and not count_known_names(list(value)):
            inner_lists = _find_record_lists(value) or _find_wrapped_lists(value, depth + 1)
            record_lists |= {f"{key}.{inner_key}": records for inner_key, records in inner_lists.items()}
    return record_lists
