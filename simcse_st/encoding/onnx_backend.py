"""The ONNX Runtime implementation of `Encoder`. It imports no torch, so a command that uses it starts quickly."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from simcse_st.choices import Similarity
from simcse_st.similarity import normalize_embeddings

log = logging.getLogger(__name__)

_CHUNK_SIZE = 1024  # texts that are sorted by length together
_BATCH_SIZE = 8  # small batches need little padding, and larger ones are no faster on a CPU


class OnnxModel:
    """The `EmbeddingModel` of a model that `write_onnx` converted. It runs on the CPU.

    Args:
        directory: Contains model.onnx and tokenizer.json.
        prompts: The prefix of the texts of each role: "query", "document" and "default".
        similarity_fn_name: The model's similarity function.
    """

    def __init__(self, directory: Path, prompts: Mapping[str, str], similarity_fn_name: Similarity) -> None:
        self.similarity_fn_name = similarity_fn_name
        self._prompts = prompts
        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # errors are raised as well as logged
        # Repacking the weights costs more than it saves on a few texts.
        options.add_session_config_entry("session.disable_prepacking", "1")
        self._session = onnxruntime.InferenceSession(directory / "model.onnx", options, ["CPUExecutionProvider"])

    def create_encoder(self, *, role: str, are_images: bool = False) -> "OnnxEncoder":
        """Create the encoder of texts in `role`. Models that read images are not converted."""
        assert not are_images
        return OnnxEncoder(self._session, self._tokenizer, self._prompts[role])


class OnnxEncoder:
    """Encodes texts with one prompt. Threads may share it.

    Args:
        session: The converted model.
        tokenizer: Its tokenizer, with padding and truncation preset.
        prompt: The prefix of every text.
    """

    def __init__(self, session: onnxruntime.InferenceSession, tokenizer: Tokenizer, prompt: str) -> None:
        self._session = session
        self._tokenizer = tokenizer
        self._prompt = prompt

    def __call__(self, inputs: Sequence[str], *, normalize: bool = False) -> np.ndarray:
        """Return the float32 embeddings [input_count, dimension] of one or more texts."""
        return np.concatenate(list(self.stream(inputs, normalize=normalize)))

    def stream(self, inputs: Sequence[str], *, normalize: bool = False) -> Iterator[np.ndarray]:
        """Yield the embeddings in chunks, in input order."""
        truncated_count = 0
        for start in range(0, len(inputs), _CHUNK_SIZE):
            texts = [self._prompt + text for text in inputs[start : start + _CHUNK_SIZE]]
            order = np.argsort(list(map(len, texts)))
            batch_embeddings = []
            for indices in np.split(order, range(_BATCH_SIZE, len(order), _BATCH_SIZE)):
                encodings = self._tokenizer.encode_batch([texts[index] for index in indices])
                truncated_count += sum(bool(encoding.overflowing) for encoding in encodings)
                features = {
                    "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
                    "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
                }
                batch_embeddings += self._session.run(["sentence_embedding"], features)
            embeddings = np.concatenate(batch_embeddings)[np.argsort(order)]
            yield normalize_embeddings(embeddings) if normalize else embeddings
        if truncated_count:
            log.info("%d of %d texts were truncated to the model's maximum length.", truncated_count, len(inputs))
