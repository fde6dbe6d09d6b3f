"""Time the encoding of one text against the stock library at each length, with the peak memory that it adds (Linux).

python benchmarks/lengths.py --source snli-train.jsonl.gz
"""

import tempfile
import time
from pathlib import Path

import tyro
from encoders import ModelName, load_encoder, save_encoder
from memory import get_peak_memory_gib, measure_peak_memory, reset_peak_memory
from tabulate import tabulate
from timing import HAS_CUDA
from transformers import AutoTokenizer

import simcse_st
from simcse_st.cli.console import silence_library_logs
from simcse_st.data.readers import read_sentences
from simcse_st.recipes import SNLI

LENGTHS: dict[ModelName, tuple[int, ...]] = {
    "minilm": (12, 128, 512),
    "mpnet": (12, 512),
    "xlmr": (12, 512),
    "modernbert": (12, 512, 2048, 8192),
    "gemma3": (12, 2048),
    "qwen3": (12, 512, 4096, 16_384),
}
MIN_TIMED_SECONDS = 3


def compare_encoders(model_path: Path, text: str, length: int, round_count: int | None) -> list[float]:
    """Return the least seconds of the stock call and of ours, which alternate so that load affects both alike."""
    silence_library_logs()
    model = load_encoder(model_path, length + 1)
    encoders = [model.encode, lambda texts: simcse_st.encode(model, texts)]
    durations: list[list[float]] = [[], []]
    for encode in encoders:
        encode(["The first call also checks the model."])
    while sum(durations[0]) < MIN_TIMED_SECONDS and len(durations[0]) != round_count:
        for encode, seconds in zip(encoders, durations, strict=True):
            start_time = time.perf_counter()
            encode([text])
            seconds.append(time.perf_counter() - start_time)
    return [min(seconds) for seconds in durations]


def measure_added_mib(model_path: Path, text: str, length: int, is_stock: bool) -> float:
    """Return the memory that the first long text adds to a process that has encoded short ones."""
    silence_library_logs()
    model = load_encoder(model_path, length + 1)
    encode = model.encode if is_stock else lambda texts: simcse_st.encode(model, texts)
    encode(["The first call also checks the model.", "Yes."])
    if HAS_CUDA:
        return 1024 * measure_peak_memory(encode, [text])[1]
    initial_gib = reset_peak_memory()
    encode([text])
    return 1024 * (get_peak_memory_gib() - initial_gib)


def main(
    source: str = SNLI,
    tokenizer: str = "google-bert/bert-base-uncased",
    models: tuple[ModelName, ...] = tuple(LENGTHS),
    reduced: bool = not HAS_CUDA,
    rounds: int | None = None,
) -> None:
    """Both libraries use their default precision. With `reduced`, the models have fewer layers."""
    silence_library_logs()
    words = " ".join(read_sentences(source).table["text"][:5000]).split()
    text_tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    print(
        tabulate(
            [], ["model", "tokens", "stock ms", "simcse_st ms", "speed-up", "stock MiB", "simcse_st MiB"], "github"
        )
    )
    for name in models:
        with tempfile.TemporaryDirectory() as directory:
            model_path = save_encoder(name, tokenizer, Path(directory), is_reduced=reduced)
            for length in LENGTHS[name]:
                token_ids = text_tokenizer(" ".join(words[:length]), truncation=True, max_length=length)["input_ids"]
                arguments = (model_path, text_tokenizer.decode(token_ids, skip_special_tokens=True), length)
                (stock_seconds, seconds), _ = measure_peak_memory(compare_encoders, *arguments, rounds)
                mib = [measure_peak_memory(measure_added_mib, *arguments, is_stock)[0] for is_stock in (True, False)]
                timings = f"{1000 * stock_seconds:.1f} | {1000 * seconds:.1f} | {stock_seconds / seconds:.2f}"
                print(f"| {name} | {length} | {timings} | {mib[0]:.0f} | {mib[1]:.0f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
