"""Reorder hits with a cross-encoder."""

from pathlib import Path
from typing import Any

from sentence_transformers import CrossEncoder
from transformers import AutoConfig

from simcse_st.errors import SimCSEError
from simcse_st.models.loading import load_checkpoint
from simcse_st.models.options import DEFAULT_OPTIONS, LoadOptions
from simcse_st.retrieval.ranking import Hit


def load_reranker(
    source: str | Path | CrossEncoder, options: LoadOptions = DEFAULT_OPTIONS, flag: str = "--reranker"
) -> CrossEncoder:
    """Load a cross-encoder that has a trained head with one output.

    Args:
        source: A model directory or a Hub model id. A loaded model is returned unchanged.
        options: The permissions for remote code and pickles.
        flag: The flag that gave `source`, for error messages.

    Returns:
        The cross-encoder, on the best available device.
    """
    if not isinstance(source, str | Path):
        return source
    unsupported_error = SimCSEError(
        f"{flag} {source} is not a cross-encoder with one output: "
        "use a model such as cross-encoder/ms-marco-MiniLM-L6-v2"
    )

    def create_cross_encoder(directory: Path, model_kwargs: dict[str, Any]) -> CrossEncoder:
        # sentence-transformers would give any other encoder a randomly initialized head, and so a random order.
        config = AutoConfig.from_pretrained(directory, trust_remote_code=options.trust_remote_code)
        architectures = config.architectures or []
        if not any(name.endswith(("ForSequenceClassification", "ForCausalLM")) for name in architectures):
            raise unsupported_error
        return CrossEncoder(
            str(directory), device="cpu", trust_remote_code=options.trust_remote_code, model_kwargs=model_kwargs
        )

    reranker = load_checkpoint(source, create_cross_encoder, options)
    if reranker.num_labels != 1:
        raise unsupported_error
    return reranker.to(reranker.get_device_name())


def rerank_hits(reranker: CrossEncoder, query: str, hits: list[Hit]) -> list[Hit]:
    """Return copies of `hits` with the reranker's score for `query` and each passage, best first."""
    scores = reranker.predict([(query, hit["passage"]) for hit in hits], batch_size=8, show_progress_bar=False)
    rescored_hits: list[Hit] = [hit | {"score": float(score)} for hit, score in zip(hits, scores, strict=True)]
    return sorted(rescored_hits, key=lambda hit: -hit["score"])
