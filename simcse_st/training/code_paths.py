"""Select the fastest code path that a trainer supports, and record why faster ones were rejected."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from sentence_transformers import SentenceTransformerTrainer
from sentence_transformers.sentence_transformer.losses import MatryoshkaLoss

from simcse_st.choices import CodePath
from simcse_st.kernels.pytorch_ops import CUDA_TILE_SIZE, caches_kernel_per_shape
from simcse_st.losses.sbert import SentenceBertLoss
from simcse_st.losses.simcse import SimCSELoss
from simcse_st.packing.checks import check_packing, choose_layout
from simcse_st.packing.packed_model import uses_activation_checkpointing
from simcse_st.packing.preprocessing import describe_unsupported_encoder, describe_unsupported_input
from simcse_st.training.fused.step import BatchPacker, LossPlan
from simcse_st.training.fused.weights_factory import create_compute_weights
from simcse_st.training.loss_check import LossCheckError, ProbeCollator, check_loss, list_trainer_parameters

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingPath:
    """The code path that a trainer takes.

    Attributes:
        name: The stock step, the fused step, or the fused step replayed from CUDA graphs.
        packer: Packs the fused step's batches. It is None on the plain path.
        loss_plans: How each loss uses the model, by dataset name if there is a loss for each, and otherwise by None.
        uses_fused_update: Whether a `FusedUpdate` replaces the Trainer's clipping and its optimizer's step.
        uses_triton: Whether the fused step uses the Triton kernels.
        notes: Why each faster path was rejected.
    """

    name: Literal["plain", "packed", "graphs"]
    packer: BatchPacker | None = None
    loss_plans: dict[str | None, LossPlan] = field(default_factory=dict)
    uses_fused_update: bool = False
    uses_triton: bool = False
    notes: tuple[str, ...] = ()

    def record_fallback(self, rejected_path: str, reason: str) -> "TrainingPath":
        """Log that `rejected_path` is not used because of `reason`, and return a copy with that note."""
        logger.warning("Not using the %s path: %s.", rejected_path, reason)
        return replace(self, notes=(*self.notes, f"not {rejected_path}: {reason}"))


def get_compute_dtype(args: Any) -> torch.dtype:
    """Return the dtype that the `fp16` and `bf16` training arguments select."""
    if args.fp16:
        return torch.float16
    return torch.bfloat16 if args.bf16 else torch.float32


def choose_path(
    trainer: SentenceTransformerTrainer, requested_path: CodePath, probe_collators: dict[str | None, ProbeCollator]
) -> TrainingPath:
    """Choose the fastest path that supports the trainer's configuration and passes its startup checks.

    Args:
        trainer: A trainer that has not taken a step.
        requested_path: The fastest path to try. "auto" is "graphs" on CUDA, and otherwise "packed".
        probe_collators: For each of its datasets by name, the source of the rows on which the loss is checked.

    Returns:
        The path. Each graph is checked later, when it is captured.
    """
    if requested_path == "plain":
        return TrainingPath("plain")
    if reason := _describe_unsupported_settings(trainer):
        return TrainingPath("plain").record_fallback("packed", reason)
    args = trainer.args
    use_graphs = requested_path == "graphs" or (requested_path == "auto" and args.device.type == "cuda")
    try:
        path = _check_packed_path(trainer, probe_collators, use_graphs=use_graphs)
    except LossCheckError as error:
        reason = str(error)
    # Processes on different paths would wait for each other's collective calls forever.
    if reason := next(filter(None, gather_object([reason])), None):
        return TrainingPath("plain").record_fallback("packed", reason)
    if not use_graphs:
        return path
    if _supports_triton(args) and trainer.model.dtype == torch.float32:
        reason = _check_triton(trainer, path)
        path = path.record_fallback("Triton", reason) if reason else replace(path, uses_triton=True)
    if any(map(uses_activation_checkpointing, trainer.model.modules())):
        return path.record_fallback("graphs", "activation checkpointing reads the RNG state on the host")
    return replace(path, name="graphs")


def _check_packed_path(
    trainer: SentenceTransformerTrainer, probe_collators: dict[str | None, ProbeCollator], *, use_graphs: bool
) -> TrainingPath:
    device = trainer.args.device
    dtype = get_compute_dtype(trainer.args)
    static = use_graphs or caches_kernel_per_shape(device, dtype)
    # `check_loss` compares the gradients in fp32.
    create_weights = None if dtype == torch.float32 else partial(create_compute_weights, triton=False)
    layout, reason = choose_layout(trainer.model, dtype, create_weights=create_weights, static=static)
    if layout is None:
        raise LossCheckError(reason)
    if use_graphs:
        layout = replace(layout, max_row_width=max(layout.max_row_width, CUDA_TILE_SIZE))
    packer = BatchPacker(layout, static, uses_cpu_token_budget=device.type == "cpu" and not use_graphs)
    loss_plans: dict[str | None, LossPlan] = {}
    for name, collate_probe in probe_collators.items():
        plan = check_loss(trainer, packer, collate_probe)
        key = name if isinstance(trainer.loss, dict) else None
        loss_plans[key] = max(plan, loss_plans.get(key, plan), key=lambda plan: plan.view_count)
    return TrainingPath("packed", packer, loss_plans, uses_fused_update=_supports_fused_update(trainer))


def _supports_triton(args: Any) -> bool:
    """Triton does not support GPUs before Ampere, such as the T4."""
    is_half_on_cuda = args.device.type == "cuda" and get_compute_dtype(args) != torch.float32
    return is_half_on_cuda and torch.cuda.get_device_capability(args.device) >= (8, 0)


def _check_triton(trainer: SentenceTransformerTrainer, path: TrainingPath) -> str | None:
    check_layout = partial(
        check_packing,
        trainer.model,
        get_compute_dtype(trainer.args),
        create_weights=partial(create_compute_weights, triton=True),
        static=True,
        triton=True,
    )
    has_flat_rows = path.packer is not None and path.packer.layout.max_row_width < torch.inf
    return check_layout() or (check_layout(flat=True) if has_flat_rows else None)


def get_token_collator_fallback_reason(trainer: SentenceTransformerTrainer) -> str | None:
    """Return why `trainer` cannot use a `TokenCollator`, which augments and merges the columns, or None if it can."""
    args = trainer.args
    loss = trainer.loss.loss if isinstance(trainer.loss, MatryoshkaLoss) else trainer.loss
    if not isinstance(loss, SimCSELoss | SentenceBertLoss):
        return f"loss={type(loss).__name__} takes each column separately"
    if not isinstance(trainer.train_dataset, Dataset):
        return "train_dataset is not a single Dataset"
    if args.batch_sampler != "batch_sampler":
        return "batch_sampler is not the default"
    if isinstance(args.prompts, dict) and any(isinstance(prompt, dict) for prompt in args.prompts.values()):
        return "prompts has entries for several datasets"
    if type(trainer.data_collator) is not trainer.data_collator_class or trainer.model_init:
        return "a custom data_collator or model_init is set"
    return describe_unsupported_input(trainer.model)


def _describe_unsupported_settings(trainer: SentenceTransformerTrainer) -> str | None:
    args = trainer.args
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.is_model_parallel:
        return "the model is sharded over several devices"
    if "lomo" in args.optim or "layerwise" in args.optim:
        return f"optim={args.optim.value!r} updates the weights during the backward pass"
    if args.torch_compile or trainer.model_init:
        return "torch_compile or model_init is set"
    return describe_unsupported_encoder(trainer.model)


def _supports_fused_update(trainer: SentenceTransformerTrainer) -> bool:
    overrides_optimizer = type(trainer).create_optimizer is not SentenceTransformerTrainer.create_optimizer
    optimizer_class = getattr(trainer, "_optimizer_cls_and_kwargs", None) or trainer.optimizer_cls_and_kwargs
    has_custom_optimizer = trainer.optimizer or optimizer_class or overrides_optimizer
    parameters = list_trainer_parameters(trainer)
    return (
        not has_custom_optimizer
        and trainer.args.optim == "adamw_torch_fused"
        and trainer.args.device.type in ("cpu", "cuda")
        and all(parameter.dtype == torch.float32 for parameter in parameters if parameter.requires_grad)
    )
