"""`serve` on loopback, through the `openai` client and plain HTTP."""

import http.client
import json
import queue
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import openai
import pytest
import uvicorn
from factories import SENTENCES, write_jsonl
from sentence_transformers import SentenceTransformer

from simcse_st import Classifier, Index, SimCSEError, serve
from simcse_st.cli.main import main
from simcse_st.server import admission, schemas
from simcse_st.server.listener import API_KEY_VARIABLE

API_KEY = "test-key"
PROMPTS = {"query_prompt": "the dog ", "document_prompt": "a man "}
EXAMPLES = [(f"{word} {word} {word} {word} {number}", word) for word in ("train", "water") for number in range(8)]


@contextmanager
def run_server(model, **options):
    """Run `serve` in a thread, and yield its port."""
    started_servers = queue.Queue()

    class ObservedServer(uvicorn.Server):
        def run(self, sockets):
            started_servers.put((self, sockets[0].getsockname()[1]))
            super().run(sockets)

    with ThreadPoolExecutor(1) as executor:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(uvicorn, "Server", ObservedServer)
            patch.delenv(API_KEY_VARIABLE, raising=False)
            future = executor.submit(serve, model, port=0, **options)
            future.add_done_callback(lambda _: started_servers.put(None))
            server, port = started_servers.get() or future.result()
        try:
            yield port
        finally:
            server.should_exit = True
        future.result()


def send_request(port, path, body=None, **headers):
    """Return the status and the body of the response. A `body` of bytes is sent as it is."""
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"} | headers
    payload = body if body is None or isinstance(body, bytes) else json.dumps(body)
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, payload, headers)
        response = connection.getresponse()
        content = response.read()
    return response.status, json.loads(content) if content.startswith(b"{") else content


@pytest.fixture(scope="module")
def model(encoder_paths):
    return SentenceTransformer(encoder_paths["learner"], device="cpu")


@pytest.fixture(scope="module")
def index(encoder_paths, tmp_path_factory):
    index = Index(tmp_path_factory.mktemp("index"), encoder_paths["learner"], **PROMPTS)
    index.add(SENTENCES[:20], fields=[{"team": team} for team in "ab" * 10])
    return index


@pytest.fixture(scope="module")
def port(encoder_paths, index, tmp_path_factory):
    """A server with an API key, an index that has prompts, and examples."""
    rows = [{"text": text, "label": label} for text, label in EXAMPLES]
    examples = write_jsonl(tmp_path_factory.mktemp("examples") / "examples.jsonl", rows)
    with run_server(encoder_paths["learner"], index=index.directory, examples=examples, api_key=API_KEY) as port:
        yield port


@pytest.fixture(scope="module")
def keyless_port(model):
    with run_server(model) as port:
        yield port


@pytest.fixture(scope="module")
def client(port):
    http_client = openai.DefaultHttpxClient(trust_env=False)  # a proxy must not receive the requests
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=API_KEY, http_client=http_client) as client:
        yield client


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ({"model": "any"}, "the dog "),  # the client asks for base64, and the query prompt is also the default one
        ({"model": "any:query", "encoding_format": "float"}, "the dog "),
        ({"model": "any:document", "dimensions": 8}, "a man "),
    ],
)
def test_embeddings_match_stock_encode(client, model, options, prompt):
    texts = [*SENTENCES[:70], "water " * 1000]
    response = client.embeddings.create(input=texts, **options)
    expected = model.encode(texts, prompt=prompt, normalize_embeddings=True, truncate_dim=options.get("dimensions"))
    np.testing.assert_allclose([item.embedding for item in response.data], expected, atol=1e-5)
    assert [item.index for item in response.data] == list(range(len(texts)))
    assert response.usage.prompt_tokens == model.preprocess(texts, prompt=prompt)["attention_mask"].sum()
    assert response.usage.truncated_inputs == 1
    assert [entry.id for entry in client.models.list()] == [response.model] == ["toy-learner"]


def test_concurrent_clients_get_their_own_embeddings(client, model):
    def request_embedding(text):
        return client.embeddings.create(input=text, model="any:document").data[0].embedding

    with ThreadPoolExecutor(32) as executor:
        embeddings = list(executor.map(request_embedding, SENTENCES[:64]))
    expected = model.encode(SENTENCES[:64], prompt="a man ", normalize_embeddings=True)
    np.testing.assert_allclose(embeddings, expected, atol=1e-5)


