"""Migrate a `run.json` of format version 1 in memory. The stored file is not modified."""

from typing import Any

from simcse_st.runs.scores import SPEARMAN_METRIC, TOP1_METRIC, Score


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a parsed record of format version 1 to version 2."""
    needs_remote_code = record["settings"].get("trust_remote_code", False) or "vector" in record.get("towers", ())
    splits = {role: record[role] and _migrate_split(record[role]) for role in ("dev", "test")}
    return record | splits | {"format_version": 2, "needs_remote_code": needs_remote_code}


def _migrate_split(split: dict[str, Any]) -> dict[str, Any]:
    return split | {"trained": _migrate_score(split["trained"]), "start": _migrate_score(split["untrained"])}


def _migrate_score(stored_values: dict[str, Any]) -> Score:
    metric = TOP1_METRIC if stored_values.get("spearman") is None else SPEARMAN_METRIC
    pair_count = stored_values["pairs"]
    values = stored_values | {"chance": 100 / pair_count}
    return Score(metric=metric, count=pair_count, values={name: values.get(name) for name in metric.figures})
