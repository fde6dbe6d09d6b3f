"""`run.json`, the one record of a run, and the scores in it. Nothing here imports torch."""

from simcse_st.runs.record import (
    FORMAT_VERSION,
    MODEL_DIRECTORY,
    RECORD_NAME,
    RUNS_DIRECTORY,
    SPLIT_VERSION,
    DataInfo,
    Run,
    Split,
    Subset,
    is_finished,
    load_run,
)
from simcse_st.runs.scores import Difference, Figure, Metric, Score
