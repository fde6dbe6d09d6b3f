"""Print the resident memory during a long `unsup` run on a CPU (Linux).

python benchmarks/heap.py --train snli-train.jsonl.gz
"""

import tempfile
from pathlib import Path

import tyro
from encoders import save_encoder
from memory import get_resident_memory_gib
from timing import StopTraining, train_with_step_hook

from simcse_st.cli.console import silence_library_logs
from simcse_st.kernels import pytorch_ops
from simcse_st.recipes import SNLI


def main(
    train: str = SNLI,
    base_model: str = "google-bert/bert-base-uncased",
    precision: str = "bf16",
    batch_size: int = 64,
    steps: int = 500,
    reduced: bool = False,
    force_onednn: bool = False,
) -> None:
    """Measure.

    Args:
        train: The file or Hub dataset that supplies the sentences.
        base_model: The encoder to train.
        precision: The compute precision.
        batch_size: The number of sentences in a step.
        steps: The number of steps.
        reduced: Train two layers of bert-base's size. oneDNN's cache does not depend on the layer count.
        force_onednn: Use oneDNN in fp32, to exercise its cache on a CPU on which bf16 does not.
    """
    silence_library_logs()
    if force_onednn:
        pytorch_ops._is_mkl_slow = lambda: True

    def print_memory(step_index: int) -> None:
        if step_index and step_index % max(1, steps // 10) == 0:
            print(f"step {step_index}: {get_resident_memory_gib():.2f} GiB", flush=True)
        if step_index == steps:
            raise StopTraining

    with tempfile.TemporaryDirectory() as directory:
        if reduced:
            base_model = str(save_encoder("bert", base_model, Path(directory), is_reduced=True))
        settings = {"train": train, "base_model": base_model, "precision": precision, "batch_size": batch_size}
        train_with_step_hook("unsup", print_memory, **settings, device="cpu", max_steps=steps + 1, save_seconds=1e9)


if __name__ == "__main__":
    tyro.cli(main)
