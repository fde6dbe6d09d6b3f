"""The seven STS tasks on which SimCSE and its successors report results."""

import logging
import tarfile
import tempfile
from pathlib import Path

from simcse_st.data.readers import read_scored_pairs
from simcse_st.data.rows import ReadResult
from simcse_st.data.sources import download_file
from simcse_st.errors import SimCSEError
from simcse_st.evaluation.evaluator import EvaluationTask
from simcse_st.evaluation.sts import STSBEvaluator
from simcse_st.recipes import STSB

logger = logging.getLogger(__name__)

# The number of pairs in SentEval, by the stem of the task's file.
STS_TASK_SIZES = {
    "sts12": 3108,
    "sts13": 1500,
    "sts14": 3750,
    "sts15": 3000,
    "sts16": 1186,
    "stsb-test": 1379,
    "sickr-test": 4927,
}
_SENTEVAL_REPO_ID = "princeton-nlp/datasets-for-simcse"
_SENTEVAL_ARCHIVE_NAME = "senteval.tar"
_SICK_TEST_FILE_NAME = "SICK_test_annotated.txt"


def read_sts_suite(data_directory: str | Path | None) -> dict[str, EvaluationTask]:
    """Read the seven tasks, and warn about any whose size differs from SentEval's.

    Args:
        data_directory: Holds one file for each key of STS_TASK_SIZES. If None, the tasks are downloaded from the Hub.

    Returns:
        The tasks by name.
    """
    tasks = {}
    for task_name, expected_size in STS_TASK_SIZES.items():
        if data_directory is None:
            rows = _download_task_rows(task_name)
        else:
            rows = read_scored_pairs(find_file_by_stem(Path(data_directory), task_name))
        if rows.info.rows != expected_size:
            logger.warning("%s has %d pairs, but the published task has %d.", task_name, rows.info.rows, expected_size)
        tasks[task_name] = EvaluationTask(rows.info, STSBEvaluator.from_rows(rows), is_benchmark=True)
    return tasks


def find_file_by_stem(directory: Path, stem: str) -> Path:
    """Return the file in `directory` that is named `stem` with any extensions.

    Raises:
        SimCSEError: If there is not exactly one such file.
    """
    paths = sorted(directory.glob(f"{stem}.*"))
    if len(paths) != 1:
        raise SimCSEError(
            f"directory {directory} must contain one file named {stem}.* (such as {stem}.jsonl), but has {len(paths)}"
        )
    return paths[0]


def _download_task_rows(task_name: str) -> ReadResult:
    if task_name == "sickr-test":
        return _download_sick_test_rows()
    dataset_id = STSB if task_name == "stsb-test" else f"mteb/{task_name}-sts"
    return read_scored_pairs(dataset_id, split="test")


def _download_sick_test_rows() -> ReadResult:
    """Read SICK's test split from SentEval. mteb/sickr-sts includes the training pairs, with no split column."""
    source_name = f"{_SENTEVAL_REPO_ID}/{_SENTEVAL_ARCHIVE_NAME}"
    archive_path = download_file(source_name, _SENTEVAL_REPO_ID, _SENTEVAL_ARCHIVE_NAME)
    with tarfile.open(archive_path) as archive, tempfile.TemporaryDirectory() as temporary_directory:
        member = next((entry for entry in archive if Path(entry.name).name == _SICK_TEST_FILE_NAME), None)
        if member is None:
            raise SimCSEError(f"archive {source_name} does not contain {_SICK_TEST_FILE_NAME}: pass --data-dir")
        archive.extract(member, temporary_directory, filter="data")
        return read_scored_pairs(Path(temporary_directory, member.name))
