"""Time one query, from text to embedding, in ONNX Runtime and in stock sentence-transformers, on one CPU thread.

python benchmarks/onnx_query.py [MODEL]
"""

import statistics
import sys
import tempfile
import time

import numpy as np
import onnxruntime
import torch
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from simcse_st import export
from simcse_st.recipes import SAMPLE_DIRECTORY

QUERY_COUNT = 300


def main(model_name: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    torch.set_num_threads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as export_directory:
        export(model_name, export_directory, onnx=True)
        stock_model = SentenceTransformer(export_directory, device="cpu")
        session = onnxruntime.InferenceSession(f"{export_directory}/onnx/model.onnx", options)
        tokenizer = Tokenizer.from_file(f"{export_directory}/onnx/tokenizer.json")
    prompt = stock_model.prompts.get(stock_model.default_prompt_name) or ""

    def encode_with_onnx(text: str) -> np.ndarray:
        tokens = tokenizer.encode(prompt + text)
        inputs = {"input_ids": [tokens.ids], "attention_mask": [tokens.attention_mask]}
        return session.run(["sentence_embedding"], inputs)[0][0]

    texts = (SAMPLE_DIRECTORY / "sentences.txt").read_text(encoding="utf-8").splitlines()[:QUERY_COUNT]
    encoders = {"stock": stock_model.encode, "ONNX Runtime": encode_with_onnx}
    seconds: dict[str, list[float]] = {runtime: [] for runtime in encoders}
    embeddings: dict[str, list[np.ndarray]] = {runtime: [] for runtime in encoders}
    for start in range(0, QUERY_COUNT, 30):  # interleaved, so that background load affects both runtimes alike
        for runtime, encode in encoders.items():
            for text in texts[start : start + 30]:
                start_time = time.process_time()
                embeddings[runtime].append(encode(text))
                seconds[runtime].append(time.process_time() - start_time)
    medians = {runtime: statistics.median(durations) for runtime, durations in seconds.items()}
    median_token_count = statistics.median(len(tokenizer.encode(prompt + text)) for text in texts)
    print(f"{model_name}: {QUERY_COUNT} queries, of {median_token_count:.0f} tokens at the median")
    for runtime, median in medians.items():
        print(f"{runtime}: {1000 * median:.2f} ms, {medians['stock'] / median:.2f} times stock's speed")
    print(f"The embeddings differ by at most {np.abs(np.subtract(*embeddings.values())).max():.1e}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
