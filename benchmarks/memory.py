"""Helpers for the memory benchmarks. They require Linux."""

import gc
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def get_peak_memory_gib() -> float:
    """Return this process's peak resident memory. `ru_maxrss` is unsuitable: a child inherits its parent's value."""
    return _read_status_gib("VmHWM")


def get_resident_memory_gib() -> float:
    return _read_status_gib("VmRSS")


def _read_status_gib(field_name: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field_name}:")[2].split()[0]) / 2**20


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`, computed in a newly spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def measure_peak_memory[Result](
    function: Callable[..., Result], *arguments: Any, in_this_process: bool = False
) -> tuple[Result, float]:
    """Return `function(*arguments)` and the GiB that it added at its peak: on the GPU if there is one.

    On a CPU it runs in a new process unless `in_this_process`, since the heap keeps what earlier calls freed.
    """
    import torch  # not at the top, where it would count toward the peak of every subprocess

    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_reserved()
        return function(*arguments), (torch.cuda.max_memory_reserved() - initial_bytes) / 2**30
    if in_this_process:
        return _measure_resident_growth(function, *arguments)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["simcse_st.training.trainer", "simcse_st.encoding.bulk_encoder"])
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(_measure_resident_growth, function, *arguments).result()


def reset_peak_memory() -> float:
    """Make the peak the current resident memory, and return that in GiB."""
    Path("/proc/self/clear_refs").write_text("5")
    return get_peak_memory_gib()


def _measure_resident_growth[Result](function: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
    initial_gib = reset_peak_memory()
    return function(*arguments), get_peak_memory_gib() - initial_gib
