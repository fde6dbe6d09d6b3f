"""Helpers that save a checkpoint and corrupt its weights."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

EDITED_WEIGHT_NAME = "encoder.layer.1.output.dense.weight"


WEIGHT_TRANSFORMS = {
    "renamed": lambda tensors: {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()},
    "removed": lambda tensors: {name: tensor for name, tensor in tensors.items() if name != EDITED_WEIGHT_NAME},
    "reshaped": lambda tensors: tensors | {EDITED_WEIGHT_NAME: torch.zeros(3, 3)},
}


def edit_weights(directory, transform):
    path = Path(directory, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(transform(tensors), path, metadata={"format": "pt"})


def save_model(model, directory):
    model.save(str(directory), create_model_card=False)
    return directory
