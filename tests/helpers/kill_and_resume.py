"""Kill runs at random times and resume them: `python tests/helpers/kill_and_resume.py KILL_COUNT`."""

import gc
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # Thread pools do not survive a fork.

import factories

# `train` imports these lazily. Importing them before the fork makes the signals arrive during the run itself.
import simcse_st.methods.simcse
import simcse_st.pipeline.runner

SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT]


def start_training_process(run_directory, encoder_path):
    settings = {
        "train": factories.SAMPLE_DIRECTORY / "sentences.txt",
        "dev": factories.DEV_PATH,
        "records": 100,
        "base_model": encoder_path,
        "batch_size": 16,
        "max_steps": 14,
        "eval_steps": 5,
        "learning_rate": 1e-3,
        "device": "cpu",
        "save_seconds": 0,
        "resume": True,
        "out": run_directory,
    }
    process = multiprocessing.get_context("fork").Process(target=simcse_st.train, args=["robust"], kwargs=settings)
    process.start()
    return process


def main(kill_count, working_directory):
    rng = random.Random(0)
    encoder_path = factories.save_encoder("bert", working_directory / "encoder")
    gc.freeze()  # Each Trainer runs a garbage collection, which would traverse every imported module.
    reference_directory = working_directory / "uninterrupted"
    start_time = time.monotonic()
    start_training_process(reference_directory, encoder_path).join()
    run_seconds = time.monotonic() - start_time
    expected_weights = factories.load_run_weights(reference_directory)
    expected_curve = simcse_st.load_run(reference_directory).dev_curve

    run_directories = (working_directory / f"attempt-{index}" for index in itertools.count())
    for signal_number in itertools.islice(itertools.cycle(SIGNALS), kill_count):
        for run_directory in run_directories:  # Retry if the run finishes before its timeout.
            process = start_training_process(run_directory, encoder_path)
            process.join(timeout=rng.uniform(0, run_seconds))
            if process.is_alive():
                break
        os.kill(process.pid, signal_number)
        process.join()
        print(signal_number.name, "left", sorted(path.name for path in run_directory.glob("checkpoints/*")))
        start_training_process(run_directory, encoder_path).join()
        assert factories.load_run_weights(run_directory).equal(expected_weights)
        assert simcse_st.load_run(run_directory).dev_curve == expected_curve
    print(f"{kill_count} kills, all resumed to the uninterrupted run's weights")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(int(sys.argv[1]), Path(temporary_directory))
