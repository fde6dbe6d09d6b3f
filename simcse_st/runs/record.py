"""`run.json`, the one record of a run that cards, reports and sweeps read."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, model_validator

from simcse_st.errors import SimCSEError
from simcse_st.runs import version_1
from simcse_st.runs.scores import Difference, Score
from simcse_st.storage import read_record, recover_output, write_json

FORMAT_VERSION = 2
# How rows are held out. Version 1 kept only equal texts on one side of a split, and judged all pairs by STS-B.
SPLIT_VERSION = 2
RECORD_NAME = "run.json"
RUNS_DIRECTORY = "runs"  # where a run goes by default
MODEL_DIRECTORY = "model"


class DataInfo(BaseModel):
    """The source of some rows, and the counts of skipped ones. It holds no row text and no local path."""

    name: str  # a Hub source as it was given, or a file's name without its directory
    origin: Literal["hub", "file", "bundled"]
    hub_id: str | None = None  # owner/name
    split: str | None = None
    kind: Literal["sentences", "nli", "pairs", "scored", "labelled", "documents", "captions"]
    records: int  # read from the source
    sampled: int | None = None  # records in the seeded sample, if one was drawn
    rows: int  # kept
    skipped: dict[str, int] = {}  # reason -> count, such as {"blank": 2, "repeated": 7}
    sha256: str  # of the kept rows


class Subset(BaseModel):
    """The scores of the exported model and of the base model on some rows of a data set."""

    description: str  # a relative clause that follows the metric's unit, such as "whose documents are new"
    trained: Score
    start: Score
    difference: Difference


class Split(BaseModel):
    """The scores of the exported model and of the base model on one data set."""

    data: DataInfo
    trained: Score
    start: Score | None  # None for a later evaluation that could not find the base model
    difference: Difference | None = None
    reported: bool = True  # False for the run's own labels that selected the checkpoint: their score is biased
    sentences: int | None = None  # distinct
    sentences_in_training: int | None = None
    subsets: list[Subset] = []

    @property
    def untrained(self) -> Score | None:
        """An alias of `start`, which the card templates stored in runs of format version 1 read."""
        return self.start


class Run(BaseModel):
    """The contents of `run.json`. A method may add further fields, which become attributes too.

    >>> run = load_run("runs/robust")
    >>> print(run.recipe, run.test.trained.metric.name)
    robust spearman
    """

    model_config = ConfigDict(extra="allow")

    LIBRARIES: ClassVar = (
        "simcse-st",
        "sentence-transformers",
        "transformers",
        "torch",
        "datasets",
        "accelerate",
    )

    format_version: int = FORMAT_VERSION
    split_version: int = 1
    recipe: str
    settings: dict[str, Any]  # the recipe's fields, with local paths cut to their last part
    command: list[str]  # repeats the run
    train_data: DataInfo
    train_rows: int
    rows_used: int  # fewer than train_rows if the run is shorter than an epoch
    steps: int
    skipped_steps: int = 0  # whose gradients were not finite
    best_step: int  # 0 if nothing beat the base model, which is then the export
    dev_spearman: float | None
    test_spearman: float | None
    dev: Split | None
    test: Split | None
    trial: Split | None = None  # of the trial head, if the exported model was trained on all labels
    evaluations: list[Split] = []  # added by `evaluate --record`
    dev_curve: list[tuple[int, float | None]]  # (step, primary metric in the training precision)
    loss_curve: list[tuple[int, float]]
    train_seconds: float
    base_model_id: str | None  # None for a local directory
    sources: dict[str, str] = {}  # the hashes of its models and further data, by the field that names each
    teachers: list[str] = []
    towers: list[str] = []  # what each of two towers reads
    dimension: int
    max_seq_length: int | None
    similarity: str = "cosine"
    prompts: dict[str, str] = {}
    needs_remote_code: bool = False
    hardware: str
    processes: int
    precision: str
    code_path: str
    code_path_notes: list[str]  # why faster paths were not taken
    versions: dict[str, str]
    card_template: str | None = None  # the text of a custom template
    probe_vectors: list[list[float]]  # the trainer's fp32 embeddings of the probe inputs

    @model_validator(mode="before")
    @classmethod
    def _migrate_version_1(cls, record: Any) -> Any:
        if not isinstance(record, dict) or record.get("format_version") != 1:
            return record
        try:
            return version_1.migrate_record(record)
        except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise ValueError(f"it is not a complete record of format version 1 ({error!r})") from None

    @property
    def kept_start(self) -> bool:
        """Whether no checkpoint beat the base model, which is then the export."""
        return self.best_step == 0

    @property
    def reported(self) -> list[tuple[str, Split]]:
        """The scores to display, each with its role: "dev", "test" or "later"."""
        splits = [("dev", self.dev), ("test", self.test), *(("later", split) for split in self.evaluations)]
        return [(role, split) for role, split in splits if split and split.reported]

    @property
    def verdict_splits(self) -> list[Split]:
        """The scores that compare the model with its base, on data that did not select its checkpoint."""
        dev_digest = self.dev and self.dev.data.sha256
        splits = [*(split for _, split in self.reported), self.trial]
        return [split for split in splits if split and split.difference and split.data.sha256 != dev_digest]

    @property
    def is_worse(self) -> bool:
        """Whether some verdict is "worse", and none is "better"."""
        outcomes = {split.difference.verdict for split in self.verdict_splits if split.difference}
        return "worse" in outcomes and "better" not in outcomes

    @property
    def verdicts(self) -> list[str]:
        """A sentence for each of `verdict_splits`, and for each of its subsets."""
        if self.kept_start:
            return ["No checkpoint beat the base model on dev, so this is the base model, unchanged."]
        sentences = []
        for split in self.verdict_splits:
            assert split.difference is not None
            score = split.trained
            description = f"{score.metric.title} on {score.count:,} {score.metric.unit} of {split.data.name}"
            sentence = split.difference.format_verdict(description)
            if split is self.trial:
                sentence += (
                    " Labels were few, so this model was trained on all of them. That score is of a trial head that "
                )
                sentence += "never saw those texts." if self.split_version > 1 else "saw those texts without labels."
            sentences.append(sentence)
            for subset in split.subsets:
                rows = f"the {subset.trained.count:,} {score.metric.unit} {subset.description}"
                sentences.append(subset.difference.format_verdict(f"{score.metric.title} on {rows}"))
        return sentences

    def save(self, run_directory: Path) -> None:
        """Write `run.json` atomically into `run_directory`."""
        write_json(run_directory / RECORD_NAME, self.model_dump())


def is_finished(run_directory: Path) -> bool:
    """Return whether `run_directory` holds a finished run, after completing any interrupted swap of its files."""
    recover_output(run_directory)
    return (run_directory / RECORD_NAME).is_file()


def load_run(folder: str | Path) -> Run:
    """Read a finished run's record, migrating it in memory if its format is older.

    Args:
        folder: The run directory.

    Raises:
        SimCSEError: If the run is unfinished, or its record is corrupt or from a newer release.
    """
    run_directory = Path(folder)
    if not is_finished(run_directory):
        hint = f"; did you mean {run_directory.parent}?" if is_finished(run_directory.parent) else ""
        raise SimCSEError(f"{folder} is not a finished run: it has no {RECORD_NAME}{hint}")
    return read_record(run_directory / RECORD_NAME, Run, FORMAT_VERSION)
