"""Time and peak memory of large inputs, each in a separate process. Memory measurement requires Linux.

python benchmarks/scale.py --source snli-train.jsonl.gz
"""

import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import tyro
from memory import get_peak_memory_gib, run_in_subprocess

import simcse_st
from simcse_st.cli.console import silence_library_logs
from simcse_st.data.readers import read_sentences
from simcse_st.models.loading import load_model
from simcse_st.recipes import SNLI


class FirstStepReached(BaseException):
    """Ends training at its first step."""


def stop_training(*args: Any, **kwargs: Any) -> None:
    raise FirstStepReached


def measure_job(job: str, model: str, path: Path) -> str:
    silence_library_logs()
    train = simcse_st.train
    evaluate = simcse_st.evaluate
    load_model(model).encode("Warm.")
    baseline_gib = get_peak_memory_gib()
    start_time = time.perf_counter()
    simcse_st.SimCSETrainer.training_step = stop_training
    try:
        if job == "geometry":
            evaluate(model, geometry=path)
        else:
            train("robust", train=path, dev="none", epochs=1, base_model=model, out=path.with_name("run"))
    except FirstStepReached:
        pass
    seconds = time.perf_counter() - start_time
    return f"{seconds:.0f} s, {get_peak_memory_gib() - baseline_gib:.2f} GiB beyond the libraries and the model"


def main(
    source: str = SNLI,
    model: str = "sentence-transformers/all-MiniLM-L6-v2",
    first_step: tuple[int, ...] = (1_000_000, 10_000_000),
    geometry: tuple[int, ...] = (100_000,),
) -> None:
    sentences = read_sentences(source, records=100_000).table["text"][:]
    jobs = [("first step", sentence_count) for sentence_count in first_step]
    jobs += [("geometry", sentence_count) for sentence_count in geometry]
    for job, sentence_count in jobs:
        with tempfile.TemporaryDirectory() as temporary_directory:
            path = Path(temporary_directory, "sentences.txt")
            with path.open("w", encoding="utf-8") as file:
                # Each repetition gets its number as a suffix, so that all lines are distinct.
                lines = enumerate(islice(cycle(sentences), sentence_count))
                file.writelines(f"{text} {row // len(sentences)}\n" for row, text in lines)
            print(
                f"{job}, {sentence_count:,} sentences: {run_in_subprocess(measure_job, job, model, path)}", flush=True
            )


if __name__ == "__main__":
    tyro.cli(main)
