"""The CPU's model name and instruction sets."""

import platform
from typing import Any

import torch


def _get_cpu_capabilities() -> Any:
    return getattr(torch.cpu, "get_capabilities", dict)()  # Older versions of torch lack this function.


def get_cpu_name() -> str:
    """Return the CPU's model name, or its architecture if torch does not report a name."""
    return _get_cpu_capabilities().get("cpu_name") or platform.machine()


def has_native_bf16() -> bool:
    """Return whether the CPU has AVX-512 bf16 instructions. Emulated bf16 is slower than fp32."""
    if capabilities := _get_cpu_capabilities():
        return bool(capabilities.get("avx512_bf16"))
    return torch.cpu._is_avx512_bf16_supported()
