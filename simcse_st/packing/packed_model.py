"""A copy of a model that takes packed batches. It shares the parameters, and the original is not modified."""

import copy
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor, nn
from transformers.activations import GELUActivation

from simcse_st.kernels import pytorch_ops
from simcse_st.kernels.attention import ATTENTION_IMPLEMENTATION
from simcse_st.kernels.attention_masks import CURRENT_MASK, FlatMask, has_local_attention
from simcse_st.modules.pooling import SimCSEPooling
from simcse_st.packing.batch_layout import Batch

# The first module after a layer's self-attention, in BERT-style encoders and in DistilBERT.
_POST_ATTENTION_MODULE_NAMES = ("encoder.layer.{}.attention.output", "transformer.layer.{}.sa_layer_norm")
_CURRENT_TOKEN_SLOTS: ContextVar[Tensor] = ContextVar("token_slots")  # of the batch that this thread is encoding


def copy_module_sharing_parameters[AnyModule: nn.Module](module: AnyModule) -> AnyModule:
    """Copy a module tree without copying its tensors.

    Args:
        module: The module to copy. It is not modified.

    Returns:
        A copy in evaluation mode, with its own submodules and forward hooks. It shares the original's parameter and
        buffer dictionaries, so it also follows a move to another device.
    """
    module_copy = object.__new__(type(module))
    attributes = vars(module_copy)
    attributes.update(vars(module), training=False)
    attributes["_modules"] = {
        name: None if child is None else copy_module_sharing_parameters(child)
        for name, child in module._modules.items()
    }
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        attributes[name] = attributes[name].copy()
    attributes.pop("_compiled_call_impl", None)  # it is bound to the original module
    # The model may use kernels from the Hub. Some have no backward pass, and train() or eval() downloads others.
    attributes.pop("_use_kernels", None)
    if attributes.pop("_kernel_repo", None):
        del attributes["forward"]
    return module_copy


def uses_activation_checkpointing(module: nn.Module) -> bool:
    """Return whether transformers has enabled activation checkpointing on this module itself."""
    return bool(vars(module).get("gradient_checkpointing"))


class PackedModel(nn.Sequential):
    """Maps a batch from `BatchLayout.pack_batch` to the features that `model` would return.

    It starts in evaluation mode, and is thread-safe.

    Args:
        model: A model that starts with a `Transformer`. Its parameters are shared.
        module_count: Copy only this many leading modules.
    """

    def __init__(self, model: SentenceTransformer, module_count: int | None = None) -> None:
        transformer, *later_modules = list(model)[:module_count]
        encoder = PackedEncoder(transformer.model, pools_mean=bool(later_modules) and _is_plain_mean(later_modules[0]))
        super().__init__(encoder, *map(copy_module_sharing_parameters, later_modules))
        self.training = False


class PackedEncoder(nn.Module):
    """Replaces the `Transformer` module. Later modules receive padded token embeddings, as usual.

    Args:
        original_encoder: The transformers model whose parameters are shared.
        pools_mean: Return each sequence's mean as its only token, which avoids padding the token embeddings.
    """

    def __init__(self, original_encoder: Any, *, pools_mean: bool = False) -> None:
        super().__init__()
        self.encoder: Any = copy_module_sharing_parameters(original_encoder)
        config: Any = copy.copy(original_encoder.config)
        self.config: Any = config
        config.use_cache = False
        if self.encoder.is_backend_compatible():
            config._attn_implementation = {"": ATTENTION_IMPLEMENTATION}
        modules = dict(self.encoder.named_modules())
        for module in modules.values():
            if type(module) in _OPTIMIZED_CLASSES:
                module.__class__ = _OPTIMIZED_CLASSES[type(module)]
            elif vars(module).get("config") is original_encoder.config:
                module.config = config
            elif _is_linear_gelu_block(module):
                vars(module)["forward"] = partial(pytorch_ops.apply_linear_gelu, module.dense)
        has_causal_layer = any(vars(module).get("is_causal") for module in modules.values())
        self.is_causal = getattr(config, "is_causal", True) and has_causal_layer
        self.has_local_attention = has_local_attention(config)
        self.window_size_cache: dict[int, int] = {}
        self.pools_mean = pools_mean and not config.output_hidden_states

        last_layer_index = getattr(config, "num_hidden_layers", 0) - 1
        names = (template.format(last_layer_index) for template in _POST_ATTENTION_MODULE_NAMES)
        post_attention_module = next((modules[name] for name in names if name in modules), None)
        self.has_pooled_token_hook = False
        # A recomputed layer would run the hook outside `forward`, which sets its token slots.
        is_checkpointed = any(map(uses_activation_checkpointing, modules.values()))
        if post_attention_module is not None and not config.output_hidden_states and not is_checkpointed:
            post_attention_module.register_forward_pre_hook(_select_pooled_token)
            self.has_pooled_token_hook = True

    def forward(self, batch: Batch) -> Batch:
        """Encode a packed batch.

        Args:
            batch: The output of `BatchLayout.pack_batch`, on the model's device.

        Returns:
            The entries of `batch`, plus `token_embeddings` [*token_slots.shape, hidden_size]. If the config has
            `output_hidden_states`, `all_layer_embeddings` holds one such tensor per hidden state.
        """
        token_slots = batch["token_slots"]
        segment_ids = batch["segment_ids"]
        # Every layer would use a 4D mask unchanged. Given a 2D mask, the model calls `build_layer_mask`.
        attention_mask = torch.ones_like(segment_ids, dtype=torch.bool)
        current_mask: FlatMask | tuple[Tensor, Tensor]
        if "cu_seqlens" in batch:
            current_mask = FlatMask(
                batch["cu_seqlens"], batch["max_length"], self.is_causal, window_size_cache=self.window_size_cache
            )
        else:
            block_mask = _build_block_diagonal_mask(segment_ids, self.encoder.dtype, causal=self.is_causal)
            current_mask = (segment_ids, block_mask)
            if not self.has_local_attention:
                attention_mask = block_mask
        slots_reset_token = _CURRENT_TOKEN_SLOTS.set(token_slots)
        mask_reset_token = CURRENT_MASK.set(current_mask)
        try:
            output = self.encoder(
                input_ids=batch["input_ids"],
                position_ids=batch["position_ids"],
                attention_mask=attention_mask,
                return_dict=True,
            )
        finally:
            _CURRENT_TOKEN_SLOTS.reset(slots_reset_token)
            CURRENT_MASK.reset(mask_reset_token)
        token_embeddings = output.last_hidden_state
        if self.pools_mean and token_slots.shape[1] > 1:
            means = _SequenceMeanFunction.apply(token_embeddings, segment_ids, token_slots, batch["attention_mask"])
            return batch | {"token_embeddings": means[:, None], "attention_mask": batch["attention_mask"][:, :1]}
        is_unpacked = self.has_pooled_token_hook and token_slots.shape[1] == 1
        if not is_unpacked:
            token_embeddings = _unpack_hidden_states(token_embeddings, token_slots)
        features = batch | {"token_embeddings": token_embeddings}
        if self.config.output_hidden_states:
            features["all_layer_embeddings"] = tuple(
                _unpack_hidden_states(hidden_states, token_slots) for hidden_states in output.hidden_states
            )
        return features


