"""Held-out dev and test splits, so that a test score uses no row that trained a model or selected its checkpoint."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from simcse_st.data.rows import ReadResult
from simcse_st.evaluation.near_duplicates import SignatureSet, group_near_duplicates
from simcse_st.evaluation.seen_texts import SeenTexts
from simcse_st.runs import SPLIT_VERSION, Run

LABEL_SPLIT_FRACTION = 0.2  # of each class, for each of dev and test
PAIR_SPLIT_FRACTIONS = {"test": 0.2, "dev": 0.1}
MAX_SPLIT_SIZE = 1000
MIN_PAIR_GROUP_COUNT = 50
MIN_CLASS_SIZES = {"test": 5, "dev": 10}  # a smaller class contributes no text to the split
_MIN_HELD_OUT_CLASS_SIZE = 2  # so that each held-out text has a relevant document
_MAX_GROUPED_TEXT_COUNT = 12_000


def select_subset(rows: ReadResult, indices: np.ndarray, split: str | None) -> ReadResult:
    """Select rows, with provenance that identifies the selection.

    Args:
        rows: The source rows.
        indices: The indices to select, in output order.
        split: The split name to record.

    Returns:
        The subset. Its digest is derived from the source's digest and `indices`.
    """
    digest = hashlib.sha256(rows.info.sha256.encode() + indices.astype("<i8").tobytes()).hexdigest()
    info = rows.info.model_copy(update={"rows": len(indices), "split": split, "sha256": digest})
    return ReadResult(rows.table.select(indices), info)


def normalize_texts(texts: Iterable[str]) -> pd.Series:
    """Return `texts` case-folded, with whitespace collapsed and trailing sentence punctuation removed."""
    return pd.Series([" ".join(text.casefold().split()).rstrip(".!? ") for text in texts], dtype=object)


class LabelSplitter:
    """Draws stratified splits from labeled rows. The splits do not depend on a run's seed, so seeds are comparable.

    Args:
        labeled_rows: Rows with `text` and `label` columns.
        seen_texts: The texts that the base model has seen, which are never held out for test.
        split_version: 1 reproduces the splits of runs that were started by release 0.4.1 or earlier.

    Attributes:
        labels: The label of each row.
        is_available: A boolean mask of the rows that are neither held out nor excluded, and so remain for training.
    """

    def __init__(
        self, labeled_rows: ReadResult, seen_texts: SeenTexts | None = None, split_version: int = SPLIT_VERSION
    ) -> None:
        texts = labeled_rows.table["text"][:]
        self.labeled_rows = labeled_rows
        self.labels = pd.Series(labeled_rows.table["label"][:])
        self.is_available = np.ones(len(texts), bool)
        self._normalized_texts = normalize_texts(texts)
        if split_version == 1:
            self._group_ids = pd.factorize(self._normalized_texts)[0]
            self._candidate_indices = np.flatnonzero(~self._normalized_texts.duplicated())
            self._max_split_size = 2 * MAX_SPLIT_SIZE
        else:
            self._group_ids, self._candidate_indices = _group_sampled_rows([texts])
            self._max_split_size = MAX_SPLIT_SIZE
        self._is_seen = (seen_texts or SeenTexts()).match_rows([texts])

    @property
    def median_class_size(self) -> float:
        """The median number of texts in a class, with near-duplicates counted once."""
        return float(self.labels[self._candidate_indices].value_counts().median())

    def exclude_texts(self, texts: Iterable[str]) -> None:
        """Mark as unavailable the rows that equal one of `texts` after normalization, and their near-duplicates."""
        is_match = self._normalized_texts.isin(normalize_texts(texts)).to_numpy()
        self.is_available &= ~np.isin(self._group_ids, self._group_ids[is_match])

    def sample_split(self, split_name: str) -> ReadResult | None:
        """Hold out a sample of each class that is large enough, and mark it as unavailable.

        Args:
            split_name: "test" or "dev".

        Returns:
            The held-out rows, or None if fewer than two classes are large enough.
        """
        rng = np.random.default_rng(0)
        labels = self.labels[self._candidate_indices]
        fraction = min(LABEL_SPLIT_FRACTION, self._max_split_size / len(labels))
        is_eligible = self.is_available & ~self._is_seen if split_name == "test" else self.is_available
        min_eligible_count = min(MIN_CLASS_SIZES.values())
        class_samples = []
        for class_indices in labels.groupby(labels).groups.values():
            if len(class_indices) < MIN_CLASS_SIZES[split_name]:
                continue
            eligible_indices = class_indices[is_eligible[class_indices]]
            if len(eligible_indices) >= min_eligible_count:
                sample_size = max(_MIN_HELD_OUT_CLASS_SIZE, round(fraction * len(class_indices)))
                class_samples.append(rng.permutation(eligible_indices)[:sample_size])
        if len(class_samples) < 2:
            return None
        held_out_indices = np.sort(np.concatenate(class_samples))
        held_out_rows = select_subset(self.labeled_rows, held_out_indices, f"held out for {split_name}")
        self.exclude_texts(held_out_rows.table["text"][:])
        return held_out_rows


def split_pairs(
    columns: Sequence[Sequence[str]], seen_texts: SeenTexts, split_names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Split pairs by group. Pairs that share a text, or a near-duplicate of one, form a group.

    A held-out group contributes one pair to its split, and none to training.

    Args:
        columns: The two texts of each pair.
        seen_texts: The texts that the base model has seen, which are never held out for test.
        split_names: "test", "dev" or both.

    Returns:
        The row indices for "train", and for each of `split_names` if there are at least MIN_PAIR_GROUP_COUNT groups.
    """
    group_ids, candidate_indices = _group_sampled_rows(columns)
    is_available = np.ones(len(group_ids), bool)
    splits = {}
    if len(candidate_indices) >= MIN_PAIR_GROUP_COUNT:
        candidate_indices = np.random.default_rng(0).permutation(candidate_indices)
        is_seen = seen_texts.match_rows([_gather_texts(column, candidate_indices) for column in columns])
        for split_name in split_names:
            is_eligible = is_available[candidate_indices]
            if split_name == "test":
                is_eligible &= ~is_seen
            eligible_indices = candidate_indices[is_eligible]
            split_size = min(MAX_SPLIT_SIZE, round(PAIR_SPLIT_FRACTIONS[split_name] * len(candidate_indices)))
            if len(eligible_indices) >= 2:
                splits[split_name] = np.sort(eligible_indices[:split_size])
                is_available &= ~np.isin(group_ids, group_ids[splits[split_name]])
    return splits | {"train": np.flatnonzero(is_available)}


