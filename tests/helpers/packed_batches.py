"""Training batches and fused steps for tests of the packed path."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from datasets import Dataset
from factories import SENTENCES

from simcse_st import SimCSELoss
from simcse_st.packing.batch_layout import BatchLayout, move_to_device
from simcse_st.training.collator import TokenCollator
from simcse_st.training.fused.graphed_step import GraphCache, GraphedEncoder, GraphedUpdate
from simcse_st.training.fused.skipped_steps import SkippedStepCounter
from simcse_st.training.fused.step import BatchPacker, FusedStep, LossPlan
from simcse_st.training.fused.update import FusedUpdate

LAYOUT_NAMES = ["rows", "static rows", "flat", "static flat"]


def build_batch(model, columns, views="dropout", max_length=32):
    """Collate all rows of `columns`."""
    dataset = Dataset.from_dict(columns)
    return TokenCollator(model, dataset, views, max_length)(np.arange(len(dataset)), np.random.default_rng(0))


def pack_batch(model, batch, layout_name="static rows"):
    layout = replace(BatchLayout.from_model(model), max_row_width=0 if "flat" in layout_name else np.inf)
    return BatchPacker(layout, static="static" in layout_name)(batch, LossPlan())


def build_step(model, dtype=torch.float32, triton=False, **loss_kwargs):
    loss = SimCSELoss(model, **loss_kwargs)
    return FusedStep(model, loss, lambda _, inputs: loss([inputs]), dtype, triton=triton)


def compute_loss_and_gradient(model, batch, layout_name=None):
    """Return the `SimCSELoss` and its flattened gradient, from the fused step or, with no layout, the model itself."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if layout_name is None:
        loss = SimCSELoss(model, temperature=0.5)([move_to_device(batch, model.device)])
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    else:
        step = build_step(model, temperature=0.5)
        step.encoder_pass.packed_model.train(model.training)
        loss = step(pack_batch(model, batch, layout_name), lambda loss: loss)
        gradients = [step.gradient_sum.gradients.get(parameter, 0 * parameter) for parameter in parameters]
    return loss.item(), torch.cat([gradient.detach().flatten() for gradient in gradients])


def build_training_loop(model, dtype=torch.float32, triton=False, on_graph_failure=None):
    """Return a step, its update, a static batch of 8 sentences, and `train_on_batch`, which gives (loss, norm).

    With `on_graph_failure`, they are replayed from graphs.
    """
    step = build_step(model.train(), dtype, triton)
    optimizer = torch.optim.AdamW(model.parameters())
    weights = step.encoder_pass.weights
    update = FusedUpdate(
        weights, optimizer, SkippedStepCounter(optimizer, model.device), dtype, 1.0, model.parameters()
    )
    apply_update = update
    cache = None
    if on_graph_failure:
        cache = GraphCache(model.device, on_graph_failure)
        step.encode_chunks = GraphedEncoder(step.encoder_pass, cache)
        apply_update = GraphedUpdate(update, cache)

    def train_on_batch(batch, loss_factor=1):
        weights.refresh_copies(are_managed_copies_current=True)
        loss = step(batch, lambda loss: loss * update.loss_scale * loss_factor, is_whole_update=True)
        update.sync_learning_rates()
        return loss.item(), apply_update(step.gradient_sum.pop_gradients()).item()

    batch = pack_batch(model, build_batch(model, {"text": SENTENCES[:8]}))
    return SimpleNamespace(step=step, update=update, cache=cache, batch=batch, train_on_batch=train_on_batch)
