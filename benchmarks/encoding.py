"""Time encoding (from text to array) and the STS suite against the stock library, in one process.

python benchmarks/encoding.py --source snli-train.jsonl.gz --suite-dir sts
python benchmarks/encoding.py --source snli-train.jsonl.gz --model sentence-transformers/all-MiniLM-L6-v2 --onnx
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from tabulate import tabulate
from tokenizers import Tokenizer

import simcse_st
from simcse_st.cli.console import silence_library_logs
from simcse_st.data.readers import read_sentences
from simcse_st.evaluation.suite import read_sts_suite
from simcse_st.kernels.precision import DTYPES, choose_precision
from simcse_st.models.loading import load_model
from simcse_st.pipeline.provenance import describe_hardware
from simcse_st.recipes import SNLI

HAS_CUDA = torch.cuda.is_available()
SINGLE_TEXT_COUNT = 30

EncodeFunction = Callable[[list[str]], np.ndarray]


def time_call(get_time: Callable[[], float], function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = get_time()
    result = function(*arguments)
    return get_time() - start, result


def build_onnx_encoders(model_name: str) -> dict[str, EncodeFunction]:
    """Return ONNX Runtime encoders for the model's export. They sort texts by token count to minimize padding."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as temporary_directory:
        onnx_directory = simcse_st.export(model_name, Path(temporary_directory, "model"), onnx=True) / "onnx"
        tokenizer = Tokenizer.from_file(str(onnx_directory / "tokenizer.json"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(
            onnx_directory / "model.onnx", options, providers=["CPUExecutionProvider"]
        )
    tokenizer.no_padding()

    def encode_texts(batch_size: int, texts: list[str]) -> np.ndarray:
        token_ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        length_order = np.argsort([len(sequence) for sequence in token_ids])
        batch_embeddings = []
        for start in range(0, len(token_ids), batch_size):
            sequences = [token_ids[index] for index in length_order[start : start + batch_size]]
            lengths = np.array([len(sequence) for sequence in sequences])
            attention_mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
            input_ids = np.zeros_like(attention_mask)
            input_ids[attention_mask == 1] = np.concatenate(sequences)
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
            batch_embeddings += session.run(["sentence_embedding"], inputs)
        return np.concatenate(batch_embeddings)[np.argsort(length_order)]

    return {f"ONNX Runtime, fp32, batch {batch_size}": partial(encode_texts, batch_size) for batch_size in (32, 128)}


def time_encoding(model_name: str, texts: list[str], onnx: bool, rounds: int, get_time: Callable[[], float]) -> None:
    model = load_model(model_name)
    half_precision = choose_precision(model.device)
    half_model = load_model(model_name).to(DTYPES[half_precision])
    batch_size = 512 if HAS_CUDA else 32
    encoders: dict[str, EncodeFunction] = {
        "stock, defaults": model.encode,
        f"stock, {half_precision}, batch {batch_size}": lambda texts: half_model.encode(texts, batch_size=batch_size),
        "simcse_st, fp32": lambda texts: simcse_st.encode(model, texts, precision="fp32"),
        f"simcse_st, {half_precision}": lambda texts: simcse_st.encode(model, texts),
    }
    if onnx:
        encoders |= build_onnx_encoders(model_name)
    seconds: dict[str, list[float]] = {label: [] for label in encoders}
    embeddings = {}
    for _ in range(rounds):  # interleaved, so that background load affects every encoder alike
        for label, encode in encoders.items():
            encode(texts[:64])
            elapsed_seconds, output = time_call(get_time, encode, texts)
            seconds[label].append(elapsed_seconds)
            embeddings[label] = torch.from_numpy(output).double()
    rows = []
    for label, encode in encoders.items():
        single_text_seconds = np.median([time_call(get_time, encode, [text])[0] for text in texts[:SINGLE_TEXT_COUNT]])
        min_cosine = float(torch.cosine_similarity(embeddings[label], embeddings["stock, defaults"]).min())
        rows.append([label, len(texts) / min(seconds[label]), 1000 * single_text_seconds, min_cosine])
    print(f"{describe_hardware(model.device)}; {model_name}; {len(texts)} sentences; the best of {rounds}\n")
    headers = ["", "sentences per second", "ms for a single text", "min cosine to fp32"]
    print(tabulate(rows, headers, "pipe", floatfmt=("", ".0f", ".1f", ".6f")))


def time_suite(model_name: str, suite_directory: str, get_time: Callable[[], float]) -> None:
    model = load_model(model_name)
    suite = read_sts_suite(suite_directory)
    pair_sets = [task.evaluator.pairs for task in suite.values()]
    evaluators = [
        EmbeddingSimilarityEvaluator(pairs.sentences1, pairs.sentences2, pairs.gold_scores) for pairs in pair_sets
    ]
    simcse_seconds, _ = time_call(get_time, lambda: simcse_st.evaluate(model, data_dir=suite_directory))
    stock_seconds, _ = time_call(get_time, lambda: [evaluator(model) for evaluator in evaluators])
    print(f"\nThe suite with {model_name}: simcse_st {simcse_seconds:.1f} s, the stock evaluator {stock_seconds:.1f} s")


def main(
    source: str = SNLI,
    model: str = "google-bert/bert-base-uncased",
    sentences: int = 30_000 if HAS_CUDA else 1500,
    rounds: int = 2,
    onnx: bool = False,
    suite_dir: str | None = None,
    suite_model: str = "sentence-transformers/all-MiniLM-L6-v2",
    cpu_time: bool = False,
) -> None:
    """Time encoding.

    Args:
        source: The file or Hub dataset that supplies the sentences.
        model: The model whose encoding is timed.
        sentences: The number of sentences to encode.
        rounds: The number of repetitions. The fastest is reported.
        onnx: Add ONNX Runtime on the CPU.
        suite_dir: A directory with the STS suite. If given, evaluation on the suite is timed too.
        suite_model: The model that is evaluated on the suite.
        cpu_time: Measure process CPU time instead of wall time, for one thread on a busy machine.
    """
    silence_library_logs()
    get_time = time.process_time if cpu_time else time.perf_counter
    texts = read_sentences(source).table.shuffle(0)["text"][:sentences]
    time_encoding(model, texts, onnx, rounds, get_time)
    if suite_dir:
        time_suite(suite_model, suite_dir, get_time)


if __name__ == "__main__":
    tyro.cli(main)
