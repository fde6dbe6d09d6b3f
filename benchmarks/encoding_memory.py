"""Measure the extra peak memory of encoding long texts over short ones. Each case runs in its own process (Linux).

python benchmarks/encoding_memory.py --source snli-train.jsonl.gz
"""

import tyro
from memory import get_peak_memory_gib, reset_peak_memory, run_in_subprocess
from tabulate import tabulate

import simcse_st
from simcse_st.choices import Precision
from simcse_st.cli.console import silence_library_logs
from simcse_st.data.readers import read_sentences
from simcse_st.models.loading import load_model
from simcse_st.recipes import SNLI

LONG_TEXT_LENGTH = 30_000  # characters


def measure_peak_mib(
    model_name: str, precision: Precision, sentences: list[str], short_text_count: int, long_text_count: int
) -> float:
    silence_library_logs()
    model = load_model(model_name, device="cpu")
    joined_text = " ".join(sentences)
    reset_peak_memory()  # to exclude the peak of model loading
    texts = sentences[:short_text_count] + [
        joined_text[50 * index : 50 * index + LONG_TEXT_LENGTH] for index in range(long_text_count)
    ]
    simcse_st.encode(model, texts, precision=precision)
    return 1024 * get_peak_memory_gib()


def main(
    source: str = SNLI, model: str = "sentence-transformers/all-MiniLM-L6-v2", precision: Precision = "auto"
) -> None:
    sentences = read_sentences(source).table.shuffle(0)["text"][:8000]

    def measure_case(short_text_count: int, long_text_count: int) -> float:
        return run_in_subprocess(measure_peak_mib, model, precision, sentences, short_text_count, long_text_count)

    cases = {
        f"1,000 texts of {LONG_TEXT_LENGTH:,} characters": (measure_case(0, 1000), measure_case(1000, 0)),
        "one such text among 8,000 short ones": (measure_case(8000, 1), measure_case(8000, 0)),
    }
    rows = [(case, long_peak, short_peak, long_peak - short_peak) for case, (long_peak, short_peak) in cases.items()]
    print(tabulate(rows, [model, "peak MiB", "for as many short texts", "difference"], "pipe", floatfmt=".0f"))


if __name__ == "__main__":
    tyro.cli(main)
