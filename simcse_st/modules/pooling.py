"""Pooling of token embeddings into a sentence embedding, with an optional projection head for training."""

from typing import Any, ClassVar, get_args

import torch
from sentence_transformers.base.modules import Dense, Module, Normalize
from sentence_transformers.sentence_transformer.modules import CNN, Pooling, WeightedLayerPooling
from torch import Tensor

from simcse_st.choices import Head, PoolingMode
from simcse_st.errors import SimCSEError
from simcse_st.modules.heads import BatchNormHead, MlpHead, SerializableModule
from simcse_st.tokenization.prompts import install_template

_STOCK_POOLING_MODES = {"mean": "mean", "first_last": "mean", "max": "max", "mask": "lasttoken"}  # otherwise "cls"
_HEAD_CLASSES = {"mlp": MlpHead, "batchnorm": BatchNormHead}


class SimCSEPooling(SerializableModule):
    """A pooling module that follows the `Transformer` module of a `SentenceTransformer`.

    >>> from sentence_transformers import SentenceTransformer
    >>> model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    >>> _ = model.append(SimCSEPooling(model.get_embedding_dimension(), "own", head="batchnorm"))
    >>> model.encode(["The head acts in training only."]).shape == (1, model.get_embedding_dimension())
    True

    Args:
        embedding_dimension: The size of the input and output embeddings.
        mode: One of:
            `cls`, `mean` or `max`: the stock pooling modes.
            `cls_mlp`: [CLS], with Linear and tanh in training only.
            `cls_mlp_keep`: the same, also at inference.
            `first_last`: the mean over the tokens of the first and last layers.
            `mask`: the hidden state at [MASK] in a template, which is installed in the model's tokenizer.
            `own`: the model's existing sentence embedding. The module follows all others and only adds the head.
        head: The training-only projection head: `mlp`, `batchnorm` or `none`. The default is `mlp` for the two
            `cls_mlp` modes, and otherwise `none`.
    """

    config_keys: ClassVar = ["embedding_dimension", "mode", "head"]

    def __init__(self, embedding_dimension: int, mode: PoolingMode = "cls_mlp", head: Head | None = None) -> None:
        super().__init__()
        head = head or ("mlp" if mode.startswith("cls_mlp") else "none")
        if mode not in get_args(PoolingMode):
            raise SimCSEError(f"unknown pooling {mode=}; choose one of {', '.join(get_args(PoolingMode))}")
        if head not in get_args(Head):
            raise SimCSEError(f"unknown {head=}; choose one of {', '.join(get_args(Head))}")
        if mode == "cls_mlp_keep" and head != "mlp":
            raise SimCSEError(f"pooling {mode=} requires head='mlp', but got {head=}; change the mode or the head")
        self.embedding_dimension = embedding_dimension
        self.mode = mode
        self.head = head
        self.pooling = Pooling(embedding_dimension, _STOCK_POOLING_MODES.get(mode, "cls"))
        self.projector = _HEAD_CLASSES[head](embedding_dimension) if head in _HEAD_CLASSES else None
        self.tokens_after_mask = 0
        self.layer_count = 0

    def on_model_ready(self, model: Any) -> None:
        """Configure the tokenizer or the encoder of `model`, the containing `SentenceTransformer`, for this mode."""
        if self.mode == "mask":
            self.tokens_after_mask = install_template(model.tokenizer)
        if self.mode == "first_last":
            model[0].config.output_hidden_states = True
            self.layer_count = model[0].config.num_hidden_layers

    def get_embedding_dimension(self) -> int:
        """Return the size of the sentence embedding."""
        return self.embedding_dimension

    def forward(self, features: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        """Set `features["sentence_embedding"]` to fp32 embeddings [batch_size, embedding_dimension]."""
        embeddings = self._pool_tokens(features).float()
        # GradCache pools each mini-batch, and then applies the head to the whole batch.
        if not features.get("pool_only"):
            embeddings = self.apply_head(embeddings, features.get("valid_mask"))
        features["sentence_embedding"] = embeddings
        return features

    def apply_head(self, embeddings: Tensor, valid_mask: Tensor | None) -> Tensor:
        """Apply the projection head in fp32, if it is active in the current mode.

        Args:
            embeddings: Pooled embeddings [sentence_count, dimension]. If there are twice as many rows as in
                `valid_mask`, the second half holds each sentence's empty template, which is subtracted.
            valid_mask: A boolean mask [sentence_count] that is false for each missing hard negative, or None.

        Returns:
            Embeddings [sentence_count, dimension].
        """
        if valid_mask is not None and len(embeddings) == 2 * len(valid_mask):
            sentence_count = len(valid_mask)
            embeddings = embeddings[:sentence_count] - embeddings[sentence_count:]
        if self.projector is None or not (self.training or self.mode == "cls_mlp_keep"):
            return embeddings
        with torch.autocast(embeddings.device.type, enabled=False):
            return self.projector(embeddings, valid_mask)

    def _pool_tokens(self, features: dict[str, Any]) -> Tensor:
        if self.mode == "own":
            return features["sentence_embedding"][:, : self.embedding_dimension]  # applies the model's `truncate_dim`
        token_embeddings = features["token_embeddings"]
        if self.mode == "first_last":
            layer_embeddings = features["all_layer_embeddings"]
            token_embeddings = (layer_embeddings[1] + layer_embeddings[-1]) / 2
        if self.mode == "mask" and token_embeddings.shape[1] > 1:  # the packed path passes only the mask token
            token_embeddings = token_embeddings.roll(self.tokens_after_mask, dims=1)
        return self.pooling({**features, "token_embeddings": token_embeddings})["sentence_embedding"]

    def to_stock_modules(self) -> list[Module]:
        """Return sentence-transformers modules that are equivalent to this module at inference."""
        dimension = self.embedding_dimension
        if self.mode == "first_last":
            layer_weights = torch.zeros(self.layer_count)
            layer_weights[[0, -1]] = 1
            layer_pooling = WeightedLayerPooling(dimension, self.layer_count, 1, torch.nn.Parameter(layer_weights))
            return [layer_pooling, self.pooling]
        if self.mode == "mask":
            # A convolution that is the identity at its first tap shifts the mask's hidden state to the last token.
            convolution = CNN(dimension, dimension, [2 * self.tokens_after_mask + 1])
            with torch.no_grad():
                convolution.convs[0].bias.zero_()
                convolution.convs[0].weight.zero_()
                convolution.convs[0].weight[:, :, 0] = torch.eye(dimension)
            return [convolution, self.pooling]
        if isinstance(self.projector, MlpHead) and self.mode == "cls_mlp_keep":
            linear = self.projector.linear
            dense = Dense(dimension, dimension, init_weight=linear.weight.data, init_bias=linear.bias.data)
            return [self.pooling, dense]
        return [] if self.mode == "own" else [self.pooling]


def is_embedding_transform(module: Any) -> bool:
    """Return whether `module` is a stock `Dense` or `Normalize` that reads and writes only the sentence embedding."""
    is_stock = type(module) in (Dense, Normalize)
    return is_stock and module.module_input_name == module.module_output_name == "sentence_embedding"


def find_module(model: torch.nn.Module, module_type: type[Any]) -> Any:
    """Find a direct child module by type.

    Args:
        model: A model, which may be wrapped in `DistributedDataParallel`.
        module_type: The class to match, including its subclasses.

    Returns:
        The first matching module, or None.
    """
    unwrapped_model = getattr(model, "module", model)
    return next((module for module in unwrapped_model.children() if isinstance(module, module_type)), None)
