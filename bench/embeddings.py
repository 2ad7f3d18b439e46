"""Measures what the gateway adds to 1,000 embeddings of 1,536 dimensions.

    python -m bench.embeddings [--rounds 21]

"Added" is the median time through the gateway minus that of a direct request. "Stall" is the
median, over the rounds, of the slowest `/healthz` response during a request. It fails if base64
adds more than `MAX_ADDED_MS`.
"""

import argparse
import base64
import json
import random
import statistics
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from bench import servers
from bench.harness import BenchError, ServerProcess, configure_load_generator
from bench.table import Table

MAX_ADDED_MS = 20
INPUT_COUNT, DIMENSION_COUNT = 1000, 1536
INPUT_TEXT = "A passage of a document, about as long as a sentence or two of it would be. " * 2


def build_response_body(encoding: str) -> bytes:
    """Indented, as OpenAI's is."""
    generator = random.Random(0)
    values = [round(generator.gauss(0, 0.03), 9) for _ in range(DIMENSION_COUNT)]
    packed = base64.b64encode(struct.pack(f"<{DIMENSION_COUNT}f", *values)).decode()
    vector = json.dumps(packed if encoding == "base64" else values, indent=8)
    items = (f'{{"index": {index}, "embedding": {vector}}}' for index in range(INPUT_COUNT))
    return f'{{"data": [{",".join(items)}], "usage": {{"prompt_tokens": 30000}}}}'.encode()


class EmbeddingHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    response_body = b""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.send_header("content-length", str(len(self.response_body)))
        self.end_headers()
        self.wfile.write(self.response_body)


def measure_request_ms(connection: HTTPConnection, path: str, body: bytes | None = None) -> float:
    started = time.perf_counter()
    connection.request("POST" if body else "GET", path, body)
    response = connection.getresponse()
    content = response.read()
    if response.status != 200:
        raise BenchError(f"HTTP {response.status}: {content[:300]!r}")
    return (time.perf_counter() - started) * 1e3


def measure_stall_ms(connection: HTTPConnection, body: bytes) -> float:
    with (
        ThreadPoolExecutor(1) as executor,
        closing(HTTPConnection(connection.host, connection.port)) as probe,
    ):
        stalls = [measure_request_ms(probe, "/healthz")]
        request = executor.submit(measure_request_ms, connection, "/v1/embeddings", body)
        while not request.done():
            stalls.append(measure_request_ms(probe, "/healthz"))
            time.sleep(0.001)
        request.result()
    return max(stalls)


def measure_encoding(
    gateway: ServerProcess, upstream_port: int, encoding: str, rounds: int
) -> list[float]:
    """Returns the added time, the gateway's CPU time and the stall, in milliseconds."""
    EmbeddingHandler.response_body = build_response_body(encoding)
    fields = {"model": "bench/embed", "input": [INPUT_TEXT] * INPUT_COUNT}
    body, runs = json.dumps(fields | {"encoding_format": encoding}).encode(), []
    with (
        closing(HTTPConnection("127.0.0.1", upstream_port)) as direct,
        closing(HTTPConnection("127.0.0.1", gateway.port)) as proxied,
    ):
        for _ in range(rounds):
            direct_ms = measure_request_ms(direct, "/v1/embeddings", body)
            cpu_before = gateway.read_cpu_seconds()
            proxied_ms = measure_request_ms(proxied, "/v1/embeddings", body)
            cpu_ms = (gateway.read_cpu_seconds() - cpu_before) * 1e3
            runs.append((proxied_ms - direct_ms, cpu_ms, measure_stall_ms(proxied, body)))
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gateway", type=Path, default=Path(".venv/bin/streamweir"))
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    configure_load_generator()
    upstream = ThreadingHTTPServer(("127.0.0.1", 0), EmbeddingHandler)
    threading.Thread(target=upstream.serve_forever, daemon=True).start()
    variant, results = servers.Variant(api="openai-chat"), {}
    with servers.run_gateway(args.gateway, variant, upstream.server_port) as target:
        table = Table(["Encoding"], ["Added ms", "Gateway CPU ms", "Stall ms"])
        for encoding in ("base64", "float"):
            results[encoding] = measure_encoding(
                target.server, upstream.server_port, encoding, args.rounds
            )
            table.print_row([encoding], results[encoding])
    if (added_ms := results["base64"][0]) > MAX_ADDED_MS:
        sys.exit(f"The gateway adds {added_ms:.1f} ms in base64; the limit is {MAX_ADDED_MS}.")


if __name__ == "__main__":
    main()
