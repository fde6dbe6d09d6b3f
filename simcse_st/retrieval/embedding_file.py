"""The output of `encode`: a .npy file of embeddings, and a file of their ids."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from simcse_st.errors import SimCSEError
from simcse_st.storage import ManagedOutput

_ID_CHUNK_SIZE = 100_000


class EmbeddingFile:
    """NAME.npy and NAME.ids.jsonl. The constructor rejects unwritable paths, so that no encoding is wasted.

    Args:
        path: The .npy file.
        inputs: The command's inputs, which must not be overwritten.
    """

    def __init__(self, path: Path, inputs: Sequence[object]) -> None:
        if path.suffix != ".npy":
            raise SimCSEError(f"--out {path} must end in .npy")
        self._path = path
        self._ids_path = path.with_suffix(".ids.jsonl")
        self._output = ManagedOutput.from_files(path, self._ids_path, inputs=inputs)
        self._output.require_writable_output()

    def write_embeddings(self, ids: Sequence[str], chunks: Iterable[np.ndarray]) -> np.ndarray:
        """Write both files, without holding all embeddings in memory.

        Args:
            ids: The id of each row.
            chunks: The embeddings, in chunks of shape [chunk_size, dimension].

        Returns:
            The memory-mapped float32 embeddings, of shape [len(ids), dimension].
        """
        with self._output.stage_files() as staging_directory:
            with (staging_directory / self._path.name).open("wb") as array_file:
                for chunk in chunks:
                    if array_file.tell() == 0:
                        header = {"descr": "<f4", "fortran_order": False, "shape": (len(ids), chunk.shape[1])}
                        np.lib.format.write_array_header_1_0(array_file, header)
                    array_file.write(chunk.astype("<f4", copy=False).tobytes())
            with (staging_directory / self._ids_path.name).open("w", encoding="utf-8") as ids_file:
                for start in range(0, len(ids), _ID_CHUNK_SIZE):
                    ids_file.writelines(json.dumps(row_id) + "\n" for row_id in ids[start : start + _ID_CHUNK_SIZE])
        return np.load(self._path, mmap_mode="r")
