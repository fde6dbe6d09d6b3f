"""Select the compute precision and the attention backends for a device."""

import contextvars
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from simcse_st.choices import Precision
from simcse_st.errors import SimCSEError
from simcse_st.kernels.cpu_info import has_native_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(device: torch.device, precision: Precision = "auto") -> Precision:
    """Resolve a `precision` setting.

    Args:
        device: The model's device.
        precision: A key of `DTYPES`, which is returned unchanged, or "auto".

    Returns:
        For "auto": "fp16" on CUDA, "bf16" on a CPU that has it natively, and otherwise "fp32".

    Raises:
        SimCSEError: If `precision` is not a valid value.
    """
    if precision not in (*DTYPES, "auto"):
        raise SimCSEError(f"precision must be auto or one of {', '.join(DTYPES)}, not {precision!r}")
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "fp16"
    return "bf16" if device.type == "cpu" and has_native_bf16() else "fp32"


def choose_fallback_precision(device: torch.device) -> Precision:
    """Choose the precision for a model that overflows fp16.

    Args:
        device: The model's device.

    Returns:
        "bf16", which has the range of fp32, where the device has it natively, and otherwise "fp32".
    """
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"
    return "bf16" if device.type == "cpu" and has_native_bf16() else "fp32"


def create_autocast(device: torch.device, dtype: torch.dtype, *, cache_enabled: bool = False) -> torch.autocast:
    """Create an autocast context manager.

    Args:
        device: The model's device.
        dtype: The compute dtype. With fp32, autocast is disabled.
        cache_enabled: Cache each weight's cast for the whole block. A CUDA graph does not allow this.

    Returns:
        The context manager, not yet entered.
    """
    is_half = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_half else None, enabled=is_half, cache_enabled=cache_enabled)


class _CudnnAttentionDisabler:
    """A reference-counted `sdpa_kernel` context.

    PyTorch's backend setting is process-wide, so the first thread to enter sets it and the last to exit restores it.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reference_count = 0
        self.exit_stack = ExitStack()
        # `sdpa_kernel` must be exited in the contextvars context in which it was entered.
        self.context = contextvars.Context()

    @contextmanager
    def __call__(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda":
            yield
            return
        with self.lock:
            if not self.reference_count:
                backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
                self.context.run(self.exit_stack.enter_context, sdpa_kernel(backends))
            self.reference_count += 1
        try:
            yield
        finally:
            with self.lock:
                self.reference_count -= 1
                if not self.reference_count:
                    self.context.run(self.exit_stack.close)


# On an H100, attention would dispatch to cuDNN, which builds a plan for each shape and has returned NaN
# (pytorch #196678).
disable_cudnn_attention = _CudnnAttentionDisabler()
