"""The startup check that compares the fused step's loss and gradients with the stock step's, on rows of the dataset."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
from torch import Tensor, nn

from simcse_st.errors import format_exception
from simcse_st.packing.batch_layout import Batch, move_to_device
from simcse_st.packing.checks import compare_gradients, compare_tensors, get_coarsest_dtype
from simcse_st.packing.packed_model import copy_module_sharing_parameters, uses_activation_checkpointing
from simcse_st.training.fused.encoder_pass import Gradients
from simcse_st.training.fused.step import BatchPacker, FusedStep, LossPlan

# The stock step pads every row to the longest text, so there are few. Three suffice for a triplet within a batch.
PROBE_ROW_COUNT = 3
# An easy batch has a loss and gradients near zero, which consist of rounding error.
MIN_COMPARED_NORM = 0.05

# From a row count to the same rows as the stock step and as the fused step would get them.
ProbeCollator = Callable[[int], tuple[Batch, Batch]]


class LossCheckError(Exception):
    """The fused step cannot reproduce a loss. The message is the reason."""


def combine_losses(loss: nn.Module | dict[str, nn.Module]) -> nn.Module:
    """Return one module that contains a Trainer's loss, or its loss for each dataset."""
    return nn.ModuleList(loss.values() if isinstance(loss, dict) else [loss])


def list_trainer_parameters(trainer: SentenceTransformerTrainer) -> list[nn.Parameter]:
    """Return each parameter of the trainer's model and of its losses once, frozen or not."""
    return list(nn.ModuleList([trainer.model, combine_losses(trainer.loss)]).parameters())


def sample_row_indices(row_count: int, sample_size: int) -> list[int]:
    """Return the first row twice, so that a class has two texts, and then evenly spaced rows."""
    return [0, *np.linspace(0, row_count - 1, sample_size - 1).astype(int).tolist()]


def sample_probe_rows(dataset: Any, row_count: int) -> list[dict[str, Any]]:
    """Return rows of a `Dataset`, of which the first has each column's longest text, or a stream's first rows."""
    if not isinstance(dataset, Dataset):
        return list(islice(dataset, row_count))
    rows = dataset.__getitems__(sample_row_indices(len(dataset), row_count))
    # The underlying table is scanned, since it needs no decoding. It may have rows that the dataset does not select.
    for name in dataset.data.column_names:
        column = dataset.data.column(name)
        if isinstance(rows[0].get(name), str) and column.type in (pa.string(), pa.large_string()):
            lengths = pc.binary_length(column)
            rows[0][name] = column[pc.index(lengths, pc.max(lengths)).as_py()].as_py()
    return rows


def check_loss(trainer: SentenceTransformerTrainer, packer: BatchPacker, collate_probe: ProbeCollator) -> LossPlan:
    """Compare both steps in fp32 with dropout off. They run on copies of the loss, so that its state does not change.

    Args:
        trainer: A trainer that has not taken a step.
        packer: Packs the batches of the run.
        collate_probe: Builds a batch of one of the trainer's datasets.

    Returns:
        How that dataset's loss uses the model.

    Raises:
        LossCheckError: If the results differ, or if either step fails.
    """
    try:
        expected_loss, expected_gradients, inputs = _run_stock_step_on_probe(trainer, collate_probe)
        actual_loss, actual_gradients, plan = _run_fused_step(trainer, packer, inputs)
    except LossCheckError:
        raise
    except Exception as error:
        raise LossCheckError(f"the startup check of the loss failed with {format_exception(error)}") from error
    dtype = get_coarsest_dtype(torch.float32, trainer.model.dtype)
    mismatch = compare_tensors("losses", [actual_loss], [expected_loss], dtype, MIN_COMPARED_NORM)
    if mismatch := mismatch or compare_gradients(actual_gradients, expected_gradients, dtype, MIN_COMPARED_NORM):
        raise LossCheckError(mismatch)
    return plan


