"""The `serve` command."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from simcse_st.choices import Precision, StockPooling, Threshold
from simcse_st.commands.arguments import Location, Model, Positional
from simcse_st.errors import SimCSEError
from simcse_st.hub.scope import enter_hub_scope
from simcse_st.models.options import LoadOptions
from simcse_st.storage.paths import redact_local_path

logger = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_SECONDS = 30


def serve(
    model: Positional[Model],
    *,
    index: Location | None = None,
    examples: Location | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    threshold: Threshold = "auto",
    example_columns: Sequence[str] = (),
    encoding: str | None = None,
    query_prompt: str | None = None,
    document_prompt: str | None = None,
    pooling: StockPooling | None = None,
    precision: Precision = "fp32",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> None:
    """Serve OpenAI-compatible embeddings, search and classification over HTTP. It runs until it is interrupted.

    Args:
        model: A run directory, a model directory or a Hub model id.
        index: An index that was built with this model, for /search. Its prompts and pooling apply to every route.
        examples: A file or Hub dataset of texts with their labels, for /classify.
        host: The address to listen on. Any but loopback requires an API key.
        port: The port to listen on, or 0 for any free one.
        api_key: The bearer token that requests must send. Prefer SIMCSE_ST_API_KEY, since other users can see a flag.
        threshold: /classify gives no label below this score: a number, none, or auto to calibrate it.
        example_columns: The examples' columns, as TEXT LABEL, if they are not detected by name.
        encoding: The examples' character encoding, if it is not detected correctly.
        query_prompt: The prefix of each query, such as 'query: ' for e5.
        document_prompt: The prefix of each document, such as 'passage: '.
        pooling: Override the model's pooling mode.
        precision: The precision of /v1/embeddings. auto is half precision where that is fast.
        trust_remote_code: Allow the model's custom code to run.
        allow_pickle: Load weights that are stored as a pickle.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn"))):
        raise SimCSEError("serve requires the serve extra: pip install '.[serve]' in a checkout of simcse_st")
    if examples is None and threshold != "auto":
        raise SimCSEError(f"--threshold {threshold} requires --examples")
    import uvicorn

    from simcse_st.server.listener import format_url, open_listener, resolve_api_key

    api_key = resolve_api_key(api_key)
    # The socket is bound first, so that a port in use is reported before the model is loaded.
    with open_listener(host, port, has_api_key=api_key is not None) as listener:
        from simcse_st.models.loading import load_model
        from simcse_st.retrieval.index import Index
        from simcse_st.retrieval.routing import Classifier
        from simcse_st.server.application import create_application

        options: dict[str, Any] = {
            "query_prompt": query_prompt,
            "document_prompt": document_prompt,
            "pooling": pooling,
            "trust_remote_code": trust_remote_code,
            "allow_pickle": allow_pickle,
        }
        search_index = None
        classifier = None
        with enter_hub_scope():
            if index is None:
                loaded_model = load_model(model, LoadOptions(**options))
            else:
                search_index = Index(index, model, **options)
                search_index.search("Ready?")  # verifies that the index exists, and was built with this model
                loaded_model = search_index.model
            if examples is not None:
                classifier = Classifier(
                    loaded_model, examples, threshold=threshold, columns=example_columns, encoding=encoding
                )
        model_name = redact_local_path(str(model)) if isinstance(model, str | Path) else "model"
        application = create_application(
            loaded_model, model_name, precision=precision, index=search_index, classifier=classifier, api_key=api_key
        )
        config = uvicorn.Config(
            application, log_config=None, access_log=False, timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS
        )
        logger.info("Serving %s at %s", model_name, format_url(listener))
        with _exit_on_sigterm():
            uvicorn.Server(config).run([listener])


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """After a graceful shutdown, uvicorn raises its signal again. SIGTERM would then skip Python's exit handlers."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
