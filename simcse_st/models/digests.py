"""Hashes of a module's weights."""

import hashlib

import torch


def hash_parameters(module: torch.nn.Module) -> list[str]:
    """Hash each parameter's fp32 values.

    Args:
        module: Any module. Poolers are excluded: one that a checkpoint lacks is random, and no embedding depends on it.

    Returns:
        One SHA-256 hex digest for each parameter.
    """
    digests = []
    for name, parameter in module.named_parameters():
        if ".pooler." not in name:
            values = parameter.detach().to("cpu", torch.float32).contiguous().numpy()
            digests.append(hashlib.sha256(values.data).hexdigest())
    return digests