def recover_seen_labels(labeled_rows: ReadResult, run: Run) -> list[SignatureSet]:
    """Reconstruct which texts a run of split version 1 has seen. Such a run stored only the digest of its source.

    Args:
        labeled_rows: The rows to be evaluated.
        run: The run that produced the evaluated model.

    Returns:
        The signatures of all rows but the run's test split, or an empty list if `run` has another split version or
        did not read `labeled_rows`.
    """
    if run.split_version != 1 or labeled_rows.info.sha256 not in run.sources.values():
        return []
    splitter = LabelSplitter(labeled_rows, split_version=1)
    test_rows = splitter.sample_split("test")
    seen_table = labeled_rows.table
    if test_rows and run.test and test_rows.info.sha256 == run.test.data.sha256:
        seen_table = seen_table.select(np.flatnonzero(splitter.is_available))
    return [SignatureSet.from_texts(seen_table["text"][:])]


def _group_sampled_rows(columns: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's near-duplicate group id, and the index of one row of each sampled group.

    Only a sample is grouped, since the time is quadratic. Each row outside the sample is a group of one.
    """
    group_ids = np.arange(len(columns[0]))
    sample_size = _MAX_GROUPED_TEXT_COUNT // len(columns)
    sample_indices = np.sort(np.random.default_rng(0).permutation(group_ids)[:sample_size])
    sampled_columns = [_gather_texts(column, sample_indices) for column in columns]
    group_ids[sample_indices] = sample_indices[group_near_duplicates(*sampled_columns)]
    return group_ids, np.unique(group_ids[sample_indices])


def _gather_texts(column: Sequence[str], indices: np.ndarray) -> list[str]:
    return [column[index] for index in indices.tolist()]
