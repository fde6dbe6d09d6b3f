"""Two-tower models, whose towers share no parameters and are selected by a sentence-transformers `Router`."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, InputModule, Module, Normalize, Router, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from simcse_st.errors import SimCSEError


class VectorInput(InputModule):
    """The input module of a tower that takes feature vectors. sentence-transformers has no equivalent.

    Args:
        features: The length of each input vector.
    """

    config_keys: ClassVar = ["features"]
    save_in_root = False

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features

    def preprocess(self, inputs: Sequence[Any], prompt: str | None = None, **kwargs: Any) -> dict[str, Any]:
        """Convert `inputs` [batch_size, features] to a float32 `sentence_embedding`. `prompt` is ignored."""
        requirement = f"this tower requires numeric vectors of length {self.features}"
        if isinstance(inputs[0], str):
            raise SimCSEError(f"{requirement}, but got text")
        input_shape = np.shape(inputs)[1:]
        if input_shape != (self.features,):
            raise SimCSEError(f"{requirement}, but each input has shape {input_shape}")
        return {"sentence_embedding": torch.from_numpy(np.array(inputs, dtype=np.float32))}

    def forward(self, features: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        """Return `features` unchanged."""
        return features

    def get_embedding_dimension(self) -> int:
        """Return the length of each input vector."""
        return self.features

    def save(self, output_path: str, *args: Any, **kwargs: Any) -> None:
        """Write the config to the directory `output_path`. The module has no weights."""
        self.save_config(output_path)


def build_encoder_tower(encoder: Transformer, dimension: int) -> list[Module]:
    """Return the modules of a tower: a text or image `encoder`, mean pooling and a linear projection to `dimension`."""
    hidden_size = encoder.get_embedding_dimension()
    return [encoder, Pooling(hidden_size, "mean"), Dense(hidden_size, dimension, bias=False, activation_function=None)]


def build_vector_tower(feature_count: int, dimension: int, hidden_size: int | None = None) -> list[Module]:
    """Return the modules of a tower that is an MLP with one hidden layer.

    Args:
        feature_count: The length of each input vector.
        dimension: The size of the output embedding.
        hidden_size: The size of the hidden layer. The default is `2 * dimension`.
    """
    hidden_size = hidden_size or 2 * dimension
    return [
        VectorInput(feature_count),
        Dense(feature_count, hidden_size, activation_function=torch.nn.ReLU()),
        Dense(hidden_size, dimension, activation_function=None),
    ]


def build_two_tower_model(towers: dict[str, list[Module]], device: str | None = None) -> SentenceTransformer:
    """Combine two towers into one model with normalized embeddings.

    Args:
        towers: The modules of each route: `image` and `text`, or `query` and `document`. The last is the default.
        device: The model's device, or None to select one automatically.
    """
    router = Router(towers, default_route=list(towers)[-1])
    return SentenceTransformer(modules=[router, Normalize()], device=device)


def build_query_document_model(
    query_model: SentenceTransformer, document_model: SentenceTransformer
) -> SentenceTransformer:
    """Combine two text models into one with the settings of `query_model`. Its `encode` uses `document_model`."""
    router = Router.for_query_document(list(query_model), list(document_model))
    return copy_with_modules(query_model, [router])


def is_query_document_model(model: SentenceTransformer) -> bool:
    """Return whether `model` has the structure that `build_query_document_model` gives: two complete text encoders."""
    router = model[0]
    if len(model) > 1 or not isinstance(router, Router) or router.route_mappings:
        return False
    is_text_encoder = all(
        isinstance(tower[0], Transformer) and "text" in tower[0].modalities for tower in router.sub_modules.values()
    )
    return is_text_encoder and set(router.sub_modules) == {"query", "document"}


def extract_tower(model: SentenceTransformer, role: str) -> SentenceTransformer:
    """Return the "query" or "document" encoder of a query-document model as a plain model, and any other unchanged."""
    return copy_with_modules(model, model[0].sub_modules[role]) if is_query_document_model(model) else model


def copy_with_modules(model: SentenceTransformer, modules: Iterable[Module]) -> SentenceTransformer:
    """Return a shallow copy of `model` that consists of `modules`."""
    model_copy = copy.copy(model)
    model_copy._modules = {str(index): module for index, module in enumerate(modules)}
    if model_copy[0] is not model[0]:
        model_copy.module_kwargs = {}
    # Drop the autocast wrapper that accelerate bound to the original model's forward.
    vars(model_copy).pop("forward", None)
    return model_copy


def get_route_names(model: SentenceTransformer) -> tuple[str, str]:
    """Return the two `task` values that select the model's towers, or its prompts if it has one tower."""
    route_names = list(model[0].sub_modules) if isinstance(model[0], Router) else []
    return ("image", "text") if "image" in route_names else ("query", "document")


def get_text_route(model: SentenceTransformer, role: str) -> str:
    """Return the `task` for encoding a text whose `role` is "query" or "document"."""
    return "text" if "text" in get_route_names(model) else role


def get_image_route(model: SentenceTransformer) -> str | None:
    """Return the `task` for encoding images, or None if the model has no separate image tower.

    Raises:
        SimCSEError: If the model does not support images.
    """
    if "image" not in model.modalities:
        raise SimCSEError(
            f"the model does not support images (modalities={model.modalities}); train one with the clip recipe"
        )
    return "image" if "image" in get_route_names(model) else None


def set_image_size(encoder: Transformer, image_size: int) -> None:
    """Configure the processor of an image `encoder` in place to output `image_size` x `image_size` pixels."""
    processor = encoder.processor
    if processor.size.get("shortest_edge"):
        processor.size = type(processor.size)(shortest_edge=image_size)
    else:
        processor.size = type(processor.size)(height=image_size, width=image_size)
    if getattr(processor, "crop_size", None):
        processor.crop_size = type(processor.crop_size)(height=image_size, width=image_size)
