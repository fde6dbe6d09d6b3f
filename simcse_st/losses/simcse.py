"""The SimCSE loss (Gao, Yao and Chen, 2021), and its extension with distillation."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.losses import CachedLossMixin
from sentence_transformers.base.losses.merged_forward import embed_columns
from torch import Tensor, nn
from transformers import PreTrainedModel

from simcse_st.errors import SimCSEError
from simcse_st.losses.infonce import (
    MISSING_KEY,
    build_diagonal_mask,
    build_equality_mask,
    compute_cosine_matrix,
    compute_info_nce,
    hash_features,
)
from simcse_st.modules.heads import all_gather_rows
from simcse_st.modules.pooling import SimCSEPooling, find_module

Features = dict[str, Any]

_MASKED_LOGIT = -1e9  # finite, so that a row whose candidates are all masked gives 0 and not NaN


def use_eager_attention(model: nn.Module) -> None:
    """Switch every transformers model within `model` to eager attention.

    Fused attention on MPS applies no dropout when gradients are disabled, so GradCache's two passes would differ.
    """
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.config._attn_implementation != "eager":
            module.set_attn_implementation("eager")


class SimCSELoss(CachedLossMixin, nn.Module):
    """InfoNCE over a batch whose columns are (sentence), (anchor, positive) or (anchor, positive, negative).

    A single column is encoded twice, with different dropout masks. All columns are encoded in one forward pass.
    An empty negative is ignored, and a duplicate of a row's anchor or positive is never a negative for that row.
    In distributed training, the rows of all processes are in-batch negatives.

    >>> from sentence_transformers import SentenceTransformer
    >>> model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").train()
    >>> SimCSELoss(model)([model.preprocess(["A dog runs.", "It is raining."])]).shape
    torch.Size([])

    Args:
        model: The model to train.
        temperature: The softmax temperature, greater than 0.
        hard_negative_weight: The weight of a row's own hard negatives in the softmax denominator, greater than 0.
        mini_batch_size: If set, enables GradCache, which encodes this many sentences at a time to save memory.
    """

    def __init__(
        self,
        model: SentenceTransformer,
        temperature: float = 0.05,
        hard_negative_weight: float = 1.0,
        mini_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        if temperature <= 0 or hard_negative_weight <= 0:
            raise SimCSEError(f"{temperature=} and {hard_negative_weight=} must both be greater than 0")
        self.model = model
        self.temperature = temperature
        self.hard_negative_weight = hard_negative_weight
        self.mini_batch_size = mini_batch_size
        self.uses_gradient_cache = mini_batch_size is not None
        empty_features = model.preprocess([""])
        nonempty_features = model.preprocess(["a"])
        self._empty_key = int(hash_features(empty_features))
        has_end_token = empty_features["input_ids"][0, -1:].tolist() == nonempty_features["input_ids"][0, -1:].tolist()
        self._end_token_count = int(has_end_token)

    def forward(self, sentence_features: Iterable[Features], labels: Tensor | None = None) -> Tensor:
        """Compute the scalar loss in fp32.

        Args:
            sentence_features: The preprocessed features of each column. `SimCSETrainer` instead passes one merged
                batch, with `sentence_keys` [column_count, batch_size].
            labels: Passed to `compute_loss_from_logits`.
        """
        columns = [dict(column) for column in sentence_features]
        if "sentence_keys" in columns[0]:
            keys = columns[0].pop("sentence_keys")
        else:
            if len(columns) == 1:
                columns.append(dict(columns[0]))
            keys = torch.stack([hash_features(column) for column in columns])
            for column, column_keys in zip(columns[2:], keys[2:], strict=True):
                column_keys.masked_fill_(self._build_empty_mask(column, column_keys), MISSING_KEY)
        valid_mask = keys != MISSING_KEY  # [column_count, batch_size]
        valid_mask[:2].fill_(True)
        if self.mini_batch_size:
            return self._compute_loss_with_gradient_cache(columns, keys, valid_mask.flatten(), labels)
        for column, column_mask in zip(columns, valid_mask.view(len(columns), -1), strict=True):
            column["valid_mask"] = column_mask
        embeddings = torch.cat(embed_columns(self.model, columns, separate_first=False))
        return self._compute_loss_from_embeddings(embeddings, keys, labels)

    def _build_empty_mask(self, column: Features, keys: Tensor) -> Tensor:
        """Return a boolean mask [batch_size] of the rows that contain only special tokens and the prompt."""
        if "prompt_length" in column and "attention_mask" in column:
            return column["attention_mask"].sum(1) <= column["prompt_length"] + self._end_token_count
        return keys == self._empty_key

    def _compute_loss_from_embeddings(self, embeddings: Tensor, keys: Tensor, labels: Tensor | None) -> Tensor:
        # Both tensors become [column_count, global_batch_size, ...].
        embeddings = all_gather_rows(embeddings.view(*keys.shape, -1).transpose(0, 1)).transpose(0, 1)
        keys = all_gather_rows(keys.T).T
        column_count, batch_size = keys.shape
        positive_column = min(1, column_count - 1)  # in the same-mask ablation, the only view is its own positive
        candidate_keys = keys[positive_column:].flatten()
        excluded_mask = (
            build_equality_mask(keys[0], candidate_keys)
            | build_equality_mask(keys[positive_column], candidate_keys)
            | (candidate_keys == MISSING_KEY)
        )
        excluded_mask[:, :batch_size] |= build_equality_mask(keys[0], keys[0])  # other positives of the same anchor

        logits = compute_cosine_matrix(embeddings[0], embeddings[positive_column:].flatten(0, 1)) / self.temperature
        if column_count > 2 and self.hard_negative_weight != 1:
            same_row_mask = build_diagonal_mask(logits[:, :batch_size]).repeat(1, column_count - 1)
            hard_negative_mask = same_row_mask & ~build_diagonal_mask(logits)
            logits = logits + hard_negative_mask * math.log(self.hard_negative_weight)
        return self.compute_loss_from_logits(logits, excluded_mask, labels)

    def compute_loss_from_logits(self, logits: Tensor, excluded_mask: Tensor, labels: Tensor | None) -> Tensor:
        """Reduce the logits to the scalar loss. Subclasses override this to change the objective.

        Args:
            logits: Scaled similarities [anchor_count, candidate_count] for all processes. Candidate i is the positive
                of anchor i, and the hard negatives follow the positives.
            excluded_mask: A boolean mask of the same shape, true for candidates that are not negatives.
            labels: The labels of this process's rows only.
        """
        return compute_info_nce(logits, excluded_mask)

    def _compute_loss_with_gradient_cache(
        self, columns: list[Features], keys: Tensor, valid_mask: Tensor, labels: Tensor | None
    ) -> Tensor:
        """Run only the encoder in mini-batches. The head receives the whole batch, which BatchNorm requires."""
        if keys.device.type == "mps":
            use_eager_attention(self.model)
        pooling = find_module(self.model, SimCSEPooling)
        head_parameters = []
        if pooling is not None:
            last_module = list(getattr(self.model, "module", self.model))[-1]
            if pooling is not last_module:
                raise SimCSEError(
                    f"mini_batch_size={self.mini_batch_size} requires SimCSEPooling as the model's last module, "
                    f"but that is {type(last_module).__name__}; reorder the modules or unset mini_batch_size"
                )
            head_parameters = [parameter for parameter in pooling.parameters() if parameter.requires_grad]
        surrogate_terms = []

        def compute_loss(embeddings: Tensor) -> Tensor:
            if pooling is not None:
                embeddings = pooling.apply_head(embeddings, valid_mask)
            loss = self._compute_loss_from_embeddings(embeddings, keys, labels)
            if head_parameters and loss.requires_grad and pooling.training:
                # Processes synchronize gradients on the replayed mini-batches, which never reach the head.
                # Its gradients are therefore averaged here.
                gradients = torch.autograd.grad(loss, head_parameters, retain_graph=True)
                for parameter, gradient in zip(head_parameters, gradients, strict=True):
                    mean_gradient = all_gather_rows(gradient[None]).mean(0)
                    surrogate_terms.append((parameter * mean_gradient).sum())
            return loss

        pooling_columns = [column | {"pool_only": True} for column in columns]
        loss = CachedLossMixin.forward_cached(self, pooling_columns, compute_loss)
        # Each term adds 0 to the loss, and gives the head its gradient in the Trainer's (scaled) backward pass.
        return loss + sum(term - term.detach() for term in surrogate_terms)

    def calculate_loss(self, reps: list[list[Tensor]], labels: Any = None, *, with_backward: bool = False) -> Tensor:
        """Compute the loss from cached embeddings. `CachedLossMixin` calls this.

        Args:
            reps: The embeddings of each mini-batch of each column.
            labels: The last argument of `forward_cached`, which here is a function from embeddings to the loss.
            with_backward: Whether to backpropagate to `reps`.

        Returns:
            The scalar loss.
        """
        compute_loss = labels
        mini_batch_embeddings = [embeddings for column in reps for embeddings in column]
        loss = compute_loss(torch.cat(mini_batch_embeddings))
        if with_backward:
            loss.backward(inputs=mini_batch_embeddings)
        return loss

    def get_config_dict(self) -> dict[str, Any]:
        """Return the hyperparameters that the stock model card lists."""
        return {"temperature": self.temperature, "hard_negative_weight": self.hard_negative_weight}


class DistilLoss(SimCSELoss):
    """SimCSE plus the cross-entropy to the teachers' ranking of the batch (after RankCSE, Liu et al., 2023).

    Args:
        model: The student.
        teacher_embeddings: Embeddings [row_count, dimension] whose cosines are the teachers' similarities. The label
            of a training row is its index in this tensor.
        teacher_temperature: The softmax temperature of the teachers' similarities.
        **simcse_kwargs: Passed to `SimCSELoss`.
    """

    teacher_embeddings: Tensor

    def __init__(
        self,
        model: SentenceTransformer,
        teacher_embeddings: Tensor,
        teacher_temperature: float = 0.025,
        **simcse_kwargs: Any,
    ) -> None:
        super().__init__(model, **simcse_kwargs)
        self.teacher_temperature = teacher_temperature
        self.register_buffer("teacher_embeddings", teacher_embeddings, persistent=False)

    def compute_loss_from_logits(self, logits: Tensor, excluded_mask: Tensor, labels: Tensor | None) -> Tensor:
        """Add the distillation term, over each row's negatives, to InfoNCE. `labels` index `teacher_embeddings`."""
        if labels is None:
            raise SimCSEError("DistilLoss got labels=None; add a label column of row indices into teacher_embeddings")
        teacher_embeddings = self.teacher_embeddings.index_select(0, all_gather_rows(labels))
        unranked_mask = excluded_mask | build_diagonal_mask(logits)
        teacher_logits = compute_cosine_matrix(teacher_embeddings, teacher_embeddings) / self.teacher_temperature
        teacher_probs = teacher_logits.masked_fill(unranked_mask, _MASKED_LOGIT).softmax(1)
        student_logits = logits.masked_fill(unranked_mask, _MASKED_LOGIT)
        student_log_probs = student_logits.log_softmax(1).masked_fill(unranked_mask, 0)
        return compute_info_nce(logits, excluded_mask) - (teacher_probs * student_log_probs).sum(1).mean()
