"""Compare SetFit with `adapt --labels`, on the same base model and labels. SetFit gets its own virtual environment.

OMP_NUM_THREADS=1 python benchmarks/setfit_baseline.py DIRECTORY

benchmarks/intents.py describes DIRECTORY. Times are CPU seconds, from loading the model to the end of training.
"""

import json
import subprocess
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

import intents
import pandas as pd
import tyro
from sentence_transformers import SentenceTransformer

import simcse_st
from simcse_st.cli.console import silence_library_logs

PACKAGES = ["setfit==1.2.0"]
# The paper's settings: 20 pairs of each kind for each text, one epoch, and logistic regression on the embeddings.
SETFIT_PROGRAM = """
import json, sys, time
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments
base_model, examples, queries, seed, max_steps = json.load(sys.stdin)
start = time.process_time()
model = SetFitModel.from_pretrained(base_model)
args = TrainingArguments(num_iterations=20, max_steps=max_steps, seed=seed, save_strategy="no", report_to="none")
Trainer(model, args, Dataset.from_dict(examples)).train()
seconds = time.process_time() - start
print(json.dumps([seconds, list(map(str, model.predict(queries)))]))
"""


def create_setfit_environment(directory: Path) -> Path:
    """Create a virtual environment with `PACKAGES`, and return its interpreter.

    The current environment's packages come last on its import path, so that torch is not installed again.
    """
    venv.create(directory, with_pip=True)
    site_packages = next(directory.glob("lib/*/site-packages"))
    (site_packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
    python = directory / "bin/python"
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", "--no-warn-conflicts", *PACKAGES], check=True)
    return python


def measure_setfit(
    python: Path, examples: pd.DataFrame, queries: pd.DataFrame, seed: int, max_steps: int, working_directory: Path
) -> tuple[float, float]:
    """Return SetFit's accuracy on `queries`, in percent, and its training time in CPU seconds."""
    request = json.dumps([intents.BASE_MODEL, examples.to_dict("list"), list(queries.text), seed, max_steps])
    output = subprocess.check_output([python, "-c", SETFIT_PROGRAM], input=request, text=True, cwd=working_directory)
    seconds, predictions = json.loads(output.splitlines()[-1])
    return 100 * (queries.label == predictions).mean(), seconds


def measure_adapt(
    corpus: pd.DataFrame, examples: pd.DataFrame, queries: pd.DataFrame, seed: int, working_directory: Path
) -> tuple[float, float]:
    """Return `adapt`'s nearest-centroid accuracy on `queries`, in percent, and its training time in CPU seconds."""
    corpus_path = working_directory / "corpus.csv"
    labels_path = working_directory / "labels.csv"
    corpus[["text"]].to_csv(corpus_path, index=False)
    examples.to_csv(labels_path, index=False)
    start_time = time.process_time()
    result = simcse_st.train(
        "adapt", train=corpus_path, labels=labels_path, seed=seed, out=working_directory / "run", overwrite=True
    )
    seconds = time.process_time() - start_time
    model = SentenceTransformer(result.model_path)
    example_embeddings = model.encode(list(examples.text))
    query_embeddings = model.encode(list(queries.text))
    accuracy = intents.compute_centroid_accuracy(
        example_embeddings, examples.label.to_numpy(), query_embeddings, queries.label.to_numpy()
    )
    return accuracy, seconds


def main(data_directory: Path, /, seeds: tuple[int, ...] = (1, 2, 3), max_steps: int = -1) -> None:
    """Print the mean accuracy and time of both methods. --max-steps shortens SetFit's epoch of about 900 steps."""
    silence_library_logs()
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(temporary_directory)
        python = create_setfit_environment(working_directory / "setfit")
        for dataset_name in intents.DATASET_NAMES:
            corpus, queries = intents.read_dataset(data_directory, dataset_name)
            for seed in seeds:
                examples = intents.sample_few_shot(corpus, seed)
                setfit_result = measure_setfit(python, examples, queries, seed, max_steps, working_directory)
                rows.append((dataset_name, "SetFit", *setfit_result))
                adapt_result = measure_adapt(corpus, examples, queries, seed, working_directory)
                rows.append((dataset_name, "adapt --labels", *adapt_result))
    table = pd.DataFrame(rows, columns=["dataset", "method", "accuracy", "CPU seconds"])
    print(table.groupby(["dataset", "method"]).mean().round(1))


if __name__ == "__main__":
    tyro.cli(main)
