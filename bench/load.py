"""Drives one workload through a server on loopback, and measures its resource usage."""

import asyncio
import json
import re
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import httptools

from bench.harness import BenchError, ServerProcess
from bench.mock_responses import DELTA_MARKER
from bench.workloads import Json, Workload, build_request_body

ENCODED_MARKERS = (DELTA_MARKER.encode(), json.dumps(DELTA_MARKER).strip('"').encode())
# Gemini's deltas are `parts`.
DELTA_LINE = re.compile(rb'delta|"parts"')
TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class LoadTarget:
    """A running server and its request format. `model_prefix` precedes the upstream model name."""

    server: ServerProcess
    path: str
    protocol: str
    model_prefix: str = ""
    fields: Json = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)

    def build_body(self, model: str, workload: Workload) -> Json:
        return build_request_body(self.protocol, model, workload.turn_count) | self.fields

    def encode_request(self, workload: Workload) -> bytes:
        model = self.model_prefix + workload.upstream_model
        body = json.dumps(self.build_body(model, workload)).encode()
        headers = {
            "host": f"127.0.0.1:{self.server.port}",
            "content-type": "application/json",
            "content-length": len(body),
            **self.headers,
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        path = self.path.replace("{model}", model)
        return f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


class LoadClient(asyncio.Protocol):
    """One keep-alive connection, one stream at a time."""

    done: asyncio.Future[None] | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport, self.parser = transport, httptools.HttpResponseParser(self)

    async def measure_first_token_seconds(self, request: bytes, delta_count: int) -> float:
        """Reads a whole stream. Raises `BenchError` if it has fewer than `delta_count` deltas."""
        self.done = asyncio.get_running_loop().create_future()
        self.body, self.first_token_seconds, self.started = bytearray(), 0.0, time.perf_counter()
        self.transport.write(request)
        await self.done
        # Other events repeat the text.
        lines = b"".join(line for line in self.body.split(b"\n") if DELTA_LINE.search(line))
        if (received_count := sum(map(lines.count, ENCODED_MARKERS))) < delta_count:
            raise BenchError(
                f"{received_count} of {delta_count} deltas received: {bytes(self.body[-600:])!r}"
            )
        return self.first_token_seconds

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.body += body
        if not self.first_token_seconds and any(marker in body for marker in ENCODED_MARKERS):
            self.first_token_seconds = time.perf_counter() - self.started

    def on_message_complete(self) -> None:
        if self.done and not self.done.done():
            self.done.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_message_complete()


async def run_workload(target: LoadTarget, workload: Workload) -> list[float]:
    """Returns each stream's time to its first token."""
    loop, request = asyncio.get_running_loop(), target.encode_request(workload)
    pending_streams, first_token_times = iter(range(workload.stream_count)), []

    async def run_worker(delay: float) -> None:
        await asyncio.sleep(delay)
        client = None
        try:
            for _ in pending_streams:
                if client is None or client.transport.is_closing():
                    _, client = await loop.create_connection(
                        LoadClient, "127.0.0.1", target.server.port
                    )
                first_token_times.append(
                    await client.measure_first_token_seconds(request, workload.delta_count)
                )
        finally:
            if client:
                client.transport.close()

    workers = workload.concurrency
    ramp_seconds = max(0.5, workers / 500) if workload.interval_ms else 0
    async with asyncio.timeout(TIMEOUT_SECONDS):
        await asyncio.gather(
            *(run_worker(ramp_seconds * index / workers) for index in range(workers))
        )
    return first_token_times


async def measure_run(target: LoadTarget, workload: Workload) -> dict[str, float]:
    """Returns the measurements of one run, keyed by unit."""
    server = target.server
    await run_workload(target, workload.build_warm_up())
    peak = idle = server.read_resident_bytes()
    cpu_before = server.read_cpu_seconds()
    run = asyncio.create_task(run_workload(target, workload))
    while not (await asyncio.wait([run], timeout=0.5))[0]:
        peak = max(peak, server.read_resident_bytes())
    cpu_per_stream = (server.read_cpu_seconds() - cpu_before) / workload.stream_count
    return {
        "CPU µs a delta": cpu_per_stream / workload.delta_count * 1e6,
        "CPU ms a request": cpu_per_stream * 1e3,
        "ms to first token": statistics.median(run.result()) * 1e3,
        "KB a stream": (peak - idle) / workload.concurrency / 1024,
    }