def test_search_and_classify_match_the_library(port, index):
    request = {"query": SENTENCES[3], "top_k": 3, "where": ["team=b"], "passages": True}
    expected_hits = [hit | {"score": pytest.approx(hit["score"], abs=1e-3)} for hit in index.search(**request)]
    assert send_request(port, "/search", request) == (200, {"hits": expected_hits})
    texts = [EXAMPLES[0][0], SENTENCES[0], __file__]
    _, body = send_request(port, "/classify", {"input": texts})
    assert [prediction["label"] for prediction in body["predictions"]] == ["train", None, None]
    for prediction, expected in zip(body["predictions"], Classifier(index.model, EXAMPLES).predict(texts), strict=True):
        assert prediction["scores"] == pytest.approx(expected["scores"], abs=1e-5)


INVALID_REQUESTS = [
    ("/v1/embeddings", b'{"input": ', "JSON"),
    ("/v1/embeddings", {}, "input: Field required"),
    ("/v1/embeddings", {"input": []}, "at least 1 item"),
    ("/v1/embeddings", {"input": ["a", None]}, "input.1"),
    ("/v1/embeddings", {"input": "\ud800"}, "input.0"),
    ("/v1/embeddings", {"input": [[1, 2]]}, "token ids"),
    ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048"),
    ("/v1/embeddings", {"input": "a" * 100_001}, "at most 100000"),
    ("/v1/embeddings", {"input": "a", "dimensions": 9999}, "dimensions=9999"),
    ("/search", {"query": " "}, "blank"),
    ("/search", {"query": "a", "top_k": 101}, "top_k"),
    ("/search", {"query": "a", "where": ["city=Oslo"]}, "city"),
    ("/search", {"query": "a", "reranker": "model-directory"}, "reranker"),
    ("/classify", {"input": "a", "examples": "labels.csv"}, "examples"),
]


@pytest.mark.parametrize(("path", "body", "message"), INVALID_REQUESTS)
def test_invalid_request_gets_a_short_400(port, path, body, message):
    status, response = send_request(port, path, body)
    assert status == 400
    assert message in response["error"]["message"][:300]


def test_oversized_body_is_refused_before_it_is_sent(port):
    status, _ = send_request(port, "/v1/embeddings", b"", **{"Content-Length": str(schemas.MAX_BODY_BYTES + 1)})
    assert status == 413


def test_api_key_is_required_except_for_health(client, port):
    with pytest.raises(openai.AuthenticationError, match="API key"):
        client.with_options(api_key="wrong").embeddings.create(input="a", model="any")
    assert send_request(port, "/search", {"query": "a"}, Authorization="")[0] == 401
    assert send_request(port, "/health", Authorization="") == (200, {"status": "ok"})


def test_server_without_api_key_requires_loopback_host_and_json(keyless_port):
    for headers, expected_status in [
        ({}, 200),
        ({"Host": "localhost:80"}, 200),
        ({"Host": "[::1]:80"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Content-Type": "text/plain"}, 400),
    ]:
        assert send_request(keyless_port, "/v1/embeddings", {"input": "a"}, **headers)[0] == expected_status
    assert send_request(keyless_port, "/search", {"query": "a"})[0] == 404
    assert send_request(keyless_port, "/classify", {"input": "a"})[0] == 404


def test_excess_request_gets_429_until_another_finishes(port, monkeypatch):
    search_started = threading.Event()
    search_released = threading.Event()

    def block_search(self, queries, *args, **kwargs):
        search_started.set()
        search_released.wait(60)
        return [[] for _ in queries]

    monkeypatch.setattr(Index, "search_many", block_search)
    monkeypatch.setattr(admission, "MAX_ACTIVE_REQUEST_COUNT", 1)
    with ThreadPoolExecutor(1) as executor:
        search = executor.submit(send_request, port, "/search", {"query": "a"})
        assert search_started.wait(60)
        statuses = [send_request(port, path)[0] for path in ("/v1/models", "/health")]
        search_released.set()
    assert [*statuses, search.result()[0], send_request(port, "/v1/models")[0]] == [429, 200, 200, 200]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "--host 0.0.0.0 is not loopback"),
        (["--api-key", ""], "not empty"),
        (["--port", "70000"], "--port 70000"),
        (["--threshold", "0.5"], "requires --examples"),
        (["--port", "0", "--index", "no-index"], "not an index"),
    ],
)
def test_main_serve_rejects_invalid_flags(monkeypatch, capsys, flags, message):
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    assert main(["serve", "unused-model", *flags]) == 1
    assert message in capsys.readouterr().err


def test_serve_rejects_used_port_other_model_and_missing_extra(encoder_paths, index, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(SimCSEError, match="cannot listen"):
        serve("unused-model", port=listener.getsockname()[1])
    with pytest.raises(SimCSEError, match="another model"):
        serve(encoder_paths["bert"], index=index.directory, port=0)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    with pytest.raises(SimCSEError, match=r"pip install '\.\[serve\]'"):
        serve("unused-model")