class OneDnnLinear(nn.Linear):
    """An `nn.Linear` that uses oneDNN on the CPUs where it is faster than MKL."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Map [..., in_features] to [..., out_features]."""
        return pytorch_ops.apply_linear(inputs, self.weight, self.bias)


class FastDropout(nn.Dropout):
    """An `nn.Dropout` that uses this package's faster dropout kernel."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply dropout in training mode, and return `inputs` unchanged in evaluation mode."""
        return pytorch_ops.apply_dropout(inputs, self.p) if self.training else inputs


_OPTIMIZED_CLASSES: dict[type, type] = {nn.Linear: OneDnnLinear, nn.Dropout: FastDropout}


class _SequenceMeanFunction(torch.autograd.Function):
    """Each sequence's mean hidden state. Both passes only gather, so they are deterministic and need no padded copy."""

    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, segment_ids: Tensor, token_slots: Tensor, mask: Tensor) -> Tensor:
        token_weights = mask / mask.sum(1, keepdim=True).clamp(min=1)
        ctx.save_for_backward(segment_ids, token_weights[:, :1])
        table = hidden_states.flatten(0, 1).float()
        means = nn.functional.embedding_bag(token_slots, table, mode="sum", per_sample_weights=token_weights)
        return means if torch.is_autocast_enabled(means.device.type) else means.to(hidden_states.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        segment_ids, token_weights = ctx.saved_tensors
        token_gradients = nn.functional.pad(grad_output * token_weights, (0, 0, 1, 0))  # row 0 is for padding
        return nn.functional.embedding(segment_ids + 1, token_gradients), None, None, None


def _is_plain_mean(module: nn.Module) -> bool:
    """Return whether `module` averages all the last layer's tokens."""
    if isinstance(module, SimCSEPooling):
        return module.mode == "mean"
    return type(module) is Pooling and module.pooling_mode == "mean" and bool(module.include_prompt)


def _is_linear_gelu_block(module: nn.Module) -> bool:
    """Return whether `module` is the first half of a BERT-style feed-forward block."""
    child_types = {name: type(child) for name, child in module.named_children()}
    return child_types == {"dense": nn.Linear, "intermediate_act_fn": GELUActivation}


def _unpack_hidden_states(hidden_states: Tensor, token_slots: Tensor) -> Tensor:
    """Gather [row_count, width, hidden_size] into [*token_slots.shape, hidden_size]."""
    return hidden_states.flatten(0, 1).index_select(0, token_slots.flatten()).unflatten(0, token_slots.shape)


def _select_pooled_token(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """If pooling reads one token per sequence, restrict the rest of the last layer to that token."""
    token_slots = _CURRENT_TOKEN_SLOTS.get()
    if token_slots.shape[1] != 1:
        return inputs
    return tuple(_unpack_hidden_states(hidden_states, token_slots) for hidden_states in inputs)


def _build_block_diagonal_mask(segment_ids: Tensor, dtype: torch.dtype, *, causal: bool) -> Tensor:
    """Build an additive mask [row_count, 1, width, width] that blocks attention between different segments."""
    if torch.is_autocast_enabled(segment_ids.device.type):
        dtype = torch.get_autocast_dtype(segment_ids.device.type)
    is_blocked = segment_ids[:, None, :, None] != segment_ids[:, None, None, :]
    if causal:
        is_blocked |= torch.ones_like(is_blocked[0, 0]).triu_(1)
    return torch.zeros_like(is_blocked, dtype=dtype).masked_fill_(is_blocked, -torch.inf)
