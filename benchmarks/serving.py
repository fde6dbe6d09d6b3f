"""Load-test `serve` on loopback, against stock `encode` behind a plain FastAPI route. It requires Linux.

Each client sends one Banking77 text per request, and every response is compared with stock `encode`. The clients run
on the same machine, as minimal HTTP clients, so that they take little of its CPU.

    python benchmarks/serving.py DATA_DIRECTORY
"""

import argparse
import asyncio
import base64
import json
import multiprocessing
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI
from intents import BASE_MODEL, read_dataset
from sentence_transformers import SentenceTransformer

import simcse_st

HOST = "127.0.0.1"
CLIENT_COUNT = 32
TEXT_COUNT = 512
WARMUP_SECONDS = 5
INVALID_BODIES = {
    "malformed JSON": b'{"input": ',
    "100,000 inputs": json.dumps({"input": ["a"] * 100_000}).encode(),
    "a text of 1 MB": json.dumps({"input": "a" * 10**6}).encode(),
    "a body of 5 MB": b" " * 5 * 10**6,
}

type Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def run_our_server(port: int) -> None:
    simcse_st.serve(BASE_MODEL, port=port)


def run_stock_server(port: int) -> None:
    model = SentenceTransformer(BASE_MODEL)
    application = FastAPI()

    @application.post("/v1/embeddings")
    def create_embeddings(request: dict[str, Any]) -> dict[str, Any]:
        embedding = model.encode(request["input"], show_progress_bar=False)
        return {"data": [{"embedding": base64.b64encode(embedding.tobytes()).decode()}]}

    uvicorn.run(application, host=HOST, port=port, log_level="warning")


@contextmanager
def start_server(run_server: Callable[[int], None]) -> Iterator[tuple[int, int]]:
    """Yield the port and the process id of a server that accepts connections."""
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    process = multiprocessing.get_context("spawn").Process(target=run_server, args=(port,))
    process.start()
    try:
        while process.is_alive() and not accepts_connections(port):
            time.sleep(0.2)
        assert process.pid is not None
        yield port, process.pid
    finally:
        process.terminate()
        process.join()


def accepts_connections(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0


def read_memory_mib(process_id: int) -> float:
    return int(Path(f"/proc/{process_id}/status").read_text().partition("VmRSS:")[2].split()[0]) / 2**10


async def post_body(connection: Connection, body: bytes) -> tuple[int, bytes]:
    reader, writer = connection
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    headers = (await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 120)).lower()
    content_length = int(headers.partition(b"content-length:")[2].split()[0])
    return int(headers.split()[1]), await reader.readexactly(content_length)


async def run_clients(port: int, expected: dict[str, np.ndarray], seconds: float) -> dict[str, float]:
    """Send requests for `seconds`. A lost response raises a timeout or a connection error."""
    texts = cycle(expected)
    latencies = []
    failures = []
    start = time.perf_counter()

    async def run_client() -> None:
        connection = await asyncio.open_connection(HOST, port)
        while (request_start := time.perf_counter()) < start + seconds:
            text = next(texts)
            request = json.dumps({"input": text, "encoding_format": "base64"}).encode()
            status, body = await post_body(connection, request)
            latencies.append(time.perf_counter() - request_start)
            failures.append(status != 200 or np.abs(decode_embedding(body) - expected[text]).max() > 1e-4)
        connection[1].close()

    await asyncio.gather(*(run_client() for _ in range(CLIENT_COUNT)))
    return {
        "requests": len(latencies),
        "wrong or failed": sum(failures),
        "requests/s": len(latencies) / (time.perf_counter() - start),
        "median ms": 1000 * float(np.median(latencies)),
        "99th percentile ms": 1000 * float(np.quantile(latencies, 0.99)),
    }


def decode_embedding(body: bytes) -> np.ndarray:
    return np.frombuffer(base64.b64decode(json.loads(body)["data"][0]["embedding"]), "<f4")


async def measure_load(port: int, process_id: int, expected: dict[str, np.ndarray], seconds: float) -> float:
    await run_clients(port, expected, WARMUP_SECONDS)
    clients = asyncio.create_task(run_clients(port, expected, seconds))
    memory_samples = []
    while not clients.done():
        memory_samples.append(round(read_memory_mib(process_id)))
        await asyncio.wait([clients], timeout=seconds / 6)
    results = clients.result()
    print(", ".join(f"{name}: {value:.0f}" for name, value in results.items()), f"\nMiB over time: {memory_samples}")
    return results["requests/s"]


async def time_invalid_requests(port: int) -> None:
    for name, body in INVALID_BODIES.items():
        connection = await asyncio.open_connection(HOST, port)
        start = time.perf_counter()
        status, _ = await post_body(connection, body)
        print(f"{name}: status {status} in {1000 * (time.perf_counter() - start):.0f} ms")
        connection[1].transport.abort()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    texts = list(read_dataset(arguments.data_directory, "banking77")[1].text[:TEXT_COUNT])
    expected = dict(zip(texts, SentenceTransformer(BASE_MODEL).encode(texts), strict=True))
    with start_server(run_our_server) as (port, process_id):
        print("simcse-st serve", flush=True)
        throughput = asyncio.run(measure_load(port, process_id, expected, arguments.seconds))
        asyncio.run(time_invalid_requests(port))
    with start_server(run_stock_server) as (port, process_id):
        print("stock encode", flush=True)
        stock_throughput = asyncio.run(measure_load(port, process_id, expected, arguments.seconds))
    print(f"throughput ratio: {throughput / stock_throughput:.2f}")


if __name__ == "__main__":
    main()
