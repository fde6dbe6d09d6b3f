"""Create the `Encoder` of a sentence-transformers model."""

from sentence_transformers import SentenceTransformer

from simcse_st.choices import Precision
from simcse_st.encoding.bulk_encoder import BulkEncoder
from simcse_st.encoding.protocol import Encoder
from simcse_st.modules.towers import extract_tower, get_image_route, get_text_route


class TorchModel:
    """The `EmbeddingModel` of a sentence-transformers model."""

    def __init__(self, model: SentenceTransformer) -> None:
        self._model = model
        self.similarity_fn_name = model.similarity_fn_name

    def create_encoder(self, *, role: str, are_images: bool = False) -> Encoder:
        """Call `create_torch_encoder` in fp32."""
        return create_torch_encoder(self._model, "fp32", role=role, are_images=are_images)


def create_torch_encoder(
    model: SentenceTransformer, precision: Precision, *, role: str | None, are_images: bool = False
) -> Encoder:
    """Create an encoder that uses the model's tower and prompt for one kind of input.

    Args:
        model: The loaded model.
        precision: The precision of the forward pass.
        role: "query" or "document" for texts, or None for the model's default route and prompt.
        are_images: Whether the inputs are images, which have no role.

    Returns:
        The encoder.
    """
    if are_images:
        return BulkEncoder(model, precision, get_image_route(model))
    if role is None:
        return BulkEncoder(model, precision)
    # A Router cannot be packed, but each of its towers can.
    return BulkEncoder(extract_tower(model, role), precision, get_text_route(model, role))
