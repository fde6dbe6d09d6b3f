"""The routes: OpenAI's embeddings API, search, classification and the health check."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sentence_transformers import SentenceTransformer

from simcse_st.choices import Precision
from simcse_st.errors import SimCSEError
from simcse_st.retrieval.index import Index
from simcse_st.retrieval.ranking import Hit, SearchMode
from simcse_st.retrieval.routing import Classifier
from simcse_st.server.admission import HEALTH_PATH, AdmissionMiddleware
from simcse_st.server.batching import RequestBatcher
from simcse_st.server.embedder import TextEmbedder
from simcse_st.server.responses import create_error_response, create_json_response
from simcse_st.server.schemas import MAX_BODY_BYTES, ClassifyRequest, EmbeddingsRequest, SearchRequest
from simcse_st.similarity import normalize_embeddings

_MAX_FIELD_NAME_LENGTH = 100


@dataclass(frozen=True)
class _SearchFunction:
    """A batch function that compares by value, so that searches with equal options share a batch."""

    index: Index
    top_k: int
    mode: SearchMode | None
    where: list[str]
    passages: bool

    def __call__(self, queries: list[str]) -> list[list[Hit]]:
        return self.index.search_many(queries, self.top_k, mode=self.mode, where=self.where, passages=self.passages)


def create_application(
    model: SentenceTransformer,
    model_name: str,
    *,
    precision: Precision,
    index: Index | None,
    classifier: Classifier | None,
    api_key: str | None,
) -> FastAPI:
    """Create the ASGI application. It encodes one text, so that an unusable model fails before the first request.

    Args:
        model: The model of `/v1/embeddings`.
        model_name: Its name in responses.
        precision: The precision of `/v1/embeddings`.
        index: The index of `/search`, if any.
        classifier: The classifier of `/classify`, if any.
        api_key: The required bearer token, if any.

    Returns:
        The application.
    """
    batcher = RequestBatcher()
    embedders = {role: TextEmbedder(model, precision, role) for role in (None, "query", "document")}
    dimension = len(embedders[None](["Ready?"])[0].embedding)
    application = FastAPI(openapi_url=None, max_body_size=MAX_BODY_BYTES)
    application.add_middleware(AdmissionMiddleware, api_key=api_key)
    application.add_exception_handler(RequestValidationError, _handle_validation_error)
    application.add_exception_handler(SimCSEError, _handle_input_error)

    @application.get(HEALTH_PATH)
    async def get_health() -> Response:
        return create_json_response({"status": "ok"})

    @application.get("/v1/models")
    async def list_models() -> Response:
        entry = {"id": model_name, "object": "model", "created": 0, "owned_by": "simcse-st"}
        return create_json_response({"object": "list", "data": [entry]})

    @application.post("/v1/embeddings")
    async def create_embeddings(request: EmbeddingsRequest) -> Response:
        if request.dimensions is not None and request.dimensions > dimension:
            raise SimCSEError(f"dimensions={request.dimensions} exceeds the model's dimension, {dimension}")
        results = await batcher.submit_texts(embedders[request.role], request.input)
        embeddings = np.stack([result.embedding[: request.dimensions] for result in results])
        if model.similarity_fn_name == "cosine":  # clients of OpenAI's API assume unit length
            embeddings = normalize_embeddings(embeddings)
        data = [
            {"object": "embedding", "index": row, "embedding": _format_embedding(embedding, request.encoding_format)}
            for row, embedding in enumerate(embeddings)
        ]
        token_count = sum(result.token_count for result in results)
        truncated_count = sum(result.is_truncated for result in results)
        usage = {"prompt_tokens": token_count, "total_tokens": token_count, "truncated_inputs": truncated_count}
        return create_json_response({"object": "list", "data": data, "model": model_name, "usage": usage})

    @application.post("/search")
    async def search_index(request: SearchRequest) -> Response:
        if index is None:
            return create_error_response(404, "/search requires a server that was started with --index")
        search_function = _SearchFunction(index, request.top_k, request.mode, request.where, request.passages)
        (hits,) = await batcher.submit_texts(search_function, [request.query])
        return create_json_response({"hits": hits})

    @application.post("/classify")
    async def classify_texts(request: ClassifyRequest) -> Response:
        if classifier is None:
            return create_error_response(404, "/classify requires a server that was started with --examples")
        return create_json_response({"predictions": await batcher.submit_texts(classifier.predict, request.input)})

    return application


def _format_embedding(embedding: np.ndarray, encoding_format: str | None) -> str | list[float]:
    if encoding_format == "base64":
        return base64.b64encode(embedding.astype("<f4").tobytes()).decode()
    return embedding.tolist()


async def _handle_validation_error(request: Request, error: Any) -> Response:
    """Name the first invalid field. FastAPI's default response would echo the whole input."""
    first_error = error.errors()[0]
    field_name = ".".join(map(str, first_error["loc"]))[:_MAX_FIELD_NAME_LENGTH]
    is_json = "json" in request.headers.get("content-type", "")
    message = f"{field_name}: {first_error['msg']}" if is_json else "Content-Type must be application/json"
    return create_error_response(400, message)


async def _handle_input_error(request: Request, error: Exception) -> Response:
    return create_error_response(400, str(error))