def _run_stock_step_on_probe(
    trainer: SentenceTransformerTrainer, collate_probe: ProbeCollator
) -> tuple[Tensor, Gradients, Batch]:
    """Use a few rows, or a whole batch if the loss is not defined on so few."""

    def run_stock_step(row_count: int) -> tuple[Tensor, Gradients, Batch]:
        stock_inputs, fast_inputs = collate_probe(row_count)
        with _substitute_copies(trainer) as model:
            loss = trainer.compute_loss(model, move_to_device(stock_inputs, model.device))
            loss.backward()
            gradients: Gradients = {
                parameter: parameter.grad
                for parameter in list_trainer_parameters(trainer)
                if parameter.grad is not None
            }
        if not all(tensor.isfinite().all() for tensor in (loss, *gradients.values())):
            raise LossCheckError("the stock step's loss or gradients are not finite, so they cannot be compared")
        return loss.detach(), gradients, fast_inputs

    try:
        return run_stock_step(PROBE_ROW_COUNT)
    except Exception:
        if trainer.args.train_batch_size == PROBE_ROW_COUNT:
            raise
    return run_stock_step(max(2, trainer.args.train_batch_size))


def _run_fused_step(
    trainer: SentenceTransformerTrainer, packer: BatchPacker, inputs: Batch
) -> tuple[Tensor, Gradients, LossPlan]:
    with _substitute_copies(trainer) as model:
        loss_module = trainer.loss[inputs["dataset_name"]] if isinstance(trainer.loss, dict) else trainer.loss
        plan = LossPlan.from_loss(loss_module)
        batch = packer(inputs, plan)
        if not batch.chunks:
            raise LossCheckError("the collator's batches are not padded token ids of single texts")
        step = FusedStep(model, combine_losses(trainer.loss), trainer.compute_loss, torch.float32)
        _disable_dropout(step.encoder_pass.packed_model)
        loss = step(batch, lambda loss: loss, is_whole_update=True, tracks_uses=True)
    assert step.lookup.use_counts is not None
    # Without dropout, a loss that encodes a text twice cannot tell that it got the same embedding.
    view_count = int(step.lookup.use_counts.max())
    if not view_count:
        raise LossCheckError(f"loss={type(loss_module).__name__} does not pass the batch's columns to its model")
    if view_count > 1 and step.lookup.was_read_without_grad and not plan.uses_gradient_cache:
        # A hand-written GradCache needs the same dropout masks in both passes, and a teacher pass needs other ones.
        raise LossCheckError(f"loss={type(loss_module).__name__} encodes a text both with and without gradients")
    return loss, step.gradient_sum.pop_gradients(), replace(plan, view_count=view_count)


def _disable_dropout(model: nn.Module) -> None:
    """Layers with activation checkpointing stay in training mode, without which the check could run out of memory."""
    for module in model.modules():
        module.training = uses_activation_checkpointing(module)


@contextmanager
def _substitute_copies(trainer: SentenceTransformerTrainer) -> Iterator[SentenceTransformer]:
    """Give the trainer a copy of its loss around a copy of its model, and yield that. All parameters are shared."""
    model = copy_module_sharing_parameters(trainer.model)
    vars(model).pop("forward", None)  # accelerate's autocast wrapper is bound to the original.
    _disable_dropout(model)
    model.training = True  # A loss may read this flag, for example to augment its input.
    parameters = list_trainer_parameters(trainer)
    memo: dict[int, Any] = {id(parameter): parameter for parameter in parameters}
    memo |= {id(original): model.get_submodule(name) for name, original in trainer.model.named_modules()}
    for module in combine_losses(trainer.loss).modules():
        # The buffers of this package's losses are constant, and may hold a corpus.
        if type(module).__module__.startswith("simcse_st.losses."):
            memo |= {id(buffer): buffer for buffer in module.buffers(recurse=False)}
    original_loss = trainer.loss
    loss_components = copy.deepcopy(trainer.accum_loss_components)
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        trainer.loss = copy.deepcopy(original_loss, memo)
        _clear_gradients(parameters)
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            yield model
    finally:
        _clear_gradients(parameters)
        trainer.loss = original_loss
        trainer.accum_loss_components = loss_components
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _clear_gradients(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None
