"""Selection of a run's device and of its distributed process state."""

import logging
import os
import shutil
import subprocess

import torch
from accelerate import PartialState
from transformers import TrainingArguments

log = logging.getLogger(__name__)

_NVIDIA_SMI_TIMEOUT_SECONDS = 10


def create_process_state(device: str) -> PartialState:
    """Create the process state for one run, independent of any earlier run in this process.

    Args:
        device: "cpu", or "auto" to use an accelerator if one is available.

    Returns:
        The device, the rank and the world size of this process.
    """
    use_cpu = device == "cpu" or not torch.accelerator.is_available()
    thread_count = torch.get_num_threads()
    # PartialState(cpu=...) caches the first value in a process, whereas TrainingArguments resets that state.
    state = TrainingArguments(use_cpu=use_cpu, report_to=[]).distributed_state
    if state.num_processes == 1:
        torch.set_num_threads(thread_count)
    if use_cpu and device != "cpu" and state.is_main_process:
        diagnosis = _diagnose_unused_gpu()
        if diagnosis:
            log.warning("Training on the CPU, although this machine has an NVIDIA GPU: %s.", diagnosis)
    return state


def _diagnose_unused_gpu() -> str | None:
    """Return the cause and the fix, or None if there is no NVIDIA GPU or CUDA_VISIBLE_DEVICES hides it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not _has_nvidia_gpu():
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a CPU build. Install a CUDA build from https://pytorch.org/get-started"
    return (
        f"torch is built for CUDA {torch.version.cuda} and cannot initialize it. Update the NVIDIA driver until "
        "nvidia-smi reports that version, or install a torch build for the version that it reports"
    )


def _has_nvidia_gpu() -> bool:
    executable = shutil.which("nvidia-smi")
    if executable is None:
        return False
    try:
        process = subprocess.run([executable, "--list-gpus"], capture_output=True, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"GPU 0" in process.stdout
