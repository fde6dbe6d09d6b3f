"""The peak memory measurement that the benchmarks use."""

import importlib
import sys

import pytest
from factories import REPOSITORY_ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_subprocess_peak_memory_excludes_parent_peak(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "benchmarks")
    memory = importlib.import_module("memory")
    allocation = b"x" * 2**28
    assert (
        0
        < memory.run_in_subprocess(memory.get_peak_memory_gib)
        < len(allocation) / 2**30
        < memory.get_peak_memory_gib()
    )
